#include "transport/shm/windows.h"

#include <system_error>

#include "system/limits.h"

namespace plait {

namespace {

// Windows only save a copy. Under `ulimit -v` they must not take what the program will need, so all
// of a process's together get at most one part in this many of what would be free without them.
constexpr std::uint64_t kParts = 4;

std::atomic<std::uint64_t> mapped_bytes = 0;

}  // namespace

Windows::~Windows() {
  for (const auto& [first, window] : windows_) {
    mapped_bytes.fetch_sub(window.size(), std::memory_order_relaxed);
  }
}

bool Windows::map(Mapping& window, std::uint64_t first, std::uint64_t bytes) {
  bytes += message_bytes_;
  const std::uint64_t mapped = mapped_bytes.load(std::memory_order_relaxed);
  if ((mapped + bytes) * kParts - mapped > address_space_left()) return false;
  try {
    // The flag of the loan's message covers the start.
    window = Mapping(file_, start_.load(std::memory_order_relaxed) + first, bytes);
  } catch (const std::system_error&) {
    return false;
  }
  mapped_bytes.fetch_add(bytes, std::memory_order_relaxed);
  return true;
}

}  // namespace plait
