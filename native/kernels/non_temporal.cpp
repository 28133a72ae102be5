#include <algorithm>
#include <cstdint>

#include "kernels/copy.h"

#if defined(__x86_64__)
#include <emmintrin.h>
#endif

namespace plait {

// Arm's cores notice long runs of stores and bypass the cache unasked. On x86 the stores meet in a
// buffer that holds a line, so wider ones than every CPU has gain nothing.
void copy_non_temporal(std::byte* target, const std::byte* source, std::size_t bytes) {
#if defined(__x86_64__)
  const auto store_line = [=](std::size_t at) {
    const auto* from = reinterpret_cast<const __m128i*>(source + at);
    auto* to = reinterpret_cast<__m128i*>(target + at);
    const __m128i a = _mm_loadu_si128(from), b = _mm_loadu_si128(from + 1);
    const __m128i c = _mm_loadu_si128(from + 2), d = _mm_loadu_si128(from + 3);
    _mm_stream_si128(to, a);
    _mm_stream_si128(to + 1, b);
    _mm_stream_si128(to + 2, c);
    _mm_stream_si128(to + 3, d);
  };
  const std::size_t head = std::min(bytes, -reinterpret_cast<std::uintptr_t>(target) % 64);
  const std::size_t half = (bytes - head) / 256 * 128, tail = head + 2 * half;
  std::memcpy(target, source, head);
  // Two runs at once keep more misses in flight than one.
  for (std::size_t at = head; at < head + half; at += 128) {
    store_line(at);
    store_line(at + 64);
    store_line(at + half);
    store_line(at + half + 64);
  }
  std::memcpy(target + tail, source + tail, bytes - tail);
  _mm_sfence();  // No release orders these stores.
#else
  copy_bytes(target, source, bytes);
#endif
}

}  // namespace plait
