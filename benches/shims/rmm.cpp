// RMM's pool and arena, each given so much of the device at the start that it need not grow.
#include <optional>
#include <string_view>

#include <rmm/mr/arena_memory_resource.hpp>
#include <rmm/mr/cuda_memory_resource.hpp>
#include <rmm/mr/pool_memory_resource.hpp>

struct Peer {
  static constexpr size_t alignment = 256;
  std::optional<rmm::mr::pool_memory_resource> pool;
  std::optional<rmm::mr::arena_memory_resource> arena;

  Peer(std::string_view mode, int, size_t device_bytes) {
    size_t tenth = device_bytes / 10 >> 21 << 21;
    if (mode == "pool") {
      pool.emplace(rmm::mr::cuda_memory_resource{}, 3 * tenth);
    } else {
      arena.emplace(rmm::mr::cuda_memory_resource{}, 6 * tenth);
    }
  }

  void* allocate(cuda::stream_ref stream, size_t bytes) {
    return pool ? pool->allocate(stream, bytes, alignment)
                : arena->allocate(stream, bytes, alignment);
  }

  void free(cuda::stream_ref stream, void* block, size_t bytes) {
    pool ? pool->deallocate(stream, block, bytes, alignment)
         : arena->deallocate(stream, block, bytes, alignment);
  }
};

#include "peer.hpp"
