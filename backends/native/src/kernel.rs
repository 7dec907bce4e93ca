//! Closures as kernels.

use std::sync::Arc;

use bytemuck::Pod;
use usm_core::{Arg, Grid, Kernel, KernelInfo, Launch};

pub(crate) struct Closure {
    body: Arc<dyn Fn(&Call) + Send + Sync>,
    info: KernelInfo,
}

/// A kernel that calls `body` once for each launch.
pub fn kernel(body: impl Fn(&Call) + Send + Sync + 'static) -> Box<dyn Kernel> {
    Box::new(Closure {
        body: Arc::new(body),
        info: KernelInfo {
            parameters: None,
            max_group_size: u32::MAX as usize,
            max_groups: [u32::MAX; 3],
            local_bytes: 0,
            max_dynamic_local_bytes: u32::MAX as usize,
            scratch_bytes: 0,
            registers: None,
        },
    })
}

impl Kernel for Closure {
    fn info(&self) -> &KernelInfo {
        &self.info
    }
}

impl Closure {
    /// The work of one launch, with copies of its values.
    pub(crate) fn bind(&self, launch: Launch<'_>) -> impl Fn() + Send + Sync + use<> {
        let keep = |arg: &Arg<'_>| match *arg {
            Arg::Memory { ptr, bytes } => Kept::Memory(ptr.expose_provenance(), bytes),
            Arg::Value(bytes) => Kept::Value(bytes.into()),
        };
        let call = Call {
            grid: *launch.grid,
            args: launch.args.iter().map(keep).collect(),
        };
        let body = self.body.clone();
        move || body(&call)
    }
}

#[derive(Debug)]
enum Kept {
    /// An address and a length.
    Memory(usize, usize),
    Value(Box<[u8]>),
}

/// The grid and the arguments of one launch of a closure.
#[derive(Debug)]
pub struct Call {
    grid: Grid,
    args: Vec<Kept>,
}

impl Call {
    /// The grid. The closure does the work of all of it.
    pub fn grid(&self) -> Grid {
        self.grid
    }

    /// The value passed as argument `index`.
    ///
    /// # Panics
    ///
    /// If that argument is not a value of the size of a `T`.
    pub fn value<T: Pod>(&self, index: usize) -> T {
        match self.args.get(index) {
            Some(Kept::Value(bytes)) if bytes.len() == size_of::<T>() => {
                bytemuck::pod_read_unaligned(bytes)
            }
            _ => panic!("argument {index} is no {}", std::any::type_name::<T>()),
        }
    }

    /// The buffer or span passed as argument `index`. The pointer is aligned, and never null.
    ///
    /// # Panics
    ///
    /// If that argument is not memory whose address and length suit a `T`.
    pub fn slice<T: Pod>(&self, index: usize) -> *mut [T] {
        let (first, len) = match self.args.get(index) {
            Some(Kept::Memory(_, 0)) => (std::ptr::dangling_mut(), 0),
            Some(&Kept::Memory(address, bytes))
                if address.is_multiple_of(align_of::<T>())
                    && bytes.is_multiple_of(size_of::<T>()) =>
            {
                let first = std::ptr::with_exposed_provenance_mut(address);
                (first, bytes / size_of::<T>())
            }
            _ => panic!("argument {index} is no [{}]", std::any::type_name::<T>()),
        };
        std::ptr::slice_from_raw_parts_mut(first, len)
    }
}
