// Formats: how a register of stored elements becomes values to compute with, and back.
//
//   Value               the vector that operators work on
//   kParts              how many values one register widens to
//   widen(raw, part)    one of them, exactly
//   narrow(values)      all of them, rounded to nearest even and packed as `widen` found them
//
// Which element goes to which lane is the format's own affair, so most avoid shuffles.
//
// Which NaN an instruction returns depends on the CPU and on the order in which the compiler put
// the operands. Ranks must agree on bits, so `narrow` turns every NaN into the positive quiet one.
#pragma once

#include <type_traits>

#include "kernels/vectors.h"

namespace plait::kernels {
namespace {

template <class V>
PLAIT_INLINE V with_one_nan(V value) {
  using Lane = std::remove_reference_t<decltype(value[0])>;
  return value != value ? static_cast<Lane>(__builtin_nan("")) : value;
}

// Elements that the CPU computes with as they are.
template <class T>
struct Native {
  using Value = Vector<T>;
  static constexpr int kParts = 1;

  PLAIT_INLINE static Value widen(Register raw, int) { return as<Value>(raw); }

  PLAIT_INLINE static Register narrow(const Value* values) {
    if constexpr (std::is_floating_point_v<T>) return as<Register>(with_one_nan(values[0]));
    return as<Register>(values[0]);
  }
};

// Any non-zero byte is true. As masks, truth values combine with the bitwise operators.
struct Boolean {
  using Value = Vector<std::int8_t>;
  static constexpr int kParts = 1;

  PLAIT_INLINE static Value widen(Register raw, int) { return as<Value>(as<Value>(raw) != 0); }
  PLAIT_INLINE static Register narrow(const Value* values) { return as<Register>(values[0] & 1); }
};

// The upper half of a float32. Part 0 holds the even elements, part 1 the odd ones.
struct BFloat16 {
  using Value = Floats;
  static constexpr int kParts = 2;

  PLAIT_INLINE static Value widen(Register raw, int part) {
    const Words pairs = as<Words>(raw);
    return as<Floats>(part == 0 ? pairs << 16 : pairs & 0xffff0000);
  }

  // Rounds after packing, where one instruction serves both parts.
  PLAIT_INLINE static Register narrow(const Value* values) {
    const Halves kept = gather<1>(as<Words>(values[0]), as<Words>(values[1]));
    const Halves dropped = gather<0>(as<Words>(values[0]), as<Words>(values[1]));
    // An odd code turns a tie, 0x8000, into more than half. Flipping the top bit makes the
    // comparison a signed one, which is all that AVX2 has. Its mask is -1 where a code rounds up.
    const Signed up = as<Signed>((dropped ^ 0x8000) | (kept & 1)) > 0;
    const Signed rounded = as<Signed>(kept - as<Halves>(up));
    // Arithmetic returns quiet NaNs, and min and max return bits of their operands, so the kept
    // half of a NaN is a NaN.
    return as<Register>(as<Signed>(kept & 0x7fff) > 0x7f80 ? 0x7fc0 : rounded);
  }

 private:
  using Halves = Vector<std::uint16_t>;
  using Signed = Vector<std::int16_t>;

  template <int High>
  static constexpr std::size_t transposed(std::size_t lane) {
    return lane - lane % 2 + High + lane % 2 * kLanes<Halves>;
  }

  // The low or the high half of each word, from `even` and `odd` in turn. That is one instruction
  // in NEON; x86 does best with a shift and a blend, or without SSE4.1, a mask.
  template <int High>
  PLAIT_INLINE static Halves gather(Words even, Words odd) {
#if defined(__aarch64__)
    return shuffle<Halves, transposed<High>>(as<Halves>(even), as<Halves>(odd));
#else
    const Words low = High ? even >> 16 : even;
    const Words high = High ? odd : odd << 16;
#if defined(__SSE4_1__)
    return shuffle<Halves, alternating<kLanes<Halves>>>(as<Halves>(low), as<Halves>(high));
#else
    return as<Halves>((low & 0xffff) | (high & 0xffff0000));
#endif
#endif
  }
};

// What a small float does with its highest codes, and so what a value too large for it becomes.
enum class Specials {
  ieee,  // The top exponent holds infinity and the NaNs. Overflow gives infinity.
  fn,    // No infinity; all ones is NaN, of either sign. Overflow gives NaN.
  fnuz,  // No infinity and no -0, whose code is the only NaN. Overflow gives NaN.
};

// Converts between float32 and a float of `Bits` bits, one to a 32-bit lane, without hardware help.
// No step makes a subnormal float32, which some CPUs take a hundred cycles over.
template <int Bits, int Mantissa, int Bias, Specials Kind>
struct SmallFloat {
  // Reads the low `Bits` bits of each lane.
  PLAIT_INLINE static Floats decode(Words codes) {
    const Ints magnitude = as<Ints>(codes & (kSign - 1));
    const Ints normal = (magnitude << kShift) + kRebias;
    const Floats subnormal = __builtin_convertvector(magnitude, Floats) * kSmallest;
    Ints bits = magnitude < (1 << Mantissa) ? as<Ints>(subnormal) : normal;
    if constexpr (Kind == Specials::ieee) {
      bits |= (magnitude >= kOverflow) & kFloatInfinity;  // A NaN keeps its non-zero mantissa.
    } else if constexpr (Kind == Specials::fn) {
      bits |= magnitude == kOverflow;  // All ones is a NaN.
    } else {
      bits |= (codes & (2 * kSign - 1)) == kSign;
    }
    return as<Floats>(as<Words>(bits) | ((codes << (32 - Bits)) & 0x80000000));
  }

