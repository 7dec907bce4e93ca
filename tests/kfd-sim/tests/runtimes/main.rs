//! The simulator under AMD's real runtimes. Run these with `cargo xtask test kfd-sim`.
#![cfg(target_os = "linux")]

mod faults;
mod hip;
mod hsa;
mod machine;
mod process;
mod queues;
mod streams;
mod transfers;

/// Calls a C function of a library and returns its status. Arguments are integers and pointers.
///
/// Each use must match the function's signature, and pass pointers that are valid for it.
macro_rules! call {
    ($library:expr, $name:ident($($argument:expr),*)) => {{
        let (library, arguments): (&libloading::Library, _) = (&$library, [$($argument as usize),*]);
        // SAFETY: as this macro requires.
        unsafe { $crate::invoke(library, stringify!($name), &arguments) as u32 }
    }};
}

/// As `call!`, for a call that must succeed.
macro_rules! ok {
    ($library:expr, $name:ident($($argument:expr),*)) => {
        assert_eq!($crate::call!($library, $name($($argument),*)), 0, stringify!($name))
    };
}

pub(crate) use {call, ok};

/// Every argument takes a register or a stack slot of its own, and C ignores any extra ones.
///
/// # Safety
/// The function takes these integers and pointers, and may be called with them.
unsafe fn invoke(library: &libloading::Library, name: &str, arguments: &[usize]) -> usize {
    type W = usize;
    type Function = unsafe extern "C" fn(W, W, W, W, W, W, W, W, W, W, W) -> W;
    let [a, b, c, d, e, f, g, h, i, j, k] =
        std::array::from_fn(|index| arguments.get(index).copied().unwrap_or(0));
    // SAFETY: the caller's promise.
    unsafe { library.get::<Function>(name).expect(name)(a, b, c, d, e, f, g, h, i, j, k) }
}

/// Loads one of the runtimes for good.
fn load(name: &str) -> &'static libloading::Library {
    // SAFETY: the runtimes are safe to load.
    Box::leak(Box::new(
        unsafe { libloading::Library::new(name) }.expect(name),
    ))
}

/// Bytes that do not repeat at any power of two.
fn pattern(len: usize) -> Vec<u8> {
    let mut bytes = Vec::from_iter(0..251).repeat(len.div_ceil(251));
    bytes.truncate(len);
    bytes
}

/// Copies bytes out of memory that the CPU can reach.
fn read(address: u64, len: usize) -> Vec<u8> {
    // SAFETY: the tests pass what they have allocated.
    unsafe { std::slice::from_raw_parts(address as *const u8, len) }.to_vec()
}

/// Copies bytes into memory that the CPU can reach.
fn write(address: u64, bytes: &[u8]) {
    // SAFETY: the tests pass what they have allocated.
    unsafe { (address as *mut u8).copy_from(bytes.as_ptr(), bytes.len()) }
}

fn sim() -> usm_kfd_sim_control::Sim {
    usm_kfd_sim_control::Sim::attach().expect("run these tests with `cargo xtask test kfd-sim`")
}

const MIB: usize = 1 << 20;
