#include "transport/shm/windows.h"

#include <algorithm>
#include <atomic>
#include <bit>
#include <system_error>

#include "system/limits.h"
#include "system/pages.h"

namespace plait {

namespace {

// Windows only save a copy. Under `ulimit -v` they must not take what the program will need, so all
// of a process's together get at most one part in this many of what would be free without them.
constexpr std::uint64_t kParts = 4;

constexpr std::uint64_t kShortest = 1 << 20, kLongest = 256 << 20;

std::atomic<std::uint64_t> mapped_bytes = 0;

}  // namespace

void Windows::clear() {
  std::lock_guard lock(mutex_);
  for (const auto& [first, window] : windows_) {
    mapped_bytes.fetch_sub(window.size(), std::memory_order_relaxed);
  }
  windows_.clear();
}

Window Windows::around(std::uint64_t start, std::uint64_t offset) {
  // Each is as long as all before it, so a heap takes at most twice the address space that it has
  // at its owner. The cap keeps that excess small, and leaves a large heap few mappings.
  const std::uint64_t bytes = std::bit_floor(std::clamp(offset, kShortest, kLongest));
  const std::uint64_t first = offset & -bytes;
  std::lock_guard lock(mutex_);
  Mapping& window = windows_[first];
  if (!window.data() && !map(window, start + first, bytes + kLongestLoan)) return {};
  return {first, bytes, window.data()};
}

bool Windows::map(Mapping& window, std::uint64_t position, std::uint64_t bytes) {
  const std::uint64_t mapped = mapped_bytes.load(std::memory_order_relaxed);
  if ((mapped + bytes) * kParts - mapped > address_space_left()) return false;
  try {
    window = Mapping(file_, position, bytes, address_for_huge_pages(position, bytes));
  } catch (const std::system_error&) {
    return false;
  }
  mapped_bytes.fetch_add(bytes, std::memory_order_relaxed);
  return true;
}

}  // namespace plait
