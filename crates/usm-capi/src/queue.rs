//! Queues.

use std::ffi::c_void;
use std::mem::MaybeUninit;

use usm::Result;

use crate::device::{Device, device_of};
use crate::status::{Status, answer, given, guard};

/// An in-order stream of work on one device, and where memory is allocated.
pub struct Queue(pub(crate) usm::Queue);

#[inline(always)]
pub(crate) fn queue_of(queue: Option<&Queue>) -> Result<&usm::Queue> {
    Ok(&given(queue, "the queue")?.0)
}

/// Makes a queue, whose work is independent of every other's.
#[unsafe(no_mangle)]
pub extern "C" fn usm_queue_create(
    device: Option<&Device>,
    queue: Option<&mut MaybeUninit<Box<Queue>>>,
) -> Status {
    answer(queue, || Ok(Box::new(Queue(device_of(device)?.queue()?))))
}

/// Makes a queue over a stream of yours: a `cudaStream_t` or `hipStream_t` of the device, the null
/// stream included, or an in-order `cl_command_queue` of its context. Waiting for the queue and
/// freeing on it cover your own work on the stream too.
///
/// # Safety
///
/// Until the queue is destroyed, the stream is alive and is not captured into a graph.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn usm_queue_wrap(
    device: Option<&Device>,
    stream: *mut c_void,
    queue: Option<&mut MaybeUninit<Box<Queue>>>,
) -> Status {
    answer(queue, || {
        // SAFETY: the caller's promise is passed on.
        let queue = unsafe { device_of(device)?.wrap_queue(stream) }?;
        Ok(Box::new(Queue(queue)))
    })
}

/// Destroys a queue, without waiting for its work or cancelling it. Its memory stays allocated.
#[unsafe(no_mangle)]
pub extern "C" fn usm_queue_destroy(queue: Option<Box<Queue>>) -> Status {
    guard(|| given(queue, "the queue").map(drop))
}

/// The device that a queue runs on.
#[unsafe(no_mangle)]
pub extern "C" fn usm_queue_device(
    queue: Option<&Queue>,
    device: Option<&mut MaybeUninit<&'static Device>>,
) -> Status {
    answer(device, || Ok(Device::handle(queue_of(queue)?.device())))
}

/// Waits for the work enqueued so far.
#[unsafe(no_mangle)]
pub extern "C" fn usm_queue_wait(queue: Option<&Queue>) -> Status {
    guard(|| queue_of(queue)?.finish())
}

/// Calls `work` with the driver's own queue and `data`, to enqueue kernels or a library's work.
/// Other threads' work on the queue waits until it returns.
///
/// # Safety
///
/// `work` does not keep the driver's queue, throw, or destroy this one.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn usm_queue_lend(
    queue: Option<&Queue>,
    work: Option<unsafe extern "C" fn(stream: *mut c_void, data: *mut c_void)>,
    data: *mut c_void,
) -> Status {
    guard(|| {
        let work = given(work, "the function")?;
        // SAFETY: C has only memory that was given away, which needs no declaring.
        unsafe { queue_of(queue)?.external(&[], |lent| work(lent.queue(), data)) }
    })
}
