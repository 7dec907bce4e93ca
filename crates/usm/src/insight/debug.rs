//! `USM_DEBUG`: poison, guard bytes and a report of leaks. Each buffer is a driver allocation of its
//! own, released when it is dropped.

use std::io::Write;

use parking_lot::Mutex;

use super::Report;
use crate::device::DeviceState;
use crate::pool::Memory;
use crate::span::Bytes;
use crate::sync::fork;
use crate::{Device, Result};

/// The length of the guard after a buffer, and of the one before it.
pub(crate) const GUARD: usize = 256;
const GUARD_BYTE: u8 = 0xFD;
const FRESH_BYTE: u8 = 0xCD;
const FREED_BYTE: u8 = 0xDD;

/// The guard before, the buffer and the guard after.
fn parts(memory: &Memory) -> [Bytes<'_>; 3] {
    let len = memory.len();
    [(GUARD.wrapping_neg(), GUARD), (0, len), (len, GUARD)].map(|(offset, len)| Bytes {
        memory,
        offset,
        len,
    })
}

/// Poisons new memory, which has room for guards, and sets those.
pub(crate) fn prepare(memory: &Memory) -> Result<()> {
    let queue = Device(memory.device()).queue()?;
    for (part, byte) in parts(memory)
        .into_iter()
        .zip([GUARD_BYTE, FRESH_BYTE, GUARD_BYTE])
    {
        queue.fill_bytes(part, &[byte])?;
    }
    queue.finish()
}

/// Waits for the last use of a dropped buffer, and poisons it. Tells where a guard was overwritten.
pub(crate) fn inspect(memory: &Memory) -> Result<Option<String>> {
    memory.uses().all().wait()?;
    let queue = Device(memory.device()).queue()?;
    let [before, buffer, after] = parts(memory);
    let mut damage = None;
    for guard in [before, after] {
        let mut bytes = [0; GUARD];
        // SAFETY: the array is as long as a guard.
        unsafe { queue.download_bytes(guard, bytes.as_mut_ptr()) }?;
        if let Some(index) = bytes.iter().position(|&byte| byte != GUARD_BYTE) {
            damage = Some(guard.offset.cast_signed() + index.cast_signed());
        }
    }
    queue.fill_bytes(buffer, &[FREED_BYTE])?;
    queue.finish()?;
    Ok(damage.map(|offset| {
        let (len, kind, device) = (memory.len(), memory.kind(), memory.device().name());
        let label = memory.label().map(|label| format!(" {label:?}")).unwrap_or_default();
        format!("usm: byte {offset} of the {kind} buffer{label} on {device} was written, but it has {len} bytes")
    }))
}

static DEVICES: Mutex<Vec<&'static DeviceState>> = Mutex::new(Vec::new());

/// Has the buffers that are still live on this device listed when the process exits.
pub(crate) fn watch_for_leaks(device: &'static DeviceState) {
    unsafe extern "C" {
        safe fn atexit(function: extern "C" fn()) -> std::ffi::c_int;
    }
    let mut devices = DEVICES.lock();
    if devices.is_empty() {
        atexit(report_leaks);
    }
    devices.push(device);
}

extern "C" fn report_leaks() {
    let devices = fork::check()
        .map(|()| DEVICES.lock().clone())
        .unwrap_or_default();
    for device in devices {
        let report = Report::new(device);
        if !report.usage.is_empty() {
            // A logger may be gone by now, and the user has asked to be told.
            _ = writeln!(
                std::io::stderr(),
                "usm: buffers never dropped on {}\n{report}",
                device.name()
            );
        }
    }
}
