// The kernels that no instruction set has vectors for: exact integer averages, and long double.
//
// Each is described by a struct with an `Element`, a `Total` that an element converts to, `combine`
// to fold in one more element, and `finish` to make the bytes of the result.
#include <cfloat>
#include <cmath>
#include <cstring>
#include <type_traits>

#include "kernels/float_mode.h"
#include "kernels/select.h"

namespace plait::kernels {
namespace {

template <class Op>
void reduce(const Operands& operands) {
  using Element = typename Op::Element;
  const std::uint32_t divisor = operands.divisor > 1 ? operands.divisor : 1;
  for (std::size_t at = 0; at < operands.bytes; at += sizeof(Element)) {
    const auto element = [&](std::size_t source) {
      Element value;
      std::memcpy(&value, operands.sources[source] + at, sizeof value);
      return value;
    };
    typename Op::Total total = element(0);
    for (std::size_t s = 1; s < operands.source_count; ++s) total = Op::combine(total, element(s));
    const auto result = Op::finish(total, divisor);
    static_assert(sizeof result == sizeof(Element));
    for (std::size_t t = 0; t < operands.target_count; ++t) {
      std::memcpy(operands.targets[t] + at, &result, sizeof result);
    }
  }
}

__extension__ using Int128 = __int128;

// The total has room for 2^31 sources. Division truncates toward zero.
template <class T>
struct IntegerAverage {
  using Element = T;
  using Total = std::conditional_t<sizeof(T) < 8, std::int64_t, Int128>;

  static Total combine(Total total, T value) { return total + value; }
  static T finish(Total total, std::uint32_t divisor) { return static_cast<T>(total / divisor); }
};

// A long double as bytes, because copying it as a number would leave its padding undefined.
struct LongBytes {
  std::byte bytes[sizeof(long double)];
};

// With zero padding and, as in the vector formats, one NaN.
LongBytes to_bytes(long double value) {
  constexpr std::size_t kSignificant = LDBL_MANT_DIG == 64 ? 10 : sizeof(long double);  // x87.
  if (std::isnan(value)) value = __builtin_nanl("");
  LongBytes result{};
  std::memcpy(result.bytes, &value, kSignificant);
  return result;
}

template <Operator Op>
struct LongReal {
  using Element = long double;
  using Total = long double;

  static Total combine(Total a, Element b) {
    if constexpr (Op == Operator::sum || Op == Operator::avg) return a + b;
    if constexpr (Op == Operator::prod) return a * b;
    if (std::isunordered(a, b)) return __builtin_nanl("");
    const bool a_is_lower = a == b ? std::signbit(a) : a < b;
    return a_is_lower == (Op == Operator::min) ? a : b;
  }

  static LongBytes finish(Total total, std::uint32_t divisor) {
    return to_bytes(Op == Operator::avg ? total / divisor : total);
  }
};

struct LongComplexProduct {
  struct Element {
    long double real, imaginary;
  };
  struct Bytes {
    LongBytes real, imaginary;
  };
  using Total = Element;

  static Total combine(Total a, Element b) {
    return {a.real * b.real - a.imaginary * b.imaginary,
            a.real * b.imaginary + a.imaginary * b.real};
  }

  static Bytes finish(Total total, std::uint32_t) {
    return {to_bytes(total.real), to_bytes(total.imaginary)};
  }
};

template <class T>
Kernel for_integer(Operator op) {
  return op == Operator::avg ? reduce<IntegerAverage<T>> : nullptr;
}

Kernel for_long_real(Operator op) {
  switch (op) {
    case Operator::sum:
      return in_default_long_mode<reduce<LongReal<Operator::sum>>>;
    case Operator::prod:
      return in_default_long_mode<reduce<LongReal<Operator::prod>>>;
    case Operator::min:
      return in_default_long_mode<reduce<LongReal<Operator::min>>>;
    case Operator::max:
      return in_default_long_mode<reduce<LongReal<Operator::max>>>;
    case Operator::avg:
      return in_default_long_mode<reduce<LongReal<Operator::avg>>>;
    default:
      return nullptr;
  }
}

Kernel for_long_complex(Operator op) {
  if (op == Operator::prod) return in_default_long_mode<reduce<LongComplexProduct>>;
  return op == Operator::sum || op == Operator::avg ? for_long_real(op) : nullptr;
}

}  // namespace

Kernel select_scalar(DataType type, Operator op) {
  switch (type) {
    case DataType::int8:
      return for_integer<std::int8_t>(op);
    case DataType::int16:
      return for_integer<std::int16_t>(op);
    case DataType::int32:
      return for_integer<std::int32_t>(op);
    case DataType::int64:
      return for_integer<std::int64_t>(op);
    case DataType::uint8:
      return for_integer<std::uint8_t>(op);
    case DataType::uint16:
      return for_integer<std::uint16_t>(op);
    case DataType::uint32:
      return for_integer<std::uint32_t>(op);
    case DataType::uint64:
      return for_integer<std::uint64_t>(op);
    case DataType::longdouble:
      return for_long_real(op);
    case DataType::clongdouble:
      return for_long_complex(op);
    default:
      return nullptr;
  }
}

}  // namespace plait::kernels
