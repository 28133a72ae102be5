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
using Bytes = Vector<std::int8_t, (kWidth < 32 ? kWidth : 32)>;  // Never more than a scale block.

// Reads half a register of signed bytes.
PLAIT_INLINE Shorts bytes_to_shorts(const std::byte* from) {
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
  return __builtin_convertvector(load<Vector<std::int8_t, kWidth / 2> >(from), Shorts);
#endif
}

// Reads a quarter of a register of signed bytes.
PLAIT_INLINE Ints bytes_to_ints(const std::byte* from) {
#if defined(__AVX512F__)
  // Here and below, as in formats.h, the mask only avoids a false warning.
  return as<Ints>(_mm512_maskz_cvtepi8_epi32(0xffff, load<__m128i>(from)));
#elif defined(__AVX2__)
  return as<Ints>(_mm256_cvtepi8_epi32(__m128i{load<long long>(from), 0}));
#elif defined(__SSE2__)
  const __m128i bytes = _mm_cvtsi32_si128(load<int>(from));
  const __m128i pairs = _mm_unpacklo_epi8(bytes, bytes);
  return as<Ints>(_mm_unpacklo_epi16(pairs, pairs)) >> 24;
#elif defined(__aarch64__)
  return vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(load<std::uint32_t>(from)))));
#else
  return __builtin_convertvector(load<Vector<std::int8_t, kWidth / 4> >(from), Ints);
#endif
}

// The first or the second half of the 16-bit lanes, each at the top of a 32-bit lane.
PLAIT_INLINE Words raised(Register raw, int part) {
  const auto shorts = half(raw, part);
#if defined(__AVX512F__)
  return as<Words>(_mm512_maskz_cvtepu16_epi32(0xffff, as<__m256i>(shorts))) << 16;
#elif defined(__AVX2__)
  return as<Words>(_mm256_cvtepu16_epi32(as<__m128i>(shorts))) << 16;
#elif defined(__SSE2__)
  return as<Words>(_mm_unpacklo_epi16(__m128i{}, as<__m128i>(Register{shorts[0], 0})));
#elif defined(__aarch64__)
  return vshll_n_u16(as<uint16x4_t>(shorts), 16);
#else
  return __builtin_convertvector(as<Vector<std::uint16_t, kWidth / 2> >(shorts), Words) << 16;
#endif
}

// How many vectors `saturate` takes.
constexpr std::size_t kSaturated = kLanes<Bytes> / kLanes<Ints>;

// Clamps each lane to a signed byte.
PLAIT_INLINE Bytes saturate(const Ints* v) {
#if defined(__AVX512F__)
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
    return largest_lane(larger(as<Half>(half(v, 0)), as<Half>(half(v, 1))));
  } else {
#if defined(__aarch64__)
    return vmaxvq_s32(v);
#else
    v = larger(v, shuffle<V, across<2> >(v, v));
    return larger(v, shuffle<V, across<1> >(v, v))[0];
#endif
  }
}

}  // namespace
}  // namespace plait::kernels
