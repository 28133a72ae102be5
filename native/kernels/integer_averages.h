// Formats and operators for averages of integers: the exact sum, divided and truncated toward zero.
//
// No instruction set divides vectors of integers, so floats do it. If an integer is below 2^24, or
// 2^53 in a double, its quotient is too far from the next integer to be rounded up to it.
#pragma once

#include <type_traits>

#include "kernels/operators.h"

namespace plait::kernels {
namespace {

// For just two sources. Their mean needs no wider lanes: it is the bits that both have, and half of
// the others.
template <class T>
struct Midpoint : Fold {
  PLAIT_INLINE static Vector<T> combine(Vector<T> a, Vector<T> b) {
    const Vector<T> floor = (a & b) + ((a ^ b) >> 1);
    return floor + ((floor < 0) & (a ^ b) & 1);
  }
};

// Bytes have no arithmetic shift on x86, so signed ones take an offset of 128.
template <>
struct Midpoint<std::int8_t> : Fold {
  PLAIT_INLINE static auto combine(Vector<std::int8_t> a, Vector<std::int8_t> b) {
    using Codes = Vector<std::uint8_t>;
    const Codes different = as<Codes>(a ^ b);
    const Codes floor = (as<Codes>(a & b) + (different >> 1)) ^ (different & 0x80);
    return as<decltype(a)>(floor + (floor >> 7 & different));
  }
};

using Doubles = Vector<double>;
using Longs = Vector<std::uint64_t>;

// Floats from 2^23 on, and doubles from 2^52 on, count in their low bits.
template <class Lane>
constexpr Lane kCounter = sizeof(Lane) == 4 ? 0x1p23 : 0x1p52;

// The integer of type `T` that starts at bit `shift` of each lane.
template <class Lane, class T>
PLAIT_INLINE Vector<Lane> field(Register raw, int shift) {
  using Bits = std::conditional_t<sizeof(Lane) == 4, std::uint32_t, std::uint64_t>;
  constexpr Bits kMask = (Bits{1} << 8 * sizeof(T)) - 1;
  constexpr Bits kOffset = std::is_signed_v<T> ? kMask / 2 + 1 : 0;
  constexpr Lane kZero = kCounter<Lane> + kOffset;
  return as<Vector<Lane>>((as<Vector<Bits>>(raw) >> shift & kMask) ^ as<Bits>(kZero)) - kZero;
}

// These two are for magnitudes below 2^51, where adding the anchor rounds to an integer.
constexpr double kAnchor = 1.5 * kCounter<double>;

PLAIT_INLINE Doubles rounded_down(Doubles value) {
  const Doubles nearest = value + kAnchor - kAnchor;
  return nearest - as<Doubles>(as<Longs>(nearest > value) & as<std::uint64_t>(1.0));
}

PLAIT_INLINE Longs to_integers(Doubles whole) {
  return as<Longs>(whole + kAnchor) - as<std::uint64_t>(kAnchor);
}

// Integers of up to 32 bits as floats of twice the width or more. Part i holds element i of each
// lane.
template <class T>
struct Widened {
  using Lane = std::conditional_t<sizeof(T) < 4, float, double>;
  using Value = Vector<Lane>;
  using Op = Average<Lane>;
  static constexpr int kParts = sizeof(Lane) / sizeof(T), kBits = 8 * sizeof(T);
  // For the sum to be exact.
  static constexpr std::size_t kMaxSources = std::size_t{1} << ((sizeof(T) < 4 ? 24 : 51) - kBits);

  PLAIT_INLINE static Value widen(Register raw, int part) {
    return field<Lane, T>(raw, kBits * part);
  }

  PLAIT_INLINE static Register narrow(const Value* values) {
    decltype(truncated(values[0])) packed{};
    PLAIT_UNROLL
    for (int part = 0; part < kParts; ++part)
      packed |= (truncated(values[part]) & std::make_unsigned_t<T>(-1)) << (kBits * part);
    return as<Register>(packed);
  }

 private:
  PLAIT_INLINE static Words truncated(Floats value) {
    return as<Words>(__builtin_convertvector(value, Vector<std::int32_t>));
  }

  PLAIT_INLINE static Longs truncated(Doubles value) {
    const Longs negative = std::is_signed_v<T> ? as<Longs>(value < 0) : Longs{};
    const Doubles magnitude = as<Doubles>(as<Longs>(value) & ~0ull >> 1);
    return (to_integers(rounded_down(magnitude)) ^ negative) - negative;
  }
};

// A 64-bit integer as two digits of 32 bits, which are summed apart and divided by long division.
template <class T>
struct TwoDigits {
  using Op = TwoDigits;
  static constexpr int kParts = 1;
  // For the sums to be exact, and with a divisor as small, a remainder followed by the low digit.
  static constexpr std::size_t kMaxSources = 1 << 18;

  struct Value {
    Doubles high, low;
  };

  PLAIT_INLINE static Value widen(Register raw, int) {
    using High = std::conditional_t<std::is_signed_v<T>, std::int32_t, std::uint32_t>;
    return {field<double, High>(raw, 32), field<double, std::uint32_t>(raw, 0)};
  }

  PLAIT_INLINE static Value combine(Value a, Value b) { return {a.high + b.high, a.low + b.low}; }

  PLAIT_INLINE static Value finish(Value total, std::uint32_t divisor) {
    const double d = divisor > 1 ? divisor : 1;
    if constexpr (std::is_signed_v<T>) {  // To round a negative quotient up.
      const Longs negative = as<Longs>(total.high * 0x1p32 + total.low < 0);
      total.low += as<Doubles>(negative & as<std::uint64_t>(d - 1));
    }
    // The high digit need only be near: the low one makes up for it, and may be negative.
    const Doubles high = total.high * (1 / d) + kAnchor - kAnchor;
    return {high, rounded_down(((total.high - high * d) * 0x1p32 + total.low) / d)};
  }

  PLAIT_INLINE static Register narrow(const Value* values) {
    return (to_integers(values[0].high) << 32) + to_integers(values[0].low);
  }
};

}  // namespace
}  // namespace plait::kernels
