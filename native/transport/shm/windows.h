// A peer's heap, mapped in windows as its loans come, so that no rank need tell another what it
// allocates.
#pragma once

#include <algorithm>
#include <atomic>
#include <bit>
#include <cstdint>
#include <unordered_map>

#include "system/process.h"

namespace plait {

class Windows {
 public:
  // The heap is the part of `file` from `start` on. Windows overlap by `message_bytes`, so that no
  // message is cut in two.
  Windows(const Descriptor& file, const std::atomic<std::uint64_t>& start,
          std::size_t message_bytes)
      : file_(file), start_(start), message_bytes_(message_bytes) {}
  Windows(const Windows&) = delete;
  ~Windows();

  // Null if there is no address space to spare for it.
  std::byte* at(std::uint64_t offset) {
    // Each is as long as all before it, so a heap takes at most twice the address space that it has
    // at its owner. The cap keeps that excess small, and leaves a large heap few mappings.
    const std::uint64_t bytes = std::bit_floor(std::clamp(offset, kShortest, kLongest));
    const std::uint64_t first = offset & -bytes;
    Mapping& window = windows_[first];
    if (!window.data() && !map(window, first, bytes)) [[unlikely]] {
      return nullptr;
    }
    return window.data() + (offset - first);
  }

 private:
  static constexpr std::uint64_t kShortest = 1 << 20, kLongest = 256 << 20;

  bool map(Mapping& window, std::uint64_t first, std::uint64_t bytes);

  const Descriptor& file_;
  const std::atomic<std::uint64_t>& start_;
  const std::size_t message_bytes_;
  std::unordered_map<std::uint64_t, Mapping> windows_;
};

}  // namespace plait
