//! Exchanging buffers with other libraries through DLPack, without copying.
//!
//! ```
//! let queue = usm::Device::select("native")?.queue()?;
//! let buffer: usm::HostBuffer<f32> = queue.alloc_from(&[1.0, 2.0, 3.0, 4.0])?;
//! let tensor = buffer.into_dlpack(&[2, 2], None)?;
//! // SAFETY: the tensor is ours alone, and has no unfinished work.
//! let buffer = unsafe { queue.import_dlpack::<f32, _>(tensor) }?;
//! assert_eq!(queue.to_vec(&buffer)?, [1.0, 2.0, 3.0, 4.0]);
//! # Ok::<(), usm::Error>(())
//! ```

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::NonNull;

use bytemuck::Pod;
/// The crate whose types are used here.
pub use dlpark;
use dlpark::ffi::{DLDevice, DLDeviceType, DLManagedTensorVersioned, DLPackVersion, DLTensor};
use dlpark::{DlpackElement, DlpackFlags, Managed, ManagedTensorBase};

use crate::order::Mode;
use crate::pool::Memory;
use crate::span::check_cast;
use crate::sync::fork;
use crate::{
    Access, AnyBuffer, Buffer, Device, Error, Kind, Options, Queue, Rejected, Result, SharedMemory,
};

/// An owned `DLManagedTensorVersioned`. Dropping it calls its deleter.
pub type Tensor = Managed<DLManagedTensorVersioned>;

impl Device {
    /// What DLPack calls this device's memory of one kind, as `__dlpack_device__` returns it.
    pub fn dlpack_device(&self, kind: Kind) -> Result<DLDevice> {
        let is_pinned = self.raw().info().shared_memory == SharedMemory::Pinned;
        let kind = if kind == Kind::Shared && is_pinned {
            Kind::Host
        } else {
            kind
        };
        let ordinal = self.raw().handle().addr() as i32;
        let (device_type, device_id) = match (self.backend(), kind) {
            ("cuda", Kind::Host) => (DLDeviceType::CUDAHOST, 0),
            ("cuda", Kind::Device) => (DLDeviceType::CUDA, ordinal),
            ("cuda", Kind::Shared) => (DLDeviceType::CUDAMANAGED, ordinal),
            ("hip", Kind::Host) => (DLDeviceType::ROCMHOST, 0),
            ("hip", _) => (DLDeviceType::ROCM, ordinal),
            ("native", _) | (_, Kind::Host | Kind::Shared) => (DLDeviceType::CPU, 0),
            _ => {
                return Err(Error::Unsupported(format!(
                    "DLPack cannot name the context of {self}: copy to host or shared memory"
                )));
            }
        };
        Ok(DLDevice {
            device_type,
            device_id,
        })
    }
}

/// What an exported tensor owns. The header comes first, so that a pointer to it is one to this.
#[repr(C)]
struct Export {
    header: DLManagedTensorVersioned,
    shape: Vec<i64>,
    strides: Vec<i64>,
    bytes: AnyBuffer<u8>,
    consumer: Option<Queue>,
}

unsafe extern "C" fn delete(header: *mut DLManagedTensorVersioned) {
    // SAFETY: `into_dlpack` made the pointer from such a box, and a deleter is called once.
    let mut export = unsafe { Box::from_raw(header.cast::<Export>()) };
    if let Some(consumer) = &export.consumer {
        export.bytes.assume_written(consumer);
    }
    // `USM_DEBUG` reports an overwritten guard by a panic, which has been printed by now.
    _ = catch_unwind(AssertUnwindSafe(|| drop(export)));
}

/// A shape of `len` values as DLPack has it, with its row-major strides.
fn layout(shape: &[usize], len: usize) -> Result<(Vec<i64>, Vec<i64>)> {
    let convert = || {
        i32::try_from(shape.len()).ok()?;
        let count = (shape.iter()).try_fold(1_usize, |count, &n| count.checked_mul(n))?;
        let shape = shape.iter().map(|&n| i64::try_from(n).ok());
        let shape = shape.collect::<Option<Vec<_>>>().filter(|_| count == len)?;
        let strides = dlpark::tensor::compact_strides(&shape).ok()?;
        Some((shape, strides))
    };
    convert().ok_or_else(|| {
        Error::InvalidArgument(format!("{len} values do not have the shape {shape:?}"))
    })
}

