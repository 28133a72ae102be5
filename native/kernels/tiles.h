// Transposes and reverses small matrices in registers, with only the shuffles that SSE2 and NEON
// have. Caches bound these copies, so wider registers would gain little.
#pragma once

#include <type_traits>

#include "kernels/vectors.h"

namespace plait::kernels {
namespace {

// A matrix of `T`, row after row, in vectors of `Width` bytes.
template <class T, std::size_t Rows, std::size_t Columns, std::size_t Width = 16>
struct Tile {
  using V = Vector<T, Width>;
  static constexpr std::size_t kVectors = Rows * Columns / kLanes<V>;

  // Reads `Pieces` equal parts of the matrix, which lie `stride` bytes apart.
  template <std::size_t Pieces>
  PLAIT_INLINE void read(const std::byte* from, std::int64_t stride) {
    PLAIT_UNROLL
    for (std::size_t piece = 0; piece < Pieces; ++piece, from += stride) {
      PLAIT_UNROLL
      for (std::size_t i = 0; i < kVectors / Pieces; ++i)
        vectors[piece * kVectors / Pieces + i] = load<V>(from + i * Width);
    }
  }

  // Likewise, but writes only the first `kept` parts.
  template <std::size_t Pieces>
  PLAIT_INLINE void write(std::byte* to, std::int64_t stride, std::size_t kept = Pieces) const {
    PLAIT_UNROLL
    for (std::size_t piece = 0; piece < Pieces; ++piece, to += stride) {
      if (piece == kept) break;
      PLAIT_UNROLL
      for (std::size_t i = 0; i < kVectors / Pieces; ++i)
        store(to + i * Width, vectors[piece * kVectors / Pieces + i]);
    }
  }

  // Modulo the last index, a transpose multiplies an element's index by Rows, which is to divide it
  // by Columns. A zip of the two halves doubles it and an unzip halves it. So one of the two counts
  // must be a power of two.
  PLAIT_INLINE void transpose() {
    constexpr bool kUnzips =
        (Columns & (Columns - 1)) == 0 && (Columns < Rows || Rows & (Rows - 1));
    PLAIT_UNROLL
    for (std::size_t factor = 1; factor < (kUnzips ? Columns : Rows); factor *= 2) {
      const Tile old = *this;
      PLAIT_UNROLL
      for (std::size_t i = 0; i < kHalf; ++i) {
        if constexpr (kUnzips) {
          const V a = old.vectors[2 * i], b = old.vectors[2 * i + 1];
          vectors[i] = shuffle<V, unzipped<0>>(a, b);
          vectors[kHalf + i] = shuffle<V, unzipped<1>>(a, b);
        } else {
          const V a = old.vectors[i], b = old.vectors[kHalf + i];
          vectors[2 * i] = shuffle<V, zipped<0>>(a, b);
          vectors[2 * i + 1] = shuffle<V, zipped<1>>(a, b);
        }
      }
    }
  }

  V vectors[kVectors];

 private:
  static constexpr std::size_t kHalf = kVectors / 2;
  static_assert(kVectors % 2 == 0);

  template <std::size_t High>
  static constexpr std::size_t zipped(std::size_t lane) {
    return High * kLanes<V> / 2 + lane / 2 + lane % 2 * kLanes<V>;
  }

  template <std::size_t Odd>
  static constexpr std::size_t unzipped(std::size_t lane) {
    return 2 * lane + Odd;
  }
};

template <std::size_t Lanes>
constexpr std::size_t backwards(std::size_t lane) {
  return Lanes - 1 - lane;
}

// SSE2 has no shuffle of narrow lanes, so those trade places by rotation.
template <class T>
PLAIT_INLINE Vector<T, 16> reversed(Vector<T, 16> v) {
  if constexpr (sizeof(T) >= 4) {
    return shuffle<Vector<T, 16>, backwards<16 / sizeof(T)>>(v, v);
  } else {
    using Pair = std::conditional_t<sizeof(T) == 1, std::uint16_t, std::uint32_t>;
    const auto pairs = reversed<Pair>(as<Vector<Pair, 16>>(v));
    return as<Vector<T, 16>>(pairs << 8 * sizeof(T) | pairs >> 8 * sizeof(T));
  }
}

}  // namespace
}  // namespace plait::kernels
