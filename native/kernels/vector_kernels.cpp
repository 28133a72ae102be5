// Pairs each type and operator with a format and a vector operator. This file is compiled once for
// each instruction set, with PLAIT_SELECT and PLAIT_COPY naming the two functions that it exports.
#include <type_traits>

#include "kernels/float_mode.h"
#include "kernels/formats.h"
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

// Only order depends on the sign, and bitwise operators do not even depend on the width.
template <class T>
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
    default:
      return nullptr;  // The average is a scalar kernel.
  }
}

template <class Format>
Kernel for_float(Operator op) {
  using Lane = std::conditional_t<std::is_same_v<Format, Native<double>>, double, float>;
  switch (op) {
    case Operator::sum:
      if constexpr (Format::kParts < 4) {
        return in_default_mode<reduce_favouring_pairs<Format, Sum>>;
      } else {
        return in_default_mode<reduce<Format, Sum>>;  // Conversions, not loops, bound float8.
      }
    case Operator::prod:
      return in_default_mode<reduce<Format, Product>>;
    case Operator::min:
      return in_default_mode<reduce<Format, FloatMin>>;
    case Operator::max:
      return in_default_mode<reduce<Format, FloatMax>>;
    case Operator::avg:
      return in_default_mode<reduce<Format, Average<Lane>>>;
    default:
      return nullptr;
  }
}

// `Format` is that of a component.
template <class Format>
Kernel for_complex(Operator op) {
  if (op == Operator::prod) return in_default_mode<reduce<Format, ComplexProduct>>;
  return op == Operator::sum || op == Operator::avg ? for_float<Format>(op) : nullptr;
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
    case DataType::float8_e4m3fn:
      return for_float<E4M3Fn>(op);
    case DataType::float8_e4m3fnuz:
      return for_float<E4M3Fnuz>(op);
    case DataType::float8_e5m2:
      return for_float<E5M2>(op);
    case DataType::float8_e5m2fnuz:
      return for_float<E5M2Fnuz>(op);
    case DataType::bfloat16:
      return for_float<BFloat16>(op);
    case DataType::float16:
      return for_float<Float16>(op);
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
