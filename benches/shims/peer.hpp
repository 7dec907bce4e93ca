// The C interface of a peer that is written in C++. A shim defines `Peer` and then includes this.
// No exception crosses it: a failure is a null pointer, and `peer_error` says why.
#include <cstddef>
#include <exception>
#include <string>

namespace {
thread_local std::string last_error;

template <class Body> void* guarded(Body body) noexcept {
  try {
    return body();
  } catch (const std::exception& error) {
    last_error = error.what();
    return nullptr;
  }
}
} // namespace

extern "C" {
const char* peer_error() noexcept { return last_error.c_str(); }

void* peer_open(const char* mode, int device, size_t device_bytes) noexcept {
  return guarded([&] { return new Peer(mode, device, device_bytes); });
}

void peer_close(Peer* peer) noexcept { delete peer; }

void* peer_allocate(Peer* peer, cudaStream_t stream, size_t bytes) noexcept {
  return guarded([&] { return peer->allocate(stream, bytes); });
}

void peer_free(Peer* peer, cudaStream_t stream, void* block, size_t bytes) noexcept {
  peer->free(stream, block, bytes);
}
}
