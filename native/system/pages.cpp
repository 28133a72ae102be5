#include "system/pages.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <string>

namespace plait {

namespace {

// Below this, allocators keep what is freed, and a system call would only cost time.
constexpr std::size_t kMinBytes = 256 << 10;
// MADV_POPULATE_WRITE, which older headers lack. Kernels before 5.14 refuse it, harmlessly.
constexpr int kPopulateWrite = 23;
constexpr int kCollapse = 25;  // MADV_COLLAPSE, likewise from 6.1 on.

void* at(std::uintptr_t address) { return reinterpret_cast<void*>(address); }

bool is_resident(std::uintptr_t page) {
  unsigned char state = 1;
  mincore(at(page), 1, &state);
  return state & 1;
}

// MADV_COLLAPSE would ignore an administrator's choice to have none.
bool has_huge_pages() {
  static const bool has = [] {
    std::string choices;
    std::getline(std::ifstream("/sys/kernel/mm/transparent_hugepage/enabled"), choices);
    return !choices.empty() && choices.find("[never]") == std::string::npos;
  }();
  return has;
}

// By default, shared memory gets no huge page from a fault. It gets one from a collapse, which
// needs one small page to start from.
bool fault_in_huge(std::uintptr_t start, std::uintptr_t page) {
  madvise(at(start), kHugePage, MADV_HUGEPAGE);
  madvise(at(start), page, kPopulateWrite);
  return is_resident(start + kHugePage - page) ||
         (has_huge_pages() && madvise(at(start), kHugePage, kCollapse) == 0);
}

}  // namespace

void fault_in(std::byte* data, std::size_t bytes) {
  if (bytes < kMinBytes) return;
  static const auto page = static_cast<std::uintptr_t>(sysconf(_SC_PAGESIZE));
  const auto address = reinterpret_cast<std::uintptr_t>(data);
  const std::uintptr_t end = (address + bytes + page - 1) / page * page;
  for (std::uintptr_t from = address / page * page, to; from < end; from = to) {
    to = std::min(end, (from / kHugePage + 1) * kHugePage);
    // Populating what is resident is slow. A heap shrinks from its top, so the last page tells,
    // unless the array shares it with whatever follows.
    if (is_resident(std::min(to, (address + bytes) / page * page) - page)) continue;
    if (to - from == kHugePage && fault_in_huge(from, page)) continue;
    madvise(at(from), to - from, kPopulateWrite);
  }
}

bool discard_shared(std::byte* data, std::size_t bytes) {
  const std::uintptr_t page = getpagesize(), address = reinterpret_cast<std::uintptr_t>(data);
  const std::uintptr_t from = (address + page - 1) / page * page,
                       to = (address + bytes) / page * page;
  return from >= to || madvise(at(from), to - from, MADV_REMOVE) == 0;
}

bool seems_resident(const std::byte* data, std::size_t bytes) {
  const std::uintptr_t page = getpagesize(), address = reinterpret_cast<std::uintptr_t>(data);
  for (std::size_t left = bytes; left; left -= std::min(left, kHugePage)) {
    if (!is_resident((address + left - 1) / page * page)) return false;
  }
  return true;
}

void prefer_huge_pages(std::byte* data, std::size_t bytes) { madvise(data, bytes, MADV_HUGEPAGE); }

void* address_for_huge_pages(std::uint64_t position, std::size_t bytes) {
  if (bytes < kHugePage) return nullptr;
  void* room = mmap(nullptr, bytes + kHugePage, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (room == MAP_FAILED) return nullptr;
  munmap(room, bytes + kHugePage);
  const auto start = reinterpret_cast<std::uintptr_t>(room);
  return at(start + (position - start) % kHugePage);
}

}  // namespace plait
