// Arithmetic on float8 for instruction sets that convert float16. A code becomes a float16 with a
// shift, and the rounding and the special values are dealt with in bytes, a register at a time.
// The bits are those of `Float8` in formats.h, with under half of the instructions.
#pragma once

#include <type_traits>

#include "kernels/formats.h"
#include "kernels/loops.h"
#include "kernels/operators.h"

namespace plait::kernels {
namespace {

// Converts between a register of the format `Plain` and two registers of float16.
template <class Plain>
struct ViaFloat16;

template <int Mantissa, int Bias, Specials Kind>
struct ViaFloat16<Float8<Mantissa, Bias, Kind>> {
  using Halves = Vector<std::uint16_t>;
  using Codes = Vector<std::uint8_t>;
  static constexpr int kParts = 4;
  // A float16 is worth this much of its code.
  static constexpr float kScale = Mantissa == 3 ? 1.0f / (1 << (15 - Bias)) : 1;

  struct Expanded {
    PLAIT_INLINE Floats part(int index) const {
      return Float16::read(reinterpret_cast<const std::byte*>(this) + index * kWidth / 2);
    }

    Halves even, odd;
  };

  // A NaN may become a number, so `nan_keys` must go along.
  PLAIT_INLINE static Expanded expand(Register raw) {
    const Halves both = as<Halves>(raw);
    return {to_float16(both << 8), to_float16(Mantissa == 3 ? both : both & 0xff00)};
  }

  // 0xff just for a NaN that `expand` loses, so the maximum over all sources finds one.
  PLAIT_INLINE static Codes nan_keys(Register raw) {
    return Kind == Specials::fn ? as<Codes>(raw) | 0x80 : as<Codes>(raw) ^ 0x7f;
  }

  // Rounds twice: to a float16, and then to a code.
  PLAIT_INLINE static Register narrow(const Floats* parts, Codes keys) {
    Halves even = as<Halves>(Float16::pack(parts)), odd = as<Halves>(Float16::pack(parts + 2));
    const Codes top = high_bytes(even, odd);
    if constexpr (kHalves) {
      even = (even & 0x7fff) + up_to_normal(even & 0x7fff);
      odd = (odd & 0x7fff) + up_to_normal(odd & 0x7fff);
    }
    const Codes low = as<Codes>((even & 0xff) | odd << 8);
    Codes code = high_bytes(even, odd);
    if constexpr (Mantissa == 3) {
      // The low byte has the code's last bit, and so two ties. A mask is -1.
      code = code + code - as<Codes>(low >= 0x41) - as<Codes>(low >= 0xc0);
    } else {
      code -= as<Codes>((low | (code & 1)) >= 0x81);  // An odd code turns a tie into more.
    }
    if constexpr (Kind == Specials::ieee) {
      code = as<Vector<std::int8_t>>(top & 0x7f) > 0x7c ? 0x7e : code;
    } else if constexpr (Kind == Specials::fn) {
      code = keys == 0xff ? 0x7f : Min::combine(code, Codes{} + 0x7f) | (top & 0x80);
    } else {
      code = Min::combine(code | as<Codes>(keys == 0xff), Codes{} + 0x80);
      code |= top & 0x80 & as<Codes>(code != 0);
    }
    return as<Register>(code);
  }

 private:
  using Shorts = Vector<std::int16_t>;

  // E5M2FNUZ uses the top exponent for numbers. Halving them, which also makes up for its bias,
  // takes 0x400 from a normal float16's bits and half from a subnormal's.
  static constexpr bool kHalves = Mantissa == 2 && Kind == Specials::fnuz;

  PLAIT_INLINE static Halves up_to_normal(Halves magnitude) {
    return as<Halves>(Min::combine(as<Shorts>(magnitude), Shorts{} + 0x400));
  }

  // From the high bytes.
  PLAIT_INLINE static Halves to_float16(Halves codes) {
    if constexpr (Mantissa == 3) return as<Halves>(as<Shorts>(codes) >> 1) & 0xbf80;
    return kHalves ? codes - up_to_normal(codes >> 1 & 0x3fff) : codes;
  }

  PLAIT_INLINE static Codes high_bytes(Halves even, Halves odd) {
    return as<Codes>(even >> 8 | (odd & 0xff00));
  }
};

// On x86, converting from memory needs no shuffle and is twice as fast.
template <class T>
PLAIT_INLINE void keep_in_memory([[maybe_unused]] T& value) {
#if defined(__x86_64__)
  asm("" : "+m"(value));
#endif
}

template <class Plain, class Op>
struct Total<ViaFloat16<Plain>, Op> {
  PLAIT_INLINE void start(Register raw) {
    keys_ = Format::nan_keys(raw);
    widen(raw, parts_);
  }

