//! Decodes each ioctl and hands it to the part of the driver that answers it.

use std::slice;
use std::time::Duration;

use bytemuck::Pod;
use usm_kfd_sim_control::Call;

use crate::driver::Driver;
use crate::memory::page_range;
use crate::{Result, abi, control, pages, versions, work};

/// Makes the call that `request` encodes.
///
/// # Safety
/// `argument` points to as many bytes as `request` says, and the arrays that it names are valid.
pub(crate) unsafe fn call(driver: &Driver, request: u32, argument: *mut u8) -> Result {
    let call = Call::from_repr(request as u8);
    let len = (request >> 16 & 0x3fff) as usize;
    let result = call.ok_or(libc::EINVAL).and_then(|call| {
        control::admit(call)?;
        if argument.is_null() {
            return Err(libc::EFAULT);
        }
        // SAFETY: the caller's promise.
        unsafe { answer(driver, call, slice::from_raw_parts_mut(argument, len)) }
    });
    if driver.settings.trace {
        eprintln!("kfd-sim: ioctl {:#04x} {call:?}: {result:?}", request as u8);
    }
    result
}

/// Lends `bytes` to `answer` as a `T`, cut short or padded with zeros.
fn with<T: Pod>(bytes: &mut [u8], answer: impl FnOnce(&mut T) -> Result) -> Result {
    let mut args = T::zeroed();
    let len = bytes.len().min(size_of::<T>());
    bytemuck::bytes_of_mut(&mut args)[..len].copy_from_slice(&bytes[..len]);
    let result = answer(&mut args);
    bytes[..len].copy_from_slice(&bytemuck::bytes_of(&args)[..len]);
    result
}

/// # Safety
/// `address` is 0, or points to `count` values that nothing else uses meanwhile.
unsafe fn array<'a, T>(address: u64, count: u32) -> &'a mut [T] {
    if address == 0 {
        return &mut [];
    }
    // SAFETY: the caller's promise.
    unsafe { slice::from_raw_parts_mut(address as *mut T, count as usize) }
}

/// # Safety
/// The arrays that `bytes` names are valid.
unsafe fn answer(driver: &Driver, call: Call, bytes: &mut [u8]) -> Result {
    let Driver {
        settings,
        events,
        state,
        ..
    } = driver;
    match call {
        Call::Open => Err(libc::EINVAL),
        // These set up hardware that only real kernels would use.
        Call::AcquireVm
        | Call::SetMemoryPolicy
        | Call::SetScratchBacking
        | Call::SetTrapHandler
        | Call::SetCuMask => Ok(()),
        Call::GetVersion => with(bytes, |version| {
            *version = abi::VERSION;
            Ok(())
        }),
        Call::GetTileConfig => with(bytes, |args: &mut abi::TileConfig| {
            (args.tile_count, args.macro_tile_count) = (0, 0);
            Ok(())
        }),
        Call::SetXnackMode => with(bytes, |enabled: &mut i32| {
            // A negative value only asks.
            if std::mem::take(enabled) > 0 {
                Err(libc::EPERM)
            } else {
                Ok(())
            }
        }),
        Call::GetClockCounters => with(bytes, |args: &mut abi::ClockCounters| {
            [args.gpu, args.cpu, args.system] = [work::clock(); 3];
            args.system_frequency = work::CLOCK_HZ;
            Ok(())
        }),
        Call::GetApertures => with(bytes, |args: &mut abi::GetApertures| {
            // SAFETY: the caller's promise.
            let places = unsafe { array(args.apertures, args.count) };
            for (place, gpu) in places.iter_mut().zip(settings.gpus()) {
                *place = abi::Apertures {
                    lds: [1 << 48, 1 << 48 | 0xffff_ffff],
                    scratch: [2 << 48, 2 << 48 | 0xffff_ffff],
                    gpuvm: [1 << 16, (1 << 47) - 1],
                    gpu_id: gpu.id(),
                    pad: 0,
                };
            }
            args.count = settings.gpus as u32;
            Ok(())
        }),

        Call::AllocMemory => with(bytes, |args: &mut abi::AllocMemory| {
            state
                .lock()
                .memory
                .allocate(settings.gpu(args.gpu_id)?, args)
        }),
        Call::FreeMemory => with(bytes, |&mut handle| state.lock().memory.free(handle)),
        Call::MapMemory | Call::UnmapMemory => with(bytes, |args: &mut abi::MapMemory| {
            let memory = &mut state.lock().memory;
            // SAFETY: the caller's promise.
            for &id in unsafe { array(args.gpu_ids, args.count) }
                .iter()
                .skip(args.done as usize)
            {
                memory.grant(args.handle, settings.gpu(id)?, call == Call::MapMemory)?;
                args.done += 1;
            }
            Ok(())
        }),
        Call::AvailableMemory => with(bytes, |args: &mut abi::AvailableMemory| {
            args.available = state.lock().memory.available(settings.gpu(args.gpu_id)?);
            Ok(())
        }),
        Call::Svm => svm(driver, bytes),

        Call::CreateEvent => with(bytes, |args| events.create(args)),
        Call::DestroyEvent => with(bytes, |&mut id| events.destroy(id)),
        Call::ResetEvent => with(bytes, |&mut id| events.reset(id)),
        Call::SetEvent => with(bytes, |&mut id| {
            driver.wake();
            events.set(id)
        }),
        Call::WaitEvents => with(bytes, |args: &mut abi::WaitEvents| {
            driver.wake();
            // SAFETY: the caller's promise.
            let list = unsafe { array::<abi::EventData>(args.events, args.count) };
            let ids: Vec<_> = list.iter().map(|event| event.event_id).collect();
            let timeout = Duration::from_millis(args.timeout_ms.into());
            let set = events.wait(&ids, args.wait_for_all != 0, timeout)?;
            args.result = if set {
                abi::WAIT_COMPLETE
            } else {
                abi::WAIT_TIMEOUT
            };
            Ok(())
        }),

        Call::CreateQueue => with(bytes, |args: &mut abi::CreateQueue| {
            // HIP may have been loaded since the driver was opened.
            versions::check();
            state
                .lock()
                .queues
                .create(settings.gpu(args.gpu_id)?, args)?;
            driver.wake();
            Ok(())
        }),
        Call::UpdateQueue => with(bytes, |args: &mut abi::UpdateQueue| {
            state
                .lock()
                .queues
                .suspend(args.queue_id, args.percentage == 0)
        }),
        Call::DestroyQueue => with(bytes, |&mut id| state.lock().queues.destroy(id)),
    }
}

fn svm(driver: &Driver, bytes: &mut [u8]) -> Result {
    if !driver.settings.svm {
        return Err(libc::EPERM);
    }
    let (head, tail) = bytes
        .split_at_mut_checked(size_of::<abi::Svm>())
        .ok_or(libc::EINVAL)?;
    let args: abi::Svm = bytemuck::pod_read_unaligned(head);
    let list = bytemuck::try_cast_slice_mut(tail).ok();
    let list = list
        .and_then(|list| list.get_mut(..args.count as usize))
        .ok_or(libc::EINVAL)?;
    let range = page_range(args.start, args.size)?;
    let memory = &mut driver.state.lock().memory;
    match args.op {
        _ if !pages::are_mapped(args.start, args.size) => Err(libc::EFAULT),
        _ if memory.overlaps(&range) => Err(libc::EADDRINUSE),
        abi::SVM_SET => memory.svm.set(range, list, &driver.settings),
        abi::SVM_GET => memory.svm.get(range, list, &driver.settings),
        _ => Err(libc::EINVAL),
    }
}
