"""PyTorch on usm's pool. Call `install` before the first use of the GPU."""

import ctypes
from pathlib import Path

import torch

# c10::detail::torchCheckFail(const char*, const char*, uint32_t, const char*)
_RAISE = "_ZN3c106detail14torchCheckFailEPKcS2_jS2_"
_HOOKS = {
    "set_record_stream_fn": "usm_torch_record_stream",
    "set_reset_fn": "usm_torch_empty_cache",
    "set_memory_fraction_fn": "usm_torch_set_memory_fraction",
    "set_begin_allocate_to_pool": "usm_torch_begin_pool",
}
_STATS = (
    "live_bytes",
    "cached_bytes",
    "reserved_bytes",
    "peak_live_bytes",
    "peak_reserved_bytes",
    "driver_calls",
)


class Pool:
    """The installed allocator."""

    def __init__(self, library: ctypes.CDLL) -> None:
        self._library = library
        library.usm_last_error.restype = ctypes.c_char_p

    def stats(self, device: int = 0) -> dict[str, int]:
        """The figures of `usm_stats` for a device, by PyTorch's index."""
        values = (ctypes.c_uint64 * len(_STATS))()
        if self._library.usm_torch_stats(device, values) != 0:
            raise RuntimeError(self._library.usm_last_error().decode())
        return dict(zip(_STATS, values, strict=True))


def install(library: str = "libusm_capi.so") -> Pool:
    """Has PyTorch take all GPU memory from usm. `library` is a path, or a name to search for."""
    usm = ctypes.CDLL(library)
    c10 = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libc10.so"))
    usm.usm_torch_set_raise(c10[_RAISE])
    allocator = torch.cuda.memory.CUDAPluggableAllocator(
        library, "usm_torch_alloc", "usm_torch_free"
    )
    for setter, function in _HOOKS.items():
        address = ctypes.cast(usm[function], ctypes.c_void_p).value
        getattr(allocator.allocator(), setter)(address)
    torch.cuda.memory.change_current_allocator(allocator)
    return Pool(usm)