  PLAIT_INLINE static Words encode(Floats value) {
    const Words bits = as<Words>(value);
    const Words magnitude = bits & 0x7fffffff;
    // Adding just under a half, and one more to an odd code, rounds to nearest even.
    const Words odd = (magnitude >> kShift) & 1;
    const Ints normal = as<Ints>((magnitude + odd + ((1 << (kShift - 1)) - 1 - kRebias)) >> kShift);
    // Floats near kAnchor are kSmallest apart, so this sum rounds, and its mantissa is the code.
    const Words subnormal = as<Words>(as<Floats>(magnitude) + kAnchor) - as<std::uint32_t>(kAnchor);
    Ints code = as<Ints>(magnitude) < kRebias + (1 << 23) ? as<Ints>(subnormal) : normal;
    code = code > kOverflow ? kOverflow : code;
    Ints sign = as<Ints>(bits >> (32 - Bits)) & kSign;
    if constexpr (Kind == Specials::fnuz) {
      sign &= code != 0;
      return as<Words>(code | sign);  // A NaN has overflowed into the one NaN code.
    } else {
      return as<Words>(as<Ints>(magnitude) > kFloatInfinity ? kNan : code | sign);
    }
  }

 private:
  using Ints = Vector<std::int32_t>;
  static constexpr int kFloatInfinity = 0x7f800000;
  static constexpr int kSign = 1 << (Bits - 1);
  static constexpr int kShift = 23 - Mantissa;
  static constexpr int kRebias = (127 - Bias) << 23;
  // The code after that of the largest finite value.
  static constexpr int kOverflow = Kind == Specials::ieee ? kSign - (1 << Mantissa)
                                   : Kind == Specials::fn ? kSign - 1
                                                          : kSign;
  static constexpr int kNan = kOverflow | 1 << (Mantissa - 1);
  static constexpr float kSmallest = as<float>(kRebias + (1 - Mantissa) * (1 << 23));
  static constexpr float kAnchor = kSmallest * (1 << 23);
};

// Part i holds byte i of each word.
template <int Mantissa, int Bias, Specials Kind>
struct Float8 {
  using Value = Floats;
  using Codec = SmallFloat<8, Mantissa, Bias, Kind>;
  static constexpr int kParts = 4;

  PLAIT_INLINE static Value widen(Register raw, int part) {
    return Codec::decode(as<Words>(raw) >> (8 * part));
  }

  PLAIT_INLINE static Register narrow(const Value* values) {
    Words packed{};
    PLAIT_UNROLL
    for (int part = 0; part < kParts; ++part) packed |= Codec::encode(values[part]) << (8 * part);
    return as<Register>(packed);
  }
};

using E4M3Fn = Float8<3, 7, Specials::fn>;
using E4M3Fnuz = Float8<3, 8, Specials::fnuz>;
using E5M2 = Float8<2, 15, Specials::ieee>;
using E5M2Fnuz = Float8<2, 16, Specials::fnuz>;

// Part 0 holds the first half of the elements, in order: complex32 needs neighbours side by side.
struct Float16 {
  using Value = Floats;
  static constexpr int kParts = 2;

  PLAIT_INLINE static Value widen(Register raw, int part) { return decode(half(raw, part)); }

  PLAIT_INLINE static Register narrow(const Value* values) {
    const Value canonical[] = {with_one_nan(values[0]), with_one_nan(values[1])};
    return pack(canonical);
  }

  // One part, from half a register's worth of memory.
  PLAIT_INLINE static Value read(const std::byte* from) { return decode(load<Half>(from)); }

  // `narrow`, but a NaN may come out as any NaN.
  PLAIT_INLINE static Register pack(const Value* values) {
    return join(encode(values[0]), encode(values[1]));
  }

#if defined(__AVX2__) || defined(__aarch64__)
  static constexpr bool kInHardware = true;
#else
  static constexpr bool kInHardware = false;
#endif

 private:
  using Half = Vector<std::uint64_t, kWidth / 2>;
#if defined(__AVX512F__)
  // The forms without a mask draw a false warning about uninitialised values from GCC 12.
  PLAIT_INLINE static Floats decode(Half h) {
    return _mm512_maskz_cvtph_ps(0xffff, as<__m256i>(h));
  }
  PLAIT_INLINE static Half encode(Floats f) {
    return as<Half>(_mm512_maskz_cvtps_ph(0xffff, f, _MM_FROUND_TO_NEAREST_INT));
  }
#elif defined(__AVX2__)
  PLAIT_INLINE static Floats decode(Half h) { return _mm256_cvtph_ps(as<__m128i>(h)); }
  PLAIT_INLINE static Half encode(Floats f) {
    return as<Half>(_mm256_cvtps_ph(f, _MM_FROUND_TO_NEAREST_INT));
  }
#elif defined(__aarch64__)
  PLAIT_INLINE static Floats decode(Half h) { return vcvt_f32_f16(as<float16x4_t>(h)); }
  PLAIT_INLINE static Half encode(Floats f) { return as<Half>(vcvt_f16_f32(f)); }
#else
  using Codec = SmallFloat<16, 10, 15, Specials::ieee>;
  using Codes = Vector<std::uint16_t, kWidth / 2>;
  PLAIT_INLINE static Floats decode(Half h) {
    return Codec::decode(__builtin_convertvector(as<Codes>(h), Words));
  }
  PLAIT_INLINE static Half encode(Floats f) {
    return as<Half>(__builtin_convertvector(Codec::encode(f), Codes));
  }
#endif
};

}  // namespace
}  // namespace plait::kernels
