// Pairs each type and operator with a format and a vector operator. This file is compiled once for
// each instruction set, with PLAIT_SELECT and PLAIT_COPY naming the two functions that it exports.
#include <type_traits>

#include "kernels/extremes.h"
#include "kernels/float8.h"
#include "kernels/float_mode.h"
#include "kernels/formats.h"
#include "kernels/integer_averages.h"
#include "kernels/loops.h"
#include "kernels/operators.h"
#include "kernels/pairs.h"
#include "kernels/select.h"

namespace plait::kernels {
namespace {

Kernel for_boolean(Operator op) {
  switch (op) {
    case Operator::sum:
    case Operator::max:
    case Operator::bor:
      return reduce<Boolean, Or>;
    case Operator::prod:
    case Operator::min:
    case Operator::band:
      return reduce<Boolean, And>;
    case Operator::bxor:
      return reduce<Boolean, Xor>;
    default:
      return nullptr;
  }
}

template <class T, DataType Type>
void average_integers(const Operands& operands) {
  using Format = std::conditional_t<sizeof(T) < 8, Widened<T>, TwoDigits<T>>;
  if (operands.source_count == 2 && operands.divisor == 2)
    return reduce<Native<T>, Midpoint<T>>(operands);
  if (operands.source_count > Format::kMaxSources || operands.divisor > Format::kMaxSources)
    return select_scalar(Type, Operator::avg)(operands);
  in_default_mode<reduce<Format, typename Format::Op>>(operands);
}

// Only order depends on the sign, and bitwise operators do not even depend on the width.
template <class T, DataType Type>
Kernel for_integer(Operator op) {
  using Wrapping = Native<std::make_unsigned_t<T>>;
  using Bits = Native<std::uint64_t>;
  switch (op) {
    case Operator::sum:
      return reduce<Wrapping, Sum>;
    case Operator::prod:
      return reduce<Wrapping, Product>;
    case Operator::min:
      return reduce<Native<T>, Min>;
    case Operator::max:
      return reduce<Native<T>, Max>;
    case Operator::band:
      return reduce<Bits, And>;
    case Operator::bor:
      return reduce<Bits, Or>;
    case Operator::bxor:
      return reduce<Bits, Xor>;
    case Operator::avg:
      return average_integers<T, Type>;
    default:
      return nullptr;
  }
}

// The operators of a float that round.
template <class Format>
Kernel for_arithmetic(Operator op) {
  using Lane = std::conditional_t<std::is_same_v<Format, Native<double>>, double, float>;
  if constexpr (Format::kParts == 4) {
    if (op == Operator::sum) return in_default_mode<reduce_float8<Format, Sum>>;
    if (op == Operator::prod) return in_default_mode<reduce_float8<Format, Product>>;
    if (op == Operator::avg) return in_default_mode<reduce_float8<Format, Average<Lane>, Mean>>;
  } else {
    if (op == Operator::sum) return in_default_mode<reduce_favouring_pairs<Format, Sum>>;
    if (op == Operator::prod) return in_default_mode<reduce<Format, Product>>;
    if (op == Operator::avg) return in_default_mode<reduce<Format, Average<Lane>>>;
  }
  return nullptr;
}

template <class Format>
Kernel for_float(Operator op) {
  if (op == Operator::min) return in_default_mode<reduce<Format, FloatMin>>;
  if (op == Operator::max) return in_default_mode<reduce<Format, FloatMax>>;
  return for_arithmetic<Format>(op);
}

// See `Extreme` for the last three parameters.
template <class Format, class Code, Code Largest, Code Nan>
Kernel for_narrow_float(Operator op) {
  using Least = Extreme<Code, Largest, Nan, false>;
  using Greatest = Extreme<Code, Largest, Nan, true>;
  if (op == Operator::min) return reduce<Least, Least>;
  if (op == Operator::max) return reduce<Greatest, Greatest>;
  return for_arithmetic<Format>(op);
}

// `Format` is that of a component.
template <class Format>
Kernel for_complex(Operator op) {
  if (op == Operator::prod) return in_default_mode<reduce<Format, ComplexProduct>>;
  return op == Operator::sum || op == Operator::avg ? for_arithmetic<Format>(op) : nullptr;
}

}  // namespace

// The first and the last block may overlap their neighbours, so that all between store whole lines.
void PLAIT_COPY(std::byte* target, const std::byte* source, std::size_t bytes) {
  constexpr std::size_t kRegisters = 4, kBlock = kRegisters * kWidth;
  const auto copy_block = [=](std::size_t at) {
    Register block[kRegisters];
    PLAIT_UNROLL
    for (std::size_t r = 0; r < kRegisters; ++r)
      block[r] = load<Register>(source + at + r * kWidth);
    PLAIT_UNROLL
    for (std::size_t r = 0; r < kRegisters; ++r) store(target + at + r * kWidth, block[r]);
  };
  copy_block(0);
  std::size_t at = kBlock - reinterpret_cast<std::uintptr_t>(target) % 64;
  if (bytes >= kTwoRunsFrom) {
    const std::size_t half = (bytes - at) / (2 * kBlock) * kBlock;
    for (const std::size_t end = at + half; at < end; at += kBlock) {
      copy_block(at);
      copy_block(at + half);
    }
    at += half;
  }
  for (; at + kBlock < bytes; at += kBlock) copy_block(at);
  copy_block(bytes - kBlock);
}

Kernel PLAIT_SELECT(DataType type, Operator op) {
  switch (type) {
    case DataType::boolean:
      return for_boolean(op);
    case DataType::int8:
      return for_integer<std::int8_t, DataType::int8>(op);
    case DataType::int16:
      return for_integer<std::int16_t, DataType::int16>(op);
    case DataType::int32:
      return for_integer<std::int32_t, DataType::int32>(op);
    case DataType::int64:
      return for_integer<std::int64_t, DataType::int64>(op);
    case DataType::uint8:
      return for_integer<std::uint8_t, DataType::uint8>(op);
    case DataType::uint16:
      return for_integer<std::uint16_t, DataType::uint16>(op);
    case DataType::uint32:
      return for_integer<std::uint32_t, DataType::uint32>(op);
    case DataType::uint64:
      return for_integer<std::uint64_t, DataType::uint64>(op);
    case DataType::float8_e4m3fn:
      return for_narrow_float<E4M3Fn, std::uint8_t, 0x7e, 0x7f>(op);
    case DataType::float8_e4m3fnuz:
      return for_narrow_float<E4M3Fnuz, std::uint8_t, 0x7f, 0x80>(op);
    case DataType::float8_e5m2:
      return for_narrow_float<E5M2, std::uint8_t, 0x7c, 0x7e>(op);
    case DataType::float8_e5m2fnuz:
      return for_narrow_float<E5M2Fnuz, std::uint8_t, 0x7f, 0x80>(op);
    case DataType::bfloat16:
      return for_narrow_float<BFloat16, std::uint16_t, 0x7f80, 0x7fc0>(op);
    case DataType::float16:
      return for_narrow_float<Float16, std::uint16_t, 0x7c00, 0x7e00>(op);
    case DataType::float32:
      return for_float<Native<float>>(op);
    case DataType::float64:
      return for_float<Native<double>>(op);
    case DataType::complex32:
      return for_complex<Float16>(op);
    case DataType::complex64:
      return for_complex<Native<float>>(op);
    case DataType::complex128:
      return for_complex<Native<double>>(op);
    default:
      return nullptr;
  }
}

}  // namespace plait::kernels
