// A peer's heap, mapped in windows as its loans come, so that no rank need tell another what it
// allocates.
#pragma once

#include <cstdint>
#include <mutex>
#include <unordered_map>

#include "system/process.h"

namespace plait {

// Windows overlap by this much, so that no loan is cut in two.
inline constexpr std::size_t kLongestLoan = 256 << 10;

// A part of the heap. Its mapping lasts as long as the Windows.
struct Window {
  bool holds(std::uint64_t offset) const { return offset - first < bytes; }
  std::byte* at(std::uint64_t offset) const { return data ? data + (offset - first) : nullptr; }

  std::uint64_t first = 0, bytes = 0;
  std::byte* data = nullptr;
};

// Any thread may use it.
class Windows {
 public:
  explicit Windows(const Descriptor& file) : file_(file) {}
  Windows(const Windows&) = delete;
  ~Windows();

  // The heap is the part of the file from `start` on. The window is empty if there is no address
  // space to spare for it.
  Window around(std::uint64_t start, std::uint64_t offset);

 private:
  bool map(Mapping& window, std::uint64_t position, std::uint64_t bytes);

  const Descriptor& file_;
  std::mutex mutex_;
  std::unordered_map<std::uint64_t, Mapping> windows_;
};

}  // namespace plait
