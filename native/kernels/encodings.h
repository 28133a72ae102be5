// Encodings: how a scale block of float32 values is stored.
//
//   kCodeBytes, kScaleBytes               of an element and of a scale block
//   read(codes, scale)                    a whole scale block
//   write(block, largest, codes, scale)   likewise; only a scale needs the largest magnitude
//
// Unlike a format, an encoding keeps elements in order, because one sum mixes two encodings.
//
// Magnitudes are handled as the bits of a float32, which order as integers do, with NaN on top.
#pragma once

#include "kernels/formats.h"
#include "kernels/lanes.h"
#include "kernels/quantization.h"

namespace plait::kernels {
namespace {

constexpr std::size_t kBlockVectors = kScaleBlock / kLanes<Floats>;

struct ScaleBlock {
  Floats parts[kBlockVectors];
};

PLAIT_INLINE Ints magnitude_of(Floats values) { return as<Ints>(values) & 0x7fffffff; }

PLAIT_INLINE std::int32_t largest_magnitude(const ScaleBlock& block) {
  Ints largest = magnitude_of(block.parts[0]);
  PLAIT_UNROLL
  for (std::size_t i = 1; i < kBlockVectors; ++i)
    largest = larger(largest, magnitude_of(block.parts[i]));
  return largest_lane(largest);
}

// BFloat16, with the first half of the elements in part 0.
struct OrderedBFloat16 {
  static constexpr int kParts = 2;

  PLAIT_INLINE static Floats widen(Register raw, int part) { return as<Floats>(raised(raw, part)); }

  PLAIT_INLINE static Register narrow(const Floats* values) {
    const Floats dealt[] = {shuffle<Floats, every_other<0>>(values[0], values[1]),
                            shuffle<Floats, every_other<1>>(values[0], values[1])};
    const Register pieces = BFloat16::narrow(dealt);
    return shuffle<Register, unzipped>(pieces, pieces);
  }

 private:
  // x86 shuffles cheaply only within 16 bytes. Dealing lanes that way leaves the two parts in
  // alternate pieces of 8 bytes.
  template <int Odd>
  static constexpr std::size_t every_other(std::size_t lane) {
    return lane / 4 * 4 + lane % 2 * 2 + Odd + lane % 4 / 2 * kLanes<Floats>;
  }

  static constexpr std::size_t unzipped(std::size_t piece) {
    return piece % (kWidth / 16) * 2 + piece / (kWidth / 16);
  }
};

// For float32 data. A lone source meets no arithmetic that would quieten a signalling NaN, whose
// upper half may be that of an infinity.
struct RoundedFloat32 : OrderedBFloat16 {
  PLAIT_INLINE static Register narrow(const Floats* values) {
    const Floats quiet[] = {as<Floats>(as<Ints>(values[0]) | (values[0] != values[0])),
                            as<Floats>(as<Ints>(values[1]) | (values[1] != values[1]))};
    return OrderedBFloat16::narrow(quiet);
  }
};

// The elements of a format, with no scale.
template <class Format>
struct Unscaled {
  static constexpr std::size_t kCodeBytes = sizeof(float) / Format::kParts, kScaleBytes = 0;

  PLAIT_INLINE static ScaleBlock read(const std::byte* codes, const std::byte*) {
    ScaleBlock block;
    PLAIT_UNROLL
    for (std::size_t i = 0; i < kBlockVectors; ++i) {
      const auto raw = load<Register>(codes + i / Format::kParts * kWidth);
      block.parts[i] = Format::widen(raw, i % Format::kParts);
    }
    return block;
  }

  PLAIT_INLINE static void write(const ScaleBlock& block, std::int32_t, std::byte* codes,
                                 std::byte*) {
    PLAIT_UNROLL
    for (std::size_t r = 0; r < kBlockVectors / Format::kParts; ++r)
      store(codes + r * kWidth, Format::narrow(block.parts + r * Format::kParts));
  }
};

// The elements of a float8 format, in order.
template <class Format>
struct Bytewise {
  static constexpr std::size_t kCodeBytes = 1, kScaleBytes = 0;

  PLAIT_INLINE static ScaleBlock read(const std::byte* codes, const std::byte*) {
    ScaleBlock block;
    PLAIT_UNROLL
    for (std::size_t i = 0; i < kBlockVectors; ++i)
      block.parts[i] = Format::Codec::decode(as<Words>(bytes_to_ints(codes + i * kLanes<Ints>)));
    return block;
  }

