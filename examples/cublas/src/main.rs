//! cuBLAS, through cudarc, on `usm`'s buffers: `cargo run -p usm-example-cublas`.
//!
//! It needs an NVIDIA GPU and cuBLAS. Set `CUDARC_CUDA_VERSION`, such as `13000`, when building on a
//! machine without that toolkit.

use std::sync::Arc;

use anyhow::{Result, ensure};
use cudarc::cublas::sys::cublasOperation_t::CUBLAS_OP_N;
use cudarc::cublas::{CudaBlas, result as cublas};
use cudarc::driver::{CudaContext, CudaStream, DevicePtrMut};
use usm::{Access, Device, DeviceBuffer, Queue};

/// The order of the matrices.
const N: usize = 256;

type Matrix = DeviceBuffer<f32>;

/// Enqueues `a` times `b` on `queue`.
fn multiply(blas: &CudaBlas, queue: &Queue, a: &Matrix, b: &Matrix) -> Result<Matrix> {
    ensure!(
        [a.len(), b.len()] == [N * N; 2],
        "a matrix has another size"
    );
    let mut c: Matrix = queue.alloc(N * N)?;
    let (handle, n, op) = (*blas.handle(), N as i32, CUBLAS_OP_N);
    let accesses = [Access::read(a), Access::read(b), Access::write(&mut c)];
    // SAFETY: cuBLAS enqueues on the lent stream, and touches the three matrices as declared.
    unsafe {
        queue.external(&accesses, |lent| {
            let (a, b, c) = (lent.ptr(0), lent.ptr(1), lent.ptr(2));
            cublas::set_stream(handle, lent.queue().cast())?;
            cublas::sgemm(handle, op, op, n, n, n, &1.0, a, n, b, n, &0.0, c, n)
        })??;
    }
    Ok(c)
}

/// Checks that every value of a matrix is `expected`, through a queue that is told nothing else.
fn check(what: &str, matrix: &Matrix, expected: usize) -> Result<()> {
    let values = matrix.device().queue()?.to_vec(matrix)?;
    ensure!(values == [expected as f32; N * N], "{what}: wrong product");
    println!("{what}: ok");
    Ok(())
}

/// Multiplies at once, and then in a graph with a temporary matrix.
fn run_and_replay(what: &str, blas: &CudaBlas, queue: &Queue) -> Result<()> {
    let mut a: Matrix = queue.alloc_from(&vec![1.0; N * N])?;
    // This first call also lets cuBLAS set itself up outside the capture.
    check(what, &multiply(blas, queue, &a, &a)?, N)?;

    let cube = || multiply(blas, queue, &multiply(blas, queue, &a, &a)?, &a);
    let (graph, cube) = queue.capture(cube)?;
    for value in [2_usize, 3] {
        queue.fill(&mut a, value as f32)?;
        // SAFETY: nothing else is using the matrices, and the cuBLAS handle is alive.
        unsafe { queue.replay(&graph) }?;
        check(&format!("{what}, replayed"), &cube, value.pow(3) * N * N)?;
    }
    Ok(())
}

/// Multiplies a matrix that cudarc allocated and is still filling.
fn adopt(blas: &CudaBlas, queue: &Queue, stream: &Arc<CudaStream>) -> Result<()> {
    let mut slice = stream.clone_htod(&vec![2.0_f32; N * N])?;
    let ptr = slice.device_ptr_mut(stream).0 as *mut f32;
    // SAFETY: the slice owns that many values on this device, and its only work is on this stream.
    let a: Matrix = unsafe { queue.adopt(ptr, N * N, slice) }.map_err(usm::Error::from)?;
    check("cudarc's memory", &multiply(blas, queue, &a, &a)?, 4 * N)
}

fn main() -> Result<()> {
    let device = Device::select("cuda")?;
    // cudarc uses the device's primary context too.
    let stream = CudaContext::new(device.raw().handle().addr())?.new_stream()?;
    let blas = CudaBlas::new(stream.clone())?;

    let ours = device.queue()?;
    run_and_replay("usm's stream", &blas, &ours)?;

    // SAFETY: the stream outlives the queue, and only the queue captures it.
    let theirs = unsafe { device.wrap_queue(stream.cu_stream().cast()) }?;
    run_and_replay("cudarc's stream", &blas, &theirs)?;
    adopt(&blas, &theirs, &stream)?;
    Ok(device.trim()?)
}
