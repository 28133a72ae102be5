// Copies between arrays and staging memory.
#pragma once

#include <cstddef>
#include <cstring>

namespace plait {

// For at least `kLongCopy` bytes, which do not overlap.
using Copier = void (*)(std::byte* target, const std::byte* source, std::size_t bytes);

inline constexpr std::size_t kLongCopy = 2048;

Copier find_copier();

// Whether that copier overwrites lines without first fetching them from the cache that has them.
bool copies_without_fetching();

// From about this length the C library's memcpy uses `rep movsb`. On AMD Zen 3 that measured ten
// times slower than a loop where the target lies just past the source modulo 4 KiB, as a large
// NumPy array does from a staging buffer.
inline void copy_bytes(std::byte* target, const std::byte* source, std::size_t bytes) {
  if (bytes < kLongCopy) {
    std::memcpy(target, source, bytes);
  } else {
    find_copier()(target, source, bytes);
  }
}

// A copy with non-temporal stores, which bypass the cache and so need not read the target's lines
// first.
void copy_non_temporal(std::byte* target, const std::byte* source, std::size_t bytes);

}  // namespace plait
