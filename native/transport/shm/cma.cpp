#include "transport/shm/cma.h"

#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <vector>

#include "kernels/copy.h"
#include "system/clock.h"

namespace plait {

namespace {

template <typename Body>
Duration best_time(Body body) {
  Duration best = Duration::max();
  for (int attempt = 0; attempt < 5; ++attempt) {
    const Time start = Clock::now();
    body();
    best = std::min(best, Clock::now() - start);
  }
  return best;
}

}  // namespace

bool cma_read(pid_t pid, std::byte* target, std::uint64_t address, std::size_t bytes) {
  while (bytes) {
    const iovec here{target, bytes}, there{reinterpret_cast<void*>(address), bytes};
    const ssize_t count = process_vm_readv(pid, &here, 1, &there, 1, 0);
    if (count <= 0) return false;
    target += count;
    address += count;
    bytes -= count;
  }
  return true;
}

bool cma_is_faster() {
  static const bool is_faster = [] {
    constexpr std::size_t kBytes = 128 * 1024;
    std::vector<std::byte> memory(3 * kBytes);
    std::byte *source = memory.data(), *staging = source + kBytes, *target = staging + kBytes;
    const Duration staged = best_time([&] {
      copy_bytes(staging, source, kBytes);
      copy_bytes(target, staging, kBytes);
    });
    const auto address = reinterpret_cast<std::uint64_t>(source);
    return best_time([&] { cma_read(getpid(), target, address, kBytes); }) < staged;
  }();
  return is_faster;
}

}  // namespace plait
