#include "tests/long/sanitizers/threads/memory.h"

#include <sanitizer/tsan_interface_atomic.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/uio.h>

#include <cstring>

namespace plait::testing {

namespace {

// Enough for the FIFOs and a peer's window on the heap. The pages are sparse.
constexpr std::size_t kMapped = std::size_t{1} << 30;

struct Whole {
  ino_t inode;
  std::byte* data;
};

std::vector<Whole> segments;
std::size_t fifo_length;
std::size_t weak_from = 0, weak_to = 0;  // Offsets in a FIFO.

ino_t inode_of(int fd) {
  struct stat status;
  check(!fstat(fd, &status), "a segment is open");
  return status.st_ino;
}

std::optional<std::size_t> offset_in_segment(const volatile void* address) {
  for (const Whole& segment : segments) {
    const std::size_t offset =
        reinterpret_cast<std::uintptr_t>(address) - reinterpret_cast<std::uintptr_t>(segment.data);
    if (offset < kMapped) return offset;
  }
  return std::nullopt;
}

bool is_weakened(const volatile void* flag) {
  const std::optional<std::size_t> offset = weak_to ? offset_in_segment(flag) : std::nullopt;
  if (!offset || *offset < kPage) return false;
  const std::size_t within = (*offset - kPage) % fifo_length;  // One page of records comes first.
  return weak_from <= within && within < weak_to;
}

}  // namespace

void map_once(const Script& script, const std::vector<Site>& sites) {
  fifo_length = fifo_bytes(script.buffer_bytes);
  for (const Site& site : sites) {
    void* data = mmap(nullptr, kMapped, PROT_READ | PROT_WRITE, MAP_SHARED, site.memory, 0);
    check(data != MAP_FAILED, "a segment can be mapped");
    segments.push_back({inode_of(site.memory), static_cast<std::byte*>(data)});
  }
}

void weaken(std::string_view flag) {
  if (flag == "slot") {
    weak_from = offsetof(Fifo, slots);
    weak_to = weak_from + sizeof(Fifo::slots);
  } else if (flag == "consumed") {
    weak_from = offsetof(Fifo, consumed);
    weak_to = weak_from + sizeof(Fifo::consumed);
  } else {
    check(flag == "nothing", "the flag is known");
  }
}

#pragma GCC visibility push(default)
extern "C" {

void* __wrap_mmap(void* hint, std::size_t bytes, int protection, int flags, int fd, off_t offset) {
  for (const Whole& segment : segments) {
    if (fd < 0 || inode_of(fd) != segment.inode) continue;
    check(offset + bytes <= kMapped, "a mapping lies within the whole");
    return segment.data + offset;
  }
  return mmap(hint, bytes, protection, flags, fd, offset);
}

int __wrap_munmap(void* address, std::size_t bytes) {
  return offset_in_segment(address) ? 0 : munmap(address, bytes);
}

ssize_t __wrap_process_vm_readv(pid_t, const iovec* here, unsigned long, const iovec* there,
                                unsigned long, unsigned long) {
  std::memcpy(here->iov_base, there->iov_base, there->iov_len);
  return there->iov_len;
}

void __wrap___tsan_atomic64_store(volatile __tsan_atomic64* flag, __tsan_atomic64 value,
                                  __tsan_memory_order order) {
  __tsan_atomic64_store(flag, value, is_weakened(flag) ? __tsan_memory_order_relaxed : order);
}
}
#pragma GCC visibility pop

}  // namespace plait::testing
