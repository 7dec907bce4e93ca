//! Checking and enqueueing a launch.

use std::fmt::Arguments as Text;

use usm_core::{Arg, Launch};

use super::{ArgumentList, Arguments, Kernel};
use crate::order::{Turn, capture};
use crate::queue::is_awaited;
use crate::sync::fork;
use crate::{Error, Grid, KernelInfo, Parameter, Queue, Result};

impl Queue {
    /// Enqueues a kernel, ordered with other work and with the CPU as a copy would be.
    ///
    /// `arguments` is a tuple of [buffers, spans and values](crate::Argument). Their number and
    /// sizes are checked as far as the driver [tells](KernelInfo::parameters). A grid with no
    /// groups does nothing.
    ///
    /// ```
    /// use usm::{Device, Grid, SharedBuffer};
    ///
    /// let device = Device::from_env()?;
    /// let scale = match device.backend() {
    ///     "native" => device.native_kernel("scale", |call| {
    ///         // SAFETY: the launch passes a buffer of `f32` for writing.
    ///         let values = unsafe { &mut *call.slice::<f32>(0) };
    ///         values.iter_mut().for_each(|x| *x *= call.value::<f32>(1));
    ///     })?,
    ///     _ => device
    ///         .compile("USM_KERNEL void scale(USM_GLOBAL float* x, float a) {
    ///             x[usm_global_id(0)] *= a;
    ///         }")?
    ///         .kernel("scale")?,
    /// };
    /// let queue = device.queue()?;
    /// let mut x: SharedBuffer<f32> = queue.alloc_from(&[1.0, 2.0])?;
    /// // SAFETY: each of the two work-items touches its own value of `x`.
    /// unsafe { queue.launch(&scale, Grid::new(1, 2), (&mut x, 10.0_f32)) }?;
    /// assert_eq!(x.host()?, [10.0, 20.0]);
    /// # Ok::<(), usm::Error>(())
    /// ```
    ///
    /// # Safety
    ///
    /// - The arguments have the number, order and layout of the kernel's parameters.
    /// - The kernel touches no buffer memory outside them, and writes only what they declare as
    ///   written. What it reaches through stored pointers is declared as [`Indirect`](crate::Indirect).
    /// - Each [`Access`](crate::Access) meets the conditions of [`external`](Self::external).
    #[inline]
    pub unsafe fn launch(
        &self,
        kernel: &Kernel,
        grid: Grid,
        arguments: impl Arguments,
    ) -> Result<()> {
        let mut list = ArgumentList::new();
        arguments.add_all(&mut list);
        // SAFETY: the caller vouched for the kernel and its arguments.
        unsafe { self.launch_list(kernel, &grid, &list) }
    }

    /// # Safety
    ///
    /// As for [`launch`](Self::launch).
    unsafe fn launch_list(&self, kernel: &Kernel, grid: &Grid, list: &ArgumentList) -> Result<()> {
        let line = self.line;
        if !std::ptr::eq(kernel.module.device, line.device) {
            let (queue, owner) = (self.device(), kernel.device());
            return kernel.refuse(format_args!(
                "it was loaded on {owner}, not on this queue's {queue}"
            ));
        }
        let info = kernel.info();
        kernel.check_grid(info, grid)?;
        if let Some(parameters) = &info.parameters {
            kernel.check_arguments(parameters, &list.args, grid)?;
        }
        if grid.groups().contains(&0) {
            return fork::check();
        }
        let turn = Turn::begin(line, &list.touches)?;
        if capture::is_under_way() {
            line.capture_code(&kernel.module)?;
        } else {
            kernel.module.note(line);
        }
        let launch = Launch {
            grid,
            args: &list.args,
            indirect: &list.indirect,
        };
        // SAFETY: the kernel is this device's and stays loaded, the grid and the arguments have
        // been checked, the turn orders and stamps the memory, and the caller vouched for the rest.
        unsafe { turn.queue().launch(&*kernel.entry.raw, launch) }?;
        turn.end(is_awaited(&list.touches)).map(drop)
    }
}

impl Kernel {
    #[cold]
    fn refuse(&self, why: Text<'_>) -> Result<()> {
        let message = format!("cannot launch {:?}: {why}", self.name());
        Err(Error::InvalidArgument(message))
    }

    fn check_grid(&self, info: &KernelInfo, grid: &Grid) -> Result<()> {
        let (groups, size, items) = (grid.groups(), grid.group_size(), grid.items());
        let most = info.max_group_size;
        if !(1..=most).contains(&size.into_iter().fold(1, usize::saturating_mul)) {
            return self.refuse(format_args!(
                "a group of {size:?} must have from 1 to {most} work-items"
            ));
        }
        let within = |what: &str, found: [usize; 3], most: Option<[u64; 3]>| match most {
            Some(most) if (0..3).any(|axis| found[axis] as u64 > most[axis]) => {
                self.refuse(format_args!("{found:?} {what} exceed the limit, {most:?}"))
            }
            _ => Ok(()),
        };
        let details = &self.module.device.raw.info().details;
        within("work-items in a group", size, details.max_workgroup_dims)?;
        within("groups", groups, Some(info.max_groups.map(u64::from)))?;
        within("work-items", items, details.max_grid_dims)?;
        let (local, most) = (grid.local_bytes(), info.max_dynamic_local_bytes);
        if local > most {
            return self.refuse(format_args!(
                "{local} bytes of dynamic local memory exceed the limit, {most}"
            ));
        }
        Ok(())
    }

    fn check_arguments(&self, parameters: &[Parameter], args: &[Arg], grid: &Grid) -> Result<()> {
        let (wanted, given) = (parameters.len(), args.len());
        let leaves_out_local =
            || grid.local_bytes() > 0 && parameters.get(given..) == Some(&[Parameter::Unknown]);
        if given != wanted && !leaves_out_local() {
            return self.refuse(format_args!("it takes {wanted} arguments, not {given}"));
        }
        for (index, (parameter, arg)) in parameters.iter().zip(args).enumerate() {
            let wanted = match (*parameter, arg) {
                (Parameter::Value(_), Arg::Memory { .. }) => {
                    return self.refuse(format_args!(
                        "argument {index} is a buffer, but the kernel takes a value"
                    ));
                }
                (Parameter::Pointer, _) => size_of::<*mut u8>(),
                (Parameter::Value(Some(size)) | Parameter::Sized(size), _) => size,
                (Parameter::Value(None) | Parameter::Unknown, _) => continue,
            };
            let given = arg.bytes().len();
            if given != wanted {
                return self.refuse(format_args!(
                    "argument {index} has a size of {given} bytes, but the kernel takes {wanted}"
                ));
            }
        }
        Ok(())
    }
}
