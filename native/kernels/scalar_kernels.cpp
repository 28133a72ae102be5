// The kernels that no instruction set has vectors for: long double, and integer averages of more
// sources than floats can sum exactly.
//
// Each is described by a struct with the `kBytes` of an element, and the functions that `start` a
// total with an element, `add` one to it, and `finish` by storing the result.
#include <algorithm>
#include <cfloat>
#include <cmath>
#include <cstring>
#include <type_traits>

#include "kernels/float_mode.h"
#include "kernels/select.h"

namespace plait::kernels {
namespace {

template <class Op>
[[gnu::always_inline]] inline void reduce_range(const std::byte* const* sources, std::size_t count,
                                                std::byte* target, std::size_t at, std::size_t end,
                                                std::uint32_t divisor) {
  for (; at < end; at += Op::kBytes) {
    auto total = Op::start(sources[0] + at);
    for (std::size_t s = 1; s < count; ++s) total = Op::add(total, sources[s] + at);
    Op::finish(total, divisor, target + at);
  }
}

// Storing a long double is slow, so other targets copy from the first while that is in the cache.
template <class Op>
void reduce(const Operands& operands) {
  constexpr std::size_t kBlock = 2048;
  const std::uint32_t divisor = std::max(operands.divisor, 1u);
  const std::byte* const pair[] = {operands.sources[0], operands.sources[1]};
  std::byte* const first = operands.targets[0];
  for (std::size_t at = 0; at < operands.bytes; at += kBlock) {
    const std::size_t end = std::min(at + kBlock, operands.bytes);
    if (operands.source_count == 2) {
      reduce_range<Op>(pair, 2, first, at, end, divisor);
    } else {
      reduce_range<Op>(operands.sources, operands.source_count, first, at, end, divisor);
    }
    for (std::size_t t = 1; t < operands.target_count; ++t)
      std::memmove(operands.targets[t] + at, first + at, end - at);
  }
}

__extension__ using Int128 = __int128;

// The total has room for 2^31 sources. Division truncates toward zero.
template <class T>
struct IntegerAverage {
  using Total = std::conditional_t<sizeof(T) < 8, std::int64_t, Int128>;
  static constexpr std::size_t kBytes = sizeof(T);

  static Total start(const std::byte* from) {
    T value;
    std::memcpy(&value, from, kBytes);
    return value;
  }

  static Total add(Total total, const std::byte* from) { return total + start(from); }

  static void finish(Total total, std::uint32_t divisor, std::byte* to) {
    const T result = static_cast<T>(total / divisor);
    std::memcpy(to, &result, kBytes);
  }
};

// With memcpy, the x87 would go through the stack.
typedef long double UnalignedLong __attribute__((aligned(1), may_alias));
constexpr std::size_t kLongBytes = sizeof(long double);
constexpr std::size_t kSignificantBytes = LDBL_MANT_DIG == 64 ? 10 : kLongBytes;  // The x87's.

inline long double load_long(const std::byte* from) {
  return *reinterpret_cast<const UnalignedLong*>(from);
}

inline void clear_padding(std::byte* to) {
  std::memset(to + kSignificantBytes, 0, kLongBytes - kSignificantBytes);
}

// With zero padding and, as in the vector formats, one NaN.
inline void store_long(std::byte* to, long double value) {
  if (std::isnan(value)) [[unlikely]]
    value = __builtin_nanl("");
  *reinterpret_cast<UnalignedLong*>(to) = value;
  clear_padding(to);
}

template <Operator Op>
struct LongReal {
  static constexpr std::size_t kBytes = kLongBytes;

  static long double start(const std::byte* from) { return load_long(from); }

  static long double add(long double total, const std::byte* from) {
    return Op == Operator::prod ? total * load_long(from) : total + load_long(from);
  }

  static void finish(long double total, std::uint32_t divisor, std::byte* to) {
    if (Op == Operator::avg) total = divisor == 2 ? total * 0.5f : total / divisor;
    store_long(to, total);
  }
};

// The total is the address of the winner so far, which is quicker to copy than to store.
template <Operator Op>
struct LongExtreme {
  static constexpr std::size_t kBytes = kLongBytes;

  static const std::byte* start(const std::byte* from) { return from; }

  static const std::byte* add(const std::byte* best, const std::byte* from) {
    static constexpr long double kNan = __builtin_nanl("");
    const long double a = load_long(best), b = load_long(from);
    if (!std::islessgreater(a, b)) [[unlikely]] {
      if (a != b) return reinterpret_cast<const std::byte*>(&kNan);
      return std::signbit(a) == (Op == Operator::min) ? best : from;
    }
    const std::byte* const both[] = {from, best};  // A branch would be a guess.
    return both[std::isless(a, b) == (Op == Operator::min)];
  }

  static void finish(const std::byte* best, std::uint32_t, std::byte* to) {
    std::memmove(to, best, kBytes);
    clear_padding(to);
  }
};

struct LongComplexProduct {
  struct Total {
    long double real, imaginary;
  };
  static constexpr std::size_t kBytes = 2 * kLongBytes;

  static Total start(const std::byte* from) {
    return {load_long(from), load_long(from + kLongBytes)};
  }

  static Total add(Total a, const std::byte* from) {
    const Total b = start(from);
    return {a.real * b.real - a.imaginary * b.imaginary,
            a.real * b.imaginary + a.imaginary * b.real};
  }

  static void finish(Total total, std::uint32_t, std::byte* to) {
    store_long(to, total.real);
    store_long(to + kLongBytes, total.imaginary);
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
      return in_default_long_mode<reduce<LongExtreme<Operator::min>>>;
    case Operator::max:
      return in_default_long_mode<reduce<LongExtreme<Operator::max>>>;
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
