#include "system/pages.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>

namespace plait {

namespace {

constexpr std::uintptr_t kHugePage = 2 << 20;
// Below this, allocators keep what is freed, and a system call would only cost time.
constexpr std::size_t kMinBytes = 256 << 10;
// MADV_POPULATE_WRITE, which older headers lack. Kernels before 5.14 refuse it, harmlessly.
constexpr int kPopulateWrite = 23;

void* at(std::uintptr_t address) { return reinterpret_cast<void*>(address); }

}  // namespace

void fault_in(std::byte* data, std::size_t bytes) {
  if (bytes < kMinBytes) return;
  static const auto page = static_cast<std::uintptr_t>(sysconf(_SC_PAGESIZE));
  const auto address = reinterpret_cast<std::uintptr_t>(data);
  const std::uintptr_t end = (address + bytes) / page * page;
  for (std::uintptr_t from = (address + page - 1) / page * page, to; from < end; from = to) {
    to = std::min(end, (from / kHugePage + 1) * kHugePage);
    // Populating what is resident is slow. A heap shrinks from its top, so the last page tells.
    unsigned char resident = 1;
    mincore(at(to - page), page, &resident);
    if (resident & 1) continue;
    if (to - from == kHugePage) madvise(at(from), kHugePage, MADV_HUGEPAGE);
    madvise(at(from), to - from, kPopulateWrite);
  }
}

void discard_shared(std::byte* data, std::size_t bytes) {
  const std::uintptr_t page = getpagesize(), address = reinterpret_cast<std::uintptr_t>(data);
  const std::uintptr_t from = (address + page - 1) / page * page,
                       to = (address + bytes) / page * page;
  if (from < to) madvise(at(from), to - from, MADV_REMOVE);
}

}  // namespace plait