  PLAIT_INLINE static void write(const ScaleBlock& block, std::int32_t, std::byte* codes,
                                 std::byte*) {
    PLAIT_UNROLL
    for (std::size_t first = 0; first < kBlockVectors; first += kSaturated) {
      Ints values[kSaturated];  // As signed bytes, which saturation leaves as they are.
      PLAIT_UNROLL
      for (std::size_t i = 0; i < kSaturated; ++i)
        values[i] = as<Ints>(Format::Codec::encode(block.parts[first + i]) << 24) >> 24;
      store(codes + first * kLanes<Floats>, saturate(values));
    }
  }
};

// E4M3FN codes. The scale is a power of two, stored as its float32 exponent field.
struct Fp8 {
  static constexpr std::size_t kCodeBytes = 1, kScaleBytes = 1;
  static constexpr int kMantissa = 3;
  static constexpr std::byte kNan{0x7f};

  PLAIT_INLINE static ScaleBlock read(const std::byte* codes, const std::byte* scale) {
    const float factor = as<float>(std::uint32_t{load<std::uint8_t>(scale)} << 23);
    ScaleBlock block;
    PLAIT_UNROLL
    for (std::size_t i = 0; i < kBlockVectors; ++i) {
      // Shifted into a float16, a code is worth 1/256 of its value, even if it is subnormal. The
      // top bit of the exponent starts as a copy of the sign, and must end up set just for a NaN,
      // the one code whose increment carries into it.
      const auto shifted =
          as<Vector<std::uint16_t>>(bytes_to_shorts(codes + i / 2 * kLanes<Shorts>)) << 7;
      const auto halves = as<Register>(shifted ^ ((shifted + 0x80) & 0x4000));
      const Floats values = Float16::widen(halves, i % 2) * 256.0f;
      block.parts[i] = values * factor;  // In two steps, because 256 * factor may overflow.
    }
    return block;
  }

  // The scale block is finite, and `largest` is its largest magnitude.
  PLAIT_INLINE static void write_finite(const ScaleBlock& block, std::int32_t largest,
                                        std::byte* codes, std::byte* scale) {
    // 448 is 1.75 * 2^8, and a mantissa above 1.75 carries into the exponent. The least scale is
    // 2^-126, so that it and its reciprocal are normal.
    const std::int32_t exponent = larger(((largest + 0x1fffff) >> 23) - 8, 1);
    store(scale, static_cast<std::uint8_t>(exponent));
    const float reciprocal = as<float>((254 - exponent) << 23);
    PLAIT_UNROLL
    for (std::size_t first = 0; first < kBlockVectors; first += kSaturated) {
      Ints magnitudes[kSaturated], signs[kSaturated];
      PLAIT_UNROLL
      for (std::size_t i = 0; i < kSaturated; ++i) {
        magnitudes[i] = encode(as<Floats>(magnitude_of(block.parts[first + i])) * reciprocal);
        signs[i] = as<Ints>(block.parts[first + i]);  // Saturation keeps the top bit.
      }
      store(codes + first * kLanes<Floats>, saturate(magnitudes) | (saturate(signs) & -128));
    }
  }

 private:
  // For 0 to 448, which spares it half of the work of SmallFloat::encode.
  PLAIT_INLINE static Ints encode(Floats magnitude) {
    constexpr std::int32_t kMinNormal = 127 - 6, kShift = 23 - kMantissa;
    // Floats near the anchor are as far apart as codes near the magnitude. So the sum rounds, and
    // its low bits count the steps. Each binade below adds eight codes, which the sum's exponent
    // supplies but for a constant. That waits in the anchor's low bits; being even, it moves no
    // tie.
    constexpr std::int32_t kOffset = -8 * (kMinNormal + kShift) & 0x7f;
    const Ints binade = larger(as<Ints>(magnitude) & 0x7f800000, Ints{} + (kMinNormal << 23));
    const Floats anchor = as<Floats>(binade + ((kShift << 23) + kOffset));
    const Ints sum = as<Ints>(magnitude + anchor);
    return (sum + (sum >> kShift)) & 0x7f;
  }
};

// Codes of -127 to 127. The scale is the largest magnitude, rounded up to a bfloat16.
struct Int8 {
  static constexpr std::size_t kCodeBytes = 1, kScaleBytes = 2;
  static constexpr int kMantissa = 7;  // Of the scale, which is what 127 widens to.
  static constexpr std::byte kNan{0x80};

