// Moves integers between lanes of different widths, in order, and folds a vector into one number.
// GCC makes poor code of `__builtin_convertvector` where the width changes, hence the intrinsics.
#pragma once

#include "kernels/vectors.h"

#if defined(__SSE2__)
#include <emmintrin.h>
#endif

namespace plait::kernels {
namespace {

using Ints = Vector<std::int32_t>;
using Shorts = Vector<std::int16_t>;
using Bytes = Vector<std::int8_t, (kWidth < 32 ? kWidth : 32)>;  // Never more than a tile.

// Reads half a register of signed bytes.
PLAIT_INLINE Shorts load_extended(const std::byte* from) {
#if defined(__AVX512F__)
  return as<Shorts>(_mm512_cvtepi8_epi16(load<__m256i>(from)));
#elif defined(__AVX2__)
  return as<Shorts>(_mm256_cvtepi8_epi16(load<__m128i>(from)));
#elif defined(__SSE2__)
  const __m128i bytes{load<long long>(from), 0};
  return as<Shorts>(_mm_unpacklo_epi8(bytes, bytes)) >> 8;
#elif defined(__aarch64__)
  return as<Shorts>(vmovl_s8(load<int8x8_t>(from)));
#else
  return __builtin_convertvector(load<Vector<std::int8_t, kWidth / 2>>(from), Shorts);
#endif
}

// How many vectors `saturate` takes.
constexpr std::size_t kSaturated = kLanes<Bytes> / kLanes<Ints>;

// Clamps each lane to a signed byte.
PLAIT_INLINE Bytes saturate(const Ints* v) {
#if defined(__AVX512F__)
  // As in formats.h, the mask only avoids a false warning.
  return as<Bytes>(_mm256_set_m128i(_mm512_maskz_cvtsepi32_epi8(0xffff, as<__m512i>(v[1])),
                                    _mm512_maskz_cvtsepi32_epi8(0xffff, as<__m512i>(v[0]))));
#elif defined(__AVX2__)
  const __m256i low = _mm256_packs_epi32(as<__m256i>(v[0]), as<__m256i>(v[1]));
  const __m256i high = _mm256_packs_epi32(as<__m256i>(v[2]), as<__m256i>(v[3]));
  const __m256i order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
  return as<Bytes>(_mm256_permutevar8x32_epi32(_mm256_packs_epi16(low, high), order));
#elif defined(__SSE2__)
  return as<Bytes>(_mm_packs_epi16(_mm_packs_epi32(as<__m128i>(v[0]), as<__m128i>(v[1])),
                                   _mm_packs_epi32(as<__m128i>(v[2]), as<__m128i>(v[3]))));
#elif defined(__aarch64__)
  const int16x8_t low = vqmovn_high_s32(vqmovn_s32(v[0]), v[1]);
  const int16x8_t high = vqmovn_high_s32(vqmovn_s32(v[2]), v[3]);
  return as<Bytes>(vqmovn_high_s16(vqmovn_s16(low), high));
#else
  Bytes bytes{};
  for (std::size_t i = 0; i < kLanes<Bytes>; ++i) {
    const std::int32_t lane = v[i / kLanes<Ints>][i % kLanes<Ints>];
    bytes[i] = lane < -128 ? -128 : lane > 127 ? 127 : lane;
  }
  return bytes;
#endif
}

// x86 shuffles cheaply only within 16 bytes. So a change of width takes two shuffles: one within
// each 16 bytes, and one of 8-byte pieces, which does nothing in a register of 16 bytes.
constexpr std::size_t zipped(std::size_t piece) { return piece / 2 + piece % 2 * (kWidth / 16); }

constexpr std::size_t unzipped(std::size_t piece) {
  return piece % (kWidth / 16) * 2 + piece / (kWidth / 16);
}

template <int Part>
constexpr std::size_t interleaved(std::size_t lane) {
  return lane / 8 * 8 + Part * 4 + lane % 8 / 2 + lane % 2 * kLanes<Shorts>;
}

template <int Odd>
constexpr std::size_t every_other(std::size_t lane) {
  return lane / 4 * 4 + lane % 2 * 2 + Odd + lane % 4 / 2 * kLanes<Floats>;
}

// The first or the second half of the 16-bit lanes, each shifted to the top of a 32-bit lane.
PLAIT_INLINE Ints raised(Register raw, int part) {
  const Shorts pieces = as<Shorts>(shuffle<Register, zipped>(raw, raw));
  return as<Ints>(part == 0 ? shuffle<Shorts, interleaved<0>>(Shorts{}, pieces)
                            : shuffle<Shorts, interleaved<1>>(Shorts{}, pieces));
}

template <class V>
PLAIT_INLINE V larger(V a, V b) {
  return a > b ? a : b;
}

template <std::size_t Distance>
constexpr std::size_t across(std::size_t lane) {
  return lane ^ Distance;
}

template <class V>
PLAIT_INLINE std::int32_t largest_lane(V v) {
  if constexpr (sizeof(V) > 16) {
    using Half = Vector<std::int32_t, sizeof(V) / 2>;
    return largest_lane(
        larger(shuffle<Half, in_order>(v, v), shuffle<Half, across<kLanes<Half>>>(v, v)));
  } else {
#if defined(__aarch64__)
    return vmaxvq_s32(v);
#else
    v = larger(v, shuffle<V, across<2>>(v, v));
    return larger(v, shuffle<V, across<1>>(v, v))[0];
#endif
  }
}

}  // namespace
}  // namespace plait::kernels