impl<T: Pod + DlpackElement, K> Buffer<T, K> {
    /// Hands the buffer over as a row-major tensor.
    ///
    /// `consumer` is the queue that will use it, most often a [wrapped](Device::wrap_queue) one.
    /// That waits for the buffer's work and the CPU does not. The tensor keeps the queue, and when
    /// it is deleted, its memory is reused only after the queue's work so far.
    ///
    /// With `None`, or if DLPack calls the memory the CPU's, the call waits for the buffer's work.
    /// With `None`, the consumer must finish its own before it deletes the tensor.
    pub fn into_dlpack(
        mut self,
        shape: &[usize],
        consumer: Option<&Queue>,
    ) -> Result<Tensor, Rejected<Self>> {
        let mut prepare = || {
            let layout = layout(shape, self.len())?;
            let device = self.device().dlpack_device(self.kind())?;
            if let Some(queue) = consumer {
                // SAFETY: no work is enqueued.
                unsafe { queue.external(&[Access::write(&mut self)], |_| ()) }?;
            }
            if consumer.is_none() || device.device_type == DLDeviceType::CPU {
                self.memory.prepare_for_cpu(Mode::Write)?;
            }
            Ok((layout, device))
        };
        let ((mut shape, mut strides), device) = match prepare() {
            Ok(prepared) => prepared,
            Err(error) => {
                let buffer = self;
                return Err(Rejected { error, buffer });
            }
        };
        let data = (!self.is_empty()).then(|| self.as_mut_ptr().cast());
        let header = DLManagedTensorVersioned {
            version: DLPackVersion::CURRENT,
            manager_ctx: std::ptr::null_mut(),
            deleter: Some(delete),
            flags: DlpackFlags::empty(),
            dl_tensor: DLTensor {
                data: data.unwrap_or_default(),
                device,
                ndim: shape.len() as i32,
                dtype: T::DTYPE,
                shape: shape.as_mut_ptr(),
                strides: strides.as_mut_ptr(),
                byte_offset: 0,
            },
        };
        let export = Box::new(Export {
            header,
            shape,
            strides,
            bytes: Buffer::new(self.memory),
            consumer: consumer.cloned(),
        });
        // SAFETY: the header and all that it points to last until `delete`, which never unwinds.
        let tensor = unsafe { Managed::from_raw(Box::into_raw(export).cast()) };
        Ok(tensor.expect("a tensor of the current version is accepted"))
    }
}

impl Queue {
    /// A buffer over the values of a writable row-major tensor of this device.
    ///
    /// All work so far on this queue counts as having written them. So name this queue to the
    /// producer as the consumer's stream, inside [`external`](Self::external). The tensor is
    /// deleted on another thread, once the buffer has been dropped and its work has ended.
    ///
    /// # Safety
    ///
    /// The tensor describes initialised memory truly. All other work on it has ended or is ordered
    /// before this queue's next, and nothing else uses it in a way that races the buffer.
    pub unsafe fn import_dlpack<T: Pod + DlpackElement, M: ManagedTensorBase + 'static>(
        &self,
        tensor: Managed<M>,
    ) -> Result<AnyBuffer<T>, Rejected<Managed<M>>> {
        let reject = |error, buffer| Err(Rejected { error, buffer });
        let (kind, ptr, len) = match self.inspect::<T, M>(&tensor) {
            Ok((kind, Some(ptr), len @ 1..)) => (kind, ptr, len),
            empty => {
                let buffer = empty.and_then(|(kind, ..)| self.alloc_any(kind, 0, Options::new()));
                return buffer.or_else(|error| reject(error, tensor));
            }
        };
        // SAFETY: the caller vouches for the memory, and no backend that gets here needs mapping.
        let memory = unsafe { Memory::foreign(self.device().0, kind, ptr, len, Box::new(tensor)) };
        let mut buffer = Buffer::new(memory);
        buffer.assume_written(self);
        Ok(buffer)
    }

    /// The kind, address and bytes of a tensor that a buffer can stand for.
    fn inspect<T: DlpackElement, M: ManagedTensorBase>(
        &self,
        tensor: &Managed<M>,
    ) -> Result<(Kind, Option<NonNull<u8>>, usize)> {
        fork::check()?;
        let refusal = |why: &dyn std::fmt::Display| {
            Error::InvalidArgument(format!("cannot import the tensor: {why}"))
        };
        let view = tensor.validate().map_err(|error| refusal(&error))?;
        let (device, place, dtype) = (self.device(), view.device(), view.dtype());
        // Only `native` reaches memory that is merely the CPU's.
        let is_reached = place.device_type != DLDeviceType::CPU || device.backend() == "native";
        let is_it = |&kind: &Kind| is_reached && device.dlpack_device(kind) == Ok(place);
        let kind = (Kind::ALL.into_iter().find(is_it))
            .ok_or_else(|| refusal(&format_args!("{device} cannot reach {place:?}")))?;
        let (data, len) = (view.data_ptr().cast::<u8>().cast_mut(), view.num_bytes());
        if dtype != T::DTYPE {
            let name = std::any::type_name::<T>();
            return Err(refusal(&format_args!("{dtype:?} is not {name}")));
        } else if len == 0 {
            return Ok((kind, None, 0));
        } else if tensor.flags().contains(DlpackFlags::READ_ONLY) {
            return Err(refusal(&"it is read-only, and a buffer never is: copy it"));
        } else if !view.is_compact().map_err(|error| refusal(&error))? {
            return Err(refusal(&"it is not row-major: make it contiguous"));
        } else if data.is_null() {
            return Err(refusal(&"its data is null"));
        }
        let ptr = data.wrapping_add(view.byte_offset() as usize);
        check_cast::<T>(ptr, len).map(|()| (kind, NonNull::new(ptr), len))
    }
}