  PLAIT_INLINE static ScaleBlock read(const std::byte* codes, const std::byte* scale) {
    const float factor = as<float>(std::uint32_t{load<std::uint16_t>(scale)} << 16);
    ScaleBlock block;
    PLAIT_UNROLL
    for (std::size_t i = 0; i < kBlockVectors; ++i) {
      const Ints code = bytes_to_ints(codes + i * kLanes<Ints>);
      const Floats fraction = __builtin_convertvector(code, Floats) * (1.0f / 127);
      block.parts[i] = as<Floats>(as<Ints>(fraction) | (code == -128)) * factor;
    }
    return block;
  }

  // A code is x * (127 / scale), rounded as if float32's exponent had no limit.
  PLAIT_INLINE static void write_finite(ScaleBlock block, std::int32_t largest, std::byte* codes,
                                        std::byte* scale) {
    const std::int32_t rounded = (largest + 0xffff) >> 16;
    store(scale, static_cast<std::uint16_t>(rounded));
    float bound = rounded == 0 ? 1 : as<float>(rounded << 16);
    if (bound < 0x1p-120f) [[unlikely]] {  // 127 / bound would overflow.
      bound *= 0x1p64f;
      PLAIT_UNROLL
      for (Floats& part : block.parts) part *= 0x1p64f;
    }
    const float factor = 127 / bound;
    constexpr float kAnchor = 0x1.8p23f;  // Floats near it are 1 apart, so adding it rounds.
    PLAIT_UNROLL
    for (std::size_t first = 0; first < kBlockVectors; first += kSaturated) {
      Ints values[kSaturated];
      PLAIT_UNROLL
      for (std::size_t i = 0; i < kSaturated; ++i)
        values[i] = as<Ints>(block.parts[first + i] * factor + kAnchor) - as<std::int32_t>(kAnchor);
      store(codes + first * kLanes<Floats>, saturate(values));
    }
  }
};

// Completes Fp8 or Int8 for a type of data, in which `Overflow` is the least magnitude that rounds
// to infinity.
template <class Codes, std::int32_t Overflow>
struct Scaled : Codes {
  PLAIT_INLINE static void write(const ScaleBlock& block, std::int32_t largest, std::byte* codes,
                                 std::byte* scale) {
    if (largest > kCeiling) [[unlikely]]
      return write_extreme(block, codes, scale);
    Codes::write_finite(block, largest, codes, scale);
  }

 private:
  // The largest magnitude below `Overflow` that the codes hold exactly. Nothing up to it
  // rounds beyond it, so clamping to it keeps a finite value finite.
  static constexpr std::int32_t kCeiling = (Overflow - 1) & -(1 << (23 - Codes::kMantissa));

  // Rare but inline, because a call in the loop over scale blocks would cost it its vector
  // constants.
  PLAIT_INLINE static void write_extreme(const ScaleBlock& block, std::byte* codes,
                                         std::byte* scale) {
    ScaleBlock finite;
    for (std::size_t i = 0; i < kBlockVectors; ++i) {
      const Ints magnitude = magnitude_of(block.parts[i]);
      const Ints sign = as<Ints>(block.parts[i]) ^ magnitude;
      const Ints clamped = sign | (magnitude > kCeiling ? kCeiling : magnitude);
      finite.parts[i] = as<Floats>(clamped & (magnitude < Overflow));
    }
    Codes::write_finite(finite, largest_magnitude(finite), codes, scale);
    for (std::size_t first = 0; first < kBlockVectors; first += kSaturated) {
      Ints lost[kSaturated];
      for (std::size_t i = 0; i < kSaturated; ++i)
        lost[i] = magnitude_of(block.parts[first + i]) >= Overflow;
      std::byte* at = codes + first * kLanes<Floats>;  // The code of a zero is zero.
      store(at, load<Bytes>(at) | (saturate(lost) & as<std::int8_t>(Codes::kNan)));
    }
  }
};

}  // namespace
}  // namespace plait::kernels
