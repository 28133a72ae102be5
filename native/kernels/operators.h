// Operators on vectors: `combine` folds one more source into a total, and `finish` runs once on
// the total before it is rounded.
#pragma once

#include <type_traits>

#include "kernels/vectors.h"

namespace plait::kernels {
namespace {

struct Fold {
  PLAIT_INLINE static auto finish(auto total, std::uint32_t) { return total; }
};

// For integers, Sum and Product are given unsigned lanes, which wrap.
struct Sum : Fold {
  PLAIT_INLINE static auto combine(auto a, auto b) { return a + b; }
};

struct Product : Fold {
  PLAIT_INLINE static auto combine(auto a, auto b) { return a * b; }
};

// Divides, because multiplying by a reciprocal would round twice, unless that is a power of two.
template <class Lane>
struct Average : Sum {
  PLAIT_INLINE static auto finish(auto total, std::uint32_t divisor) {
    using Bits = std::conditional_t<sizeof(Lane) == 4, std::uint32_t, std::uint64_t>;
    const auto lane = static_cast<Lane>(divisor > 1 ? divisor : 1);
    if (divisor & (divisor - 1)) return total / lane;
    return total * as<Lane>(2 * as<Bits>(Lane{1}) - as<Bits>(lane));  // Negates the exponent.
  }
};

// An average whose divisor is two.
struct Mean : Sum {
  PLAIT_INLINE static Floats finish(Floats total, std::uint32_t) { return total * 0.5f; }
};

struct And : Fold {
  PLAIT_INLINE static auto combine(auto a, auto b) { return a & b; }
};

struct Or : Fold {
  PLAIT_INLINE static auto combine(auto a, auto b) { return a | b; }
};

struct Xor : Fold {
  PLAIT_INLINE static auto combine(auto a, auto b) { return a ^ b; }
};

struct Min : Fold {
  PLAIT_INLINE static auto combine(auto a, auto b) { return a < b ? a : b; }
};

struct Max : Fold {
  PLAIT_INLINE static auto combine(auto a, auto b) { return a > b ? a : b; }
};

// IEEE 754's `minimum` and `maximum`: NaN wins, and -0 is less than +0. Min and Max return their
// second operand for a NaN or a tie, so trying both orders yields both operands in just those
// cases. Or-ing their bits keeps a NaN and prefers -0; and-ing them prefers +0.
struct FloatMin : Fold {
  template <class V>
  PLAIT_INLINE static V combine(V a, V b) {
    return as<V>(as<Register>(Min::combine(a, b)) | as<Register>(Min::combine(b, a)));
  }
};

struct FloatMax : Fold {
  template <class V>
  PLAIT_INLINE static V combine(V a, V b) {
    const Register larger = as<Register>(Max::combine(a, b)) & as<Register>(Max::combine(b, a));
    return as<V>(larger | as<Register>((a != a) | (b != b)));  // All ones is a NaN.
  }
};

// The textbook formula on lanes that alternate real and imaginary, with each product rounded.
// Like NumPy, and unlike C, it does not try to recover an infinity from a NaN.
struct ComplexProduct : Fold {
  template <class V>
  PLAIT_INLINE static V combine(V a, V b) {
    const V straight = shuffle<V, real>(a, a) * b;
    const V crossed = shuffle<V, imaginary>(a, a) * shuffle<V, swapped>(b, b);
    return shuffle<V, alternating<kLanes<V>>>(straight - crossed, straight + crossed);
  }

 private:
  static constexpr std::size_t real(std::size_t lane) { return lane - lane % 2; }
  static constexpr std::size_t imaginary(std::size_t lane) { return lane | 1; }
  static constexpr std::size_t swapped(std::size_t lane) { return lane ^ 1; }
};

}  // namespace
}  // namespace plait::kernels
