// PyTorch's caching allocator. Its mode comes from PYTORCH_ALLOC_CONF.
#include <c10/cuda/CUDACachingAllocator.h>

namespace cache = c10::cuda::CUDACachingAllocator;

struct Peer {
  c10::DeviceIndex device;

  Peer(const char*, int ordinal, size_t) : device(ordinal) {
    cache::init(device + 1);
    cache::resetPeakStats(device);
    cache::resetAccumulatedStats(device);
  }

  ~Peer() { cache::emptyCache(); }

  void* allocate(cudaStream_t stream, size_t bytes) {
    return cache::raw_alloc_with_stream(bytes, stream);
  }

  void free(cudaStream_t, void* block, size_t) { cache::raw_delete(block); }
};

#include "peer.hpp"

extern "C" void peer_usage(Peer* peer, uint64_t* peak_bytes, uint64_t* calls) noexcept {
  auto stats = cache::getDeviceStats(peer->device);
  *peak_bytes = stats.reserved_bytes[0].peak;
  *calls = stats.num_device_alloc + stats.num_device_free;
}
