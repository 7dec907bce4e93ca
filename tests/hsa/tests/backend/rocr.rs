//! ROCr as an application calls it beside `usm`.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicU32, Ordering};

use hsa_sys::{
    Api, LIBRARY, hsa_amd_pointer_info_t, hsa_amd_svm_attribute_pair_t, hsa_amd_svm_attribute_t,
    hsa_barrier_and_packet_t, hsa_packet_type_t, hsa_queue_t, hsa_signal_t, hsa_status_t,
};
use usm::{Access, Handle, Queue};

// SAFETY: the library of this name is ROCr.
static API: LazyLock<Api> = LazyLock::new(|| unsafe { Api::open(LIBRARY) }.expect("ROCr is there"));

macro_rules! call {
    ($name:ident($($argument:expr),*)) => {
        API.$name.expect("ROCr has it")($($argument),*)
    };
}

const OK: hsa_status_t = hsa_status_t::HSA_STATUS_SUCCESS;

/// A signal that starts at 1, and is never destroyed. `usm` has started the runtime.
#[derive(Clone, Copy)]
pub(crate) struct Signal(hsa_signal_t);

impl Signal {
    pub(crate) fn new() -> Self {
        let mut raw = hsa_signal_t::default();
        // SAFETY: there is no list of consumers to read.
        let status = unsafe { call!(hsa_signal_create(1, 0, std::ptr::null(), &raw mut raw)) };
        assert_eq!(status, OK);
        Self(raw)
    }

    pub(crate) fn is_zero(self) -> bool {
        // SAFETY: the signal is live.
        unsafe { call!(hsa_signal_load_scacquire(self.0)) == 0 }
    }

    pub(crate) fn store(self, value: i64) {
        // SAFETY: the signal is live.
        unsafe { call!(hsa_signal_store_screlease(self.0, value)) }
    }
}

/// A hardware queue for the length of a loan.
pub(crate) struct Ring<'a>(&'a hsa_queue_t);

/// Lends `queue` to `work`, which can only write barrier packets.
pub(crate) fn lend<R>(
    queue: &Queue,
    accesses: &[Access<'_>],
    work: impl FnOnce(Ring<'_>) -> R,
) -> usm::Result<R> {
    // SAFETY: the handle of an HSA queue is an `hsa_queue_t`, and barriers touch no memory.
    unsafe { queue.external(accesses, |lent| work(Ring(&*lent.queue().cast()))) }
}

impl Ring<'_> {
    /// How many packets can be written without waiting.
    pub(crate) fn room(&self) -> u64 {
        // SAFETY: the queue is live.
        let (read, write) = unsafe {
            (
                call!(hsa_queue_load_read_index_scacquire(self.0)),
                call!(hsa_queue_load_write_index_scacquire(self.0)),
            )
        };
        (read + u64::from(self.0.size)).saturating_sub(write)
    }

    /// Submits a packet that waits for `after` and then takes 1 from `done`.
    pub(crate) fn packet(&self, after: Option<Signal>, done: Option<Signal>) {
        while self.room() == 0 {
            crate::settle();
        }
        let mut body = hsa_barrier_and_packet_t::default();
        body.dep_signal[0] = after.map(|signal| signal.0).unwrap_or_default();
        body.completion_signal = done.map(|signal| signal.0).unwrap_or_default();
        let header = hsa_packet_type_t::HSA_PACKET_TYPE_BARRIER_AND.0;
        // SAFETY: the slot is reserved and has room, and its header is written last.
        unsafe {
            let index = call!(hsa_queue_add_write_index_scacq_screl(self.0, 1));
            let ring = self.0.base_address.cast::<[u32; 16]>();
            let slot = ring
                .add((index % u64::from(self.0.size)) as usize)
                .cast::<u32>();
            slot.add(1)
                .copy_from((&raw const body).cast::<u32>().add(1), 15);
            AtomicU32::from_ptr(slot).store(header, Ordering::Release);
            call!(hsa_signal_store_screlease(
                self.0.doorbell_signal,
                index as i64
            ));
        }
    }

    /// The signal through which a GPU tells the runtime of a bad packet.
    pub(crate) fn error_signal(&self) -> Signal {
        /// Of `queue_inactive_signal` in `amd_queue_t`, which starts with the `hsa_queue_t`.
        const OFFSET: usize = 192;
        let address = std::ptr::from_ref(self.0).expose_provenance() + OFFSET;
        // SAFETY: the layout is fixed by the GPU's firmware.
        Signal(unsafe { *std::ptr::with_exposed_provenance(address) })
    }
}

/// What the runtime knows of an address, and the handles of the agents that reach it.
pub(crate) fn pointer_info(at: *const u8) -> (hsa_amd_pointer_info_t, Vec<Handle>) {
    let mut info = hsa_amd_pointer_info_t {
        size: size_of::<hsa_amd_pointer_info_t>() as u32,
        ..Default::default()
    };
    let (mut count, mut agents) = (0, std::ptr::null_mut());
    // SAFETY: the runtime allocates the list with the function that it is given.
    unsafe {
        let (to, malloc) = (&raw mut info, Some(libc::malloc as _));
        let status = call!(hsa_amd_pointer_info(
            at.cast(),
            to,
            malloc,
            &raw mut count,
            &raw mut agents
        ));
        assert_eq!(status, OK);
        let handles = (0..count as usize)
            .map(|i| (*agents.add(i)).handle as Handle)
            .collect();
        libc::free(agents.cast());
        (info, handles)
    }
}

/// An attribute of a page of SVM.
pub(crate) fn svm_attribute(at: *const u8, attribute: hsa_amd_svm_attribute_t) -> u64 {
    let mut pair = hsa_amd_svm_attribute_pair_t {
        attribute: attribute.0.into(),
        value: 0,
    };
    // SAFETY: the call only reads the driver's records.
    let status = unsafe { call!(hsa_amd_svm_attributes_get(at as _, 1, &raw mut pair, 1)) };
    assert_eq!(status, OK);
    pair.value
}
