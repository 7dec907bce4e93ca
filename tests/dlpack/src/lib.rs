//! The Rust side of `tests/exchange.py`, on the device that `USM_DEVICE` selects.
//!
//! A stream is a number as in `__dlpack__`, where -1 is none. A failure ends the process.

use std::ffi::{CString, c_char};
use std::time::Duration;

use usm::dlpack::Tensor;
use usm::dlpack::dlpark::ffi::DLManagedTensorVersioned;
use usm::{Device, Kind, Options, Queue, Result};

type Raw = *mut DLManagedTensorVersioned;

fn run<R>(body: impl FnOnce(Queue) -> Result<R>) -> R {
    let result = Device::from_env().and_then(|device| body(device.queue()?));
    result.unwrap_or_else(|error| panic!("{error}"))
}

/// Holds the queue's next work back for a while, so that whoever does not wait for it shows.
fn delay(queue: &Queue) -> Result<()> {
    queue
        .stall(Duration::from_millis(100))
        .map(std::mem::forget)
}

/// Writes DLPack's type and number of the device, for a kind by its index.
#[unsafe(no_mangle)]
pub extern "C" fn describe(kind: usize, out: &mut [i32; 2]) {
    let device = run(|queue| queue.device().dlpack_device(Kind::ALL[kind]));
    *out = [device.device_type.0.cast_signed(), device.device_id];
}

/// A tensor of `rows` times 3 values that will count from 0. It writes their address.
///
/// # Safety
///
/// The stream outlives the tensor.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn produce(kind: usize, rows: usize, stream: isize, at: &mut usize) -> Raw {
    run(|queue| {
        let handle = std::ptr::with_exposed_provenance_mut(stream.cast_unsigned());
        // SAFETY: the caller vouches for the stream.
        let consumer = (stream != -1).then(|| unsafe { queue.device().wrap_queue(handle) });
        let consumer = consumer.transpose()?;
        let values: usm::DeviceBuffer<i32> =
            queue.alloc_from(&Vec::from_iter(0..3 * rows as i32))?;
        let mut buffer = queue.alloc_any(Kind::ALL[kind], 3 * rows, Options::new())?;
        queue.fill(&mut buffer, -1)?;
        delay(&queue)?;
        queue.copy(&values, &mut buffer)?;
        *at = buffer.as_ptr().addr();
        let Err(refused) = buffer.into_dlpack(&[rows + 1, 3], None) else {
            panic!("a wrong shape was accepted")
        };
        Ok(refused
            .buffer
            .into_dlpack(&[rows, 3], consumer.as_ref())?
            .into_raw())
    })
}

/// Imports the tensor that `ask` gives for our stream, sums it, and later fills it with 7.
/// It returns null, or the reason for a refusal.
///
/// # Safety
///
/// `ask` hands over a tensor that is ready on the stream.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn consume(ask: extern "C" fn(usize) -> Raw, sum: &mut i32) -> *mut c_char {
    run(|queue| {
        // SAFETY: the caller vouches for the tensor, and the producer only makes the stream wait.
        let imported = unsafe {
            let raw = queue.external(&[], |lent| ask(lent.queue().expose_provenance()))?;
            queue.import_dlpack::<i32, _>(Tensor::from_raw(raw).expect("a tensor"))
        };
        let mut buffer = match imported {
            Ok(buffer) => buffer,
            Err(refusal) => return Ok(CString::new(refusal.to_string()).expect("text").into_raw()),
        };
        *sum = queue.device().queue()?.to_vec(&buffer)?.iter().sum();
        delay(&queue)?;
        queue.fill(&mut buffer, 7)?;
        Ok(std::ptr::null_mut())
    })
}

/// Has another queue overwrite whatever device memory is free to be reused.
#[unsafe(no_mangle)]
pub extern "C" fn scribble(len: usize) {
    run(|queue| {
        let buffers = (0..8).map(|_| queue.alloc_zeroed::<i32, usm::kind::Device>(len));
        let _buffers = buffers.collect::<Result<Vec<_>>>()?;
        queue.finish()
    });
}

/// Waits for dropped buffers, and returns the bytes that are still live.
#[unsafe(no_mangle)]
pub extern "C" fn settle() -> u64 {
    run(|queue| {
        let device = queue.device();
        device.trim()?;
        Ok(Kind::ALL.map(|it| device.stats(it).live_bytes).iter().sum())
    })
}
