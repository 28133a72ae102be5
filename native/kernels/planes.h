// The loops of a strided copy. Each copies one plane: two axes of the array.
#pragma once

#include <algorithm>
#include <cstdlib>

#include "kernels/copy.h"
#include "kernels/strided.h"
#include "kernels/tiles.h"

namespace plait::kernels {
namespace {

// The target's strides are shortest along the inner axis.
struct Plane {
  // Whether the source's are shortest along the other.
  bool transposes() const {
    return outer.source_stride && std::abs(outer.source_stride) < std::abs(inner.source_stride);
  }

  CopyAxis inner, outer;
  std::size_t run;
};

// Each loop copies the plane first, so that stores cannot be taken to change it.
using PlaneCopier = void (*)(std::byte* target, const std::byte* source, const Plane& plane);

constexpr std::int64_t kLine = 64;

template <std::size_t Size>
PLAIT_INLINE void move_exactly(std::byte* to, const std::byte* from, std::size_t) {
  __builtin_memcpy(to, from, Size);
}

// For Size to 2 * Size bytes.
template <std::size_t Size>
PLAIT_INLINE void move_ends(std::byte* to, const std::byte* from, std::size_t run) {
  __builtin_memcpy(to, from, Size);
  __builtin_memcpy(to + run - Size, from + run - Size, Size);
}

// Any plane, a run at a time.
template <void (*Move)(std::byte*, const std::byte*, std::size_t), int Unrolled = 4>
[[gnu::noinline]] void copy_runs(std::byte* target, const std::byte* source, const Plane& plane) {
  const auto [inner, outer, run] = plane;
  for (std::int64_t row = 0; row < outer.count; ++row) {
    std::byte* to = target + row * outer.target_stride;
    const std::byte* from = source + row * outer.source_stride;
    std::int64_t left = inner.count;
    for (; left >= Unrolled; left -= Unrolled) {
      PLAIT_UNROLL
      for (int i = 0; i < Unrolled; ++i)
        Move(to + i * inner.target_stride, from + i * inner.source_stride, run);
      to += Unrolled * inner.target_stride;
      from += Unrolled * inner.source_stride;
    }
    for (; left; --left, to += inner.target_stride, from += inner.source_stride)
      Move(to, from, run);
  }
}

// In the rest, a run is a `T`, and runs are adjacent along the inner axis of the target.

// Copies what follows the first `done` indices of the inner axis.
template <class T>
void copy_rest(std::byte* target, const std::byte* source, Plane plane, std::int64_t done) {
  plane.inner.count -= done;
  copy_runs<move_exactly<sizeof(T)>>(target + done * plane.inner.target_stride,
                                     source + done * plane.inner.source_stride, plane);
}

// The source runs backwards along the inner axis, which fills at least a vector.
template <class T>
void reverse(std::byte* target, const std::byte* source, const Plane& plane) {
  const CopyAxis outer = plane.outer;
  const std::int64_t last = plane.inner.count * sizeof(T) - 16;
  for (std::int64_t row = 0; row < outer.count; ++row) {
    std::byte* to = target + row * outer.target_stride;
    const std::byte* from = source + row * outer.source_stride + sizeof(T) - 16;
    const auto move = [=](std::int64_t at) {
      store(to + at, reversed<T>(load<Vector<T, 16>>(from - at)));
    };
    _Pragma("GCC unroll 4") for (std::int64_t at = 0; at < last; at += 16) move(at);
    move(last);
  }
}

// How many pixels a tile of channels has. Two vectors of each channel make an even number in all.
template <class T>
constexpr std::int64_t kPixels = 32 / sizeof(T);

// The source has pixels of `Channels` elements along the inner axis. With `Picks`, only the first
// of each is wanted. Otherwise the outer axis goes over the first few, or all.
template <class T, int Channels, bool Picks>
void deinterleave(std::byte* target, const std::byte* source, const Plane& plane) {
  const CopyAxis outer = plane.outer;
  // No tile has the last pixel, whose other channels may lie past the array.
  const std::int64_t tiled = (plane.inner.count - 1) / kPixels<T> * kPixels<T>;
  for (std::int64_t row = 0; row < (Picks ? outer.count : 1); ++row) {
    std::byte* to = target + row * outer.target_stride;
    const std::byte* from = source + row * outer.source_stride;
    for (std::int64_t pixel = 0; pixel < tiled; pixel += kPixels<T>) {
      Tile<T, kPixels<T>, Channels> tile;
      tile.template read<1>(from + pixel * Channels * sizeof(T), 0);
      tile.transpose();
      tile.template write<Channels>(to + pixel * sizeof(T), outer.target_stride,
                                    Picks ? 1 : outer.count);
    }
  }
  copy_rest<T>(target, source, plane, tiled);
}

// The inverse: the inner axis goes over all channels of the target, and the outer over its pixels,
// which fill at least a tile.
template <class T, int Channels>
void interleave(std::byte* target, const std::byte* source, const Plane& plane) {
  const std::int64_t stride = plane.inner.source_stride, pixels = plane.outer.count;
  for (std::int64_t next = 0; next < pixels; next += kPixels<T>) {
    const std::int64_t pixel = std::min(next, pixels - kPixels<T>);
    Tile<T, Channels, kPixels<T>> tile;
    tile.template read<Channels>(source + pixel * sizeof(T), stride);
    tile.transpose();
    tile.template write<1>(target + pixel * Channels * sizeof(T), 0);
  }
}

// The source's elements are adjacent along the outer axis, and each axis fills at least a vector.
// The last tiles overlap their neighbours.
template <class T, std::size_t Width>
[[gnu::noinline]] void transpose_tiles(std::byte* target, const std::byte* source,
                                       const Plane& plane, bool prefetches) {
  constexpr std::int64_t kSide = Width / sizeof(T), kSize = sizeof(T);
  const auto [inner, outer, run] = plane;
  for (std::int64_t next = 0; next < outer.count; next += kSide) {
    const std::int64_t row = std::min(next, outer.count - kSide);
    std::byte* to = target + row * outer.target_stride;
    const std::byte* from = source + row * kSize;
    // The source has more rows than the processor's own prefetching follows.
    if (prefetches && next * kSize % kLine == 0) {
      for (std::int64_t i = 0; i < inner.count; ++i)
        __builtin_prefetch(from + i * inner.source_stride + 2 * kLine);
    }
    for (std::int64_t left = inner.count;;) {
      Tile<T, kSide, kSide, Width> tile;
      tile.template read<kSide>(from, inner.source_stride);
      tile.transpose();
      tile.template write<kSide>(to, outer.target_stride);
      left -= kSide;
      if (left >= kSide) [[likely]] {
        to += Width, from += kSide * inner.source_stride;
      } else if (left > 0) {
        to += left * kSize, from += left * inner.source_stride, left = kSide;
      } else {
        break;
      }
    }
  }
}

// How many lines that lie `stride` apart a first-level cache holds, up to `most`. Its sets repeat
// every 4 KiB and have at least eight ways, so a stride near a large power of two uses few of them.
inline std::int64_t lines_held(std::int64_t stride, std::int64_t most) {
  constexpr std::int64_t kWays = 8, kNear = 8;
  const std::int64_t length = std::abs(stride);
  if (length < 2 * kLine) return most;
  while (most > kWays && ((length + kNear) & (2 * kWays * 4096 / most - 1)) <= 2 * kNear) most /= 2;
  return most;
}

// Works in blocks, so that a line of the source is still in the cache when the next tile needs it.
// A block is first copied row by row if it has gaps, or would be too low to fill a target's line.
template <class T, std::size_t Width>
void transpose(std::byte* target, const std::byte* source, const Plane& plane) {
  constexpr std::int64_t kSide = Width / sizeof(T), kSize = sizeof(T);
  constexpr std::int64_t kHeight = 64, kStagedWidth = std::min<std::int64_t>(64, 256 / kSize);
  constexpr std::int64_t kPitch = kStagedWidth * kSize + 16;
  alignas(kLine) std::byte staged[kHeight * kPitch];
  const auto [inner, outer, run] = plane;
  const std::int64_t held = lines_held(inner.source_stride, kHeight);
  const bool is_crowded = held < std::min(inner.count, std::max<std::int64_t>(16, kLine / kSize));
  const bool stages = outer.source_stride != kSize || (is_crowded && outer.count > kSide);
  const std::int64_t height = stages || is_crowded ? kHeight : std::max(held, kSide);
  const std::int64_t width = stages ? kStagedWidth : 256;
  const bool prefetches = !stages && held == kHeight && outer.count * kSize > 2 * kLine;
  for (std::int64_t next_i = 0; next_i < inner.count; next_i += height) {
    const std::int64_t i = std::min(next_i, inner.count - kSide);
    for (std::int64_t next_o = 0; next_o < outer.count; next_o += width) {
      const std::int64_t o = std::min(next_o, outer.count - kSide);
      Plane block = plane;
      block.inner.count = std::min(height, inner.count - i);
      block.outer.count = std::min(width, outer.count - o);
      const std::byte* from = source + i * inner.source_stride + o * outer.source_stride;
      if (stages) {
        const CopyAxis axes[] = {{block.inner.count, kPitch, inner.source_stride},
                                 {block.outer.count, kSize, outer.source_stride}};
        copy_strided(staged, from, kSize, axes);
        from = staged;
        block.inner.source_stride = kPitch;
      }
      transpose_tiles<T, Width>(target + i * kSize + o * outer.target_stride, from, block,
                                prefetches);
    }
  }
}

}  // namespace
}  // namespace plait::kernels
