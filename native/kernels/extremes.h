// The minimum and the maximum of narrow floats, found by comparing their codes as integers. As for
// wider floats, NaN wins and -0 is less than +0.
#pragma once

#include <type_traits>

#include "kernels/formats.h"
#include "kernels/operators.h"

namespace plait::kernels {
namespace {

// Both the format and the operator. `Code` is an unsigned integer, and `Nan` the code of the one
// NaN that results have. Except in a fnuz format, magnitudes above `Largest` are NaNs.
template <class Code, Code Largest, Code Nan, bool Maximum>
struct Extreme : Fold {
  using Unsigned = Vector<Code>;
  using Signed = Vector<std::make_signed_t<Code>>;
  static constexpr int kParts = 1;

  // Codes order as their magnitudes do. So the highest signed code is the most positive number,
  // the highest unsigned one the most negative, and if all have one sign, the lowest is the nearest
  // to zero.
  struct Value {
    Signed lowest, highest;
    Unsigned highest_unsigned;
  };

  PLAIT_INLINE static Value widen(Register raw, int) {
    return {as<Signed>(raw), as<Signed>(raw), as<Unsigned>(raw)};
  }

  PLAIT_INLINE static Value combine(Value a, Value b) {
    return {Min::combine(a.lowest, b.lowest), Max::combine(a.highest, b.highest),
            Max::combine(a.highest_unsigned, b.highest_unsigned)};
  }

  PLAIT_INLINE static Register narrow(const Value* values) {
    const auto [lowest, highest, highest_unsigned] = values[0];
    const Signed extreme = Maximum ? (highest < 0 ? lowest : highest)
                                   : (lowest < 0 ? as<Signed>(highest_unsigned) : lowest);
    const Signed nan = as<Signed>(Unsigned{} + Nan);
    if constexpr (Nan == kSign) {
      return as<Register>(lowest == nan ? nan : extreme);
    } else {
      const Signed magnitude = Max::combine(highest, as<Signed>(highest_unsigned ^ kSign));
      return as<Register>(magnitude > as<Signed>(Unsigned{} + Largest) ? nan : extreme);
    }
  }

 private:
  static constexpr Code kSign = 1 << (8 * sizeof(Code) - 1);
};

}  // namespace
}  // namespace plait::kernels
