//! Launches beside `cuLaunchKernel`, with the same code, stream and memory.

use anyhow::Result;
use cudarc::driver::{result, sys};
use usm::{Access, DeviceBuffer, Grid};

use super::calls::{batch, take_turns};
use crate::Bench;
use crate::peers::cuda::Gpu;
use crate::table::Table;

/// PTX, so that no compiler is needed. The kernels do nothing, which leaves the driver least to hide behind.
const PTX: &std::ffi::CStr = c"
.version 7.0
.target sm_52
.address_size 64
.visible .entry none() { ret; }
.visible .entry four(.param .f32 a, .param .u64 x, .param .u64 y, .param .u32 n) { ret; }
.visible .entry ten(.param .f32 a, .param .u64 x, .param .u64 y, .param .u32 n,
    .param .u64 p, .param .u64 q, .param .u64 r, .param .u64 s, .param .u64 t, .param .u64 u) { ret; }
";

pub(super) fn run(bench: &Bench) -> Result<Vec<Table>> {
    let rows = ["No arguments", "2 buffers, 2 values", "8 buffers, 2 values"];
    let mut table = Table::new("Launching a kernel: ns per call", rows);
    if let Err(error) = Gpu::of(&bench.device) {
        table.note(format!("Skipped: {error}"));
        return Ok(vec![table]);
    }
    let queue = &bench.device.queue()?;
    let buffer = || queue.alloc_zeroed(256);
    let inputs = (0..7).map(|_| buffer());
    let x: Vec<DeviceBuffer<f32>> = inputs.collect::<usm::Result<_>>()?;
    let mut y = buffer()?;
    let (a, n, grid) = (2.0_f32, 256_u32, Grid::new(1, 256));
    let (y_address, addresses) = (y.as_ptr(), Vec::from_iter(x.iter().map(|x| x.as_ptr())));
    let mut raw_args = vec![
        std::ptr::from_ref(&a).cast::<()>(),
        addresses.as_ptr().cast(),
        std::ptr::from_ref(&y_address).cast(),
        std::ptr::from_ref(&n).cast(),
    ];
    raw_args.extend(
        addresses[1..]
            .iter()
            .map(|it| std::ptr::from_ref(it).cast()),
    );

    // SAFETY: the text is whole PTX.
    let (ours, theirs) = unsafe {
        (
            bench.device.load(PTX.to_bytes())?,
            result::module::load_data(PTX.as_ptr().cast())?,
        )
    };
    let mut pairs = Vec::new();
    for name in [c"none", c"four", c"ten"] {
        let kernel = &ours.kernel(name.to_str()?)?;
        // SAFETY: the module is loaded.
        let function = unsafe { result::module::get_function(theirs, name.into()) }?;
        let (args, extra) = (raw_args.as_mut_ptr().cast(), std::ptr::null_mut());
        // SAFETY: each kernel gets its own parameters, and touches no memory.
        pairs.push(take_turns(queue, |is_ours| unsafe {
            match (is_ours, kernel.name()) {
                (true, "none") => batch(|| Ok(queue.launch(kernel, grid, ())?)),
                (true, "four") => {
                    batch(|| Ok(queue.launch(kernel, grid, (a, &x[0], &mut y, n))?))
                }
                (true, _) => batch(|| {
                    let all = (
                        a, &x[0], &mut y, n, &x[1], &x[2], &x[3], &x[4], &x[5], &x[6],
                    );
                    Ok(queue.launch(kernel, grid, all)?)
                }),
                (false, _) => queue.external(&[Access::write(&mut y)], |lent| {
                    let stream = lent.queue().cast();
                    batch(|| {
                        Ok(
                            sys::cuLaunchKernel(function, 1, 1, 1, n, 1, 1, 0, stream, args, extra)
                                .result()?,
                        )
                    })
                })?,
            }
        })?);
    }
    queue.finish()?;
    // SAFETY: its launches have ended.
    unsafe { result::module::unload(theirs) }?;
    table.column("usm", pairs.iter().map(|pair| pair[0]));
    table.peer(
        "cuLaunchKernel",
        Ok(pairs.iter().map(|pair| pair[1]).collect()),
    );
    table.compare("usm / driver", |ours, driver| ours / driver);
    Ok(vec![table])
}