  PLAIT_INLINE void add(Register raw) {
    keys_ = Max::combine(keys_, Format::nan_keys(raw));
    Floats parts[Format::kParts];
    widen(raw, parts);
    PLAIT_UNROLL
    for (int i = 0; i < Format::kParts; ++i) parts_[i] = Op::combine(parts_[i], parts[i]);
  }

  PLAIT_INLINE Register finish(std::uint32_t divisor) {
    PLAIT_UNROLL
    for (Floats& part : parts_) {
      if constexpr (kMultiplies) part = with_one_nan(part * Format::kScale);
      part = rounded_to_odd(Op::finish(part, divisor));
    }
    return Format::narrow(parts_, keys_);
  }

 private:
  using Format = ViaFloat16<Plain>;

  // Sums take no notice of the scale, but a long product must overflow and underflow where it would
  // without one. Only a product can make a NaN of finite numbers.
  static constexpr bool kMultiplies = std::is_same_v<Op, Product>;

  PLAIT_INLINE static void widen(Register raw, Floats* parts) {
    auto expanded = Format::expand(raw);
    keep_in_memory(expanded);
    PLAIT_UNROLL
    for (int i = 0; i < Format::kParts; ++i)
      parts[i] = kMultiplies ? expanded.part(i) / Format::kScale : expanded.part(i);
  }

  // Makes two roundings give the result of one. It keeps five bits of the mantissa, the last of
  // which also stands for all below. A float16 holds those of any value that does not round to
  // zero.
  PLAIT_INLINE static Floats rounded_to_odd(Floats value) {
    constexpr std::uint32_t kBelow = (1 << 18) - 1;
    const Words bits = as<Words>(value);
    return as<Floats>((bits | ((bits & kBelow) + kBelow)) & ~kBelow);
  }

  Floats parts_[Format::kParts];
  typename Format::Codes keys_;
};

// The sum, the mean or the product of two sources, in whole blocks. Returns how many bytes those
// had. Such a result has too few significant bits for a float16 to round it to a tie.
template <class Format, class Op>
[[gnu::noinline]] std::size_t reduce_float8_pair(const Operands operands) {
  constexpr std::size_t kRegisters = 8, kBlock = kRegisters * kWidth;
  const std::byte *first = operands.sources[0], *second = operands.sources[1];
  std::size_t at = 0;
  for (; at + kBlock <= operands.bytes; at += kBlock) {
    // A pass of its own, so that no conversion waits for a store.
    typename Format::Expanded a[kRegisters], b[kRegisters];
    typename Format::Codes keys[kRegisters];
    for (std::size_t r = 0; r < kRegisters; ++r) {
      const auto x = load<Register>(first + at + r * kWidth);
      const auto y = load<Register>(second + at + r * kWidth);
      a[r] = Format::expand(x);
      b[r] = Format::expand(y);
      keys[r] = Max::combine(Format::nan_keys(x), Format::nan_keys(y));
    }
    for (std::size_t r = 0; r < kRegisters; ++r) {
      Floats parts[Format::kParts];
      PLAIT_UNROLL
      for (int i = 0; i < Format::kParts; ++i) {
        parts[i] = Op::finish(Op::combine(a[r].part(i), b[r].part(i)), 2);
        if constexpr (std::is_same_v<Op, Product>) parts[i] /= Format::kScale;
      }
      const Register result = Format::narrow(parts, keys[r]);
      for (std::size_t t = 0; t < operands.target_count; ++t)
        store(operands.targets[t] + at + r * kWidth, result);
    }
  }
  return at;
}

// `PairOp` is `Op` for a divisor of two.
template <class Plain, class Op, class PairOp = Op>
void reduce_float8(const Operands& operands) {
  if constexpr (Float16::kInHardware) {
    using Format = ViaFloat16<Plain>;
    const bool is_pair =
        operands.source_count == 2 && (std::is_same_v<Op, PairOp> || operands.divisor == 2);
    reduce_blocks<Format, Op>(operands, is_pair ? reduce_float8_pair<Format, PairOp>(operands) : 0);
    if (operands.bytes % kBlockBytes<Format> != 0) reduce_tail<Format, Op>(operands);
  } else {
    reduce<Plain, Op>(operands);
  }
}

}  // namespace
}  // namespace plait::kernels
