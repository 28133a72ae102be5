// Pairs each type and precision with two encodings, and loops over scale blocks. Like
// vector_kernels.cpp, this file is compiled once for each instruction set.
#include "kernels/encodings.h"
#include "kernels/float_mode.h"
#include "kernels/select.h"

namespace plait::kernels {
namespace {

// Reaches a whole scale block where it lies.
template <class Encoding>
struct Whole {
  PLAIT_INLINE ScaleBlock read(const std::byte* chunk) const {
    return Encoding::read(chunk + codes_at(), chunk + scale_at());
  }

  PLAIT_INLINE void write(const ScaleBlock& values, std::int32_t largest, std::byte* chunk) const {
    Encoding::write(values, largest, chunk + codes_at(), chunk + scale_at());
  }

  PLAIT_INLINE std::size_t codes_at() const { return block * kScaleBlock * Encoding::kCodeBytes; }

  PLAIT_INLINE std::size_t scale_at() const {
    return elements * Encoding::kCodeBytes + block * Encoding::kScaleBytes;
  }

  std::size_t block, elements;
};

// Reaches a short last scale block through a copy, padded with zeros, which leave its scale alone.
template <class Encoding>
struct Padded : Whole<Encoding> {
  [[gnu::noinline]] ScaleBlock read(const std::byte* chunk) const {
    std::byte codes[kScaleBlock * Encoding::kCodeBytes] = {};
    __builtin_memcpy(codes, chunk + this->codes_at(), bytes());
    return Encoding::read(codes, chunk + this->scale_at());
  }

  [[gnu::noinline]] void write(const ScaleBlock& values, std::int32_t largest,
                               std::byte* chunk) const {
    std::byte codes[kScaleBlock * Encoding::kCodeBytes];
    Encoding::write(values, largest, codes, chunk + this->scale_at());
    __builtin_memcpy(chunk + this->codes_at(), codes, bytes());
  }

  PLAIT_INLINE std::size_t bytes() const {
    return this->elements % kScaleBlock * Encoding::kCodeBytes;
  }
};

// Summing, quantizing and dequantizing one scale block is a chain too long for a CPU to overlap
// with the next scale block's. So each is a loop of its own, over a batch of blocks that stays in
// the first-level cache.
constexpr std::size_t kBatch = 16;

// A scale block is read from every source before it is written, which is what lets a target be a
// source.
template <template <class> class Access, class Plain, class Quantized>
struct Loops {
  PLAIT_INLINE Access<Plain> plain(std::size_t block) const { return {block, c.elements}; }
  PLAIT_INLINE Access<Quantized> quantized(std::size_t block) const { return {block, c.elements}; }

  PLAIT_INLINE ScaleBlock read(std::size_t source, std::size_t block) const {
    if (c.is_quantized[source]) return quantized(block).read(c.sources[source]);
    return plain(block).read(c.sources[source]);
  }

  PLAIT_INLINE ScaleBlock total(std::size_t block) const {
    ScaleBlock sum = read(0, block);
    for (std::size_t s = 1; s < c.source_count; ++s) {
      const ScaleBlock next = read(s, block);
      PLAIT_UNROLL
      for (std::size_t i = 0; i < kBlockVectors; ++i) sum.parts[i] += next.parts[i];
    }
    if (c.divisor > 1) {
      PLAIT_UNROLL
      for (Floats& part : sum.parts) part /= static_cast<float>(c.divisor);
    }
    return sum;
  }

  PLAIT_INLINE void quantize(std::size_t first, std::size_t count) const {
    ScaleBlock totals[kBatch];
    std::int32_t largest[kBatch];
    for (std::size_t t = 0; t < count; ++t) {
      const ScaleBlock sum = total(first + t);
      PLAIT_UNROLL
      for (std::size_t i = 0; i < kBlockVectors; ++i) totals[t].parts[i] = sum.parts[i];
      largest[t] = largest_magnitude(sum);
    }
    for (std::size_t t = 0; t < count; ++t)
      quantized(first + t).write(totals[t], largest[t], c.quantized_target);
  }

  PLAIT_INLINE void run_batch(std::size_t first, std::size_t end) const {
    if constexpr (Quantized::kScaleBytes != 0) {
      quantize(first, end - first);
    } else {
      for (std::size_t block = first; block < end; ++block)
        quantized(block).write(total(block), 0, c.quantized_target);
    }
    if (!c.plain_target) return;
    for (std::size_t block = first; block < end; ++block)
      plain(block).write(quantized(block).read(c.quantized_target), 0, c.plain_target);
  }

  PLAIT_INLINE void run(std::size_t begin, std::size_t end) const {
    if (c.quantized_target) {
      for (std::size_t first = begin; first < end; first += kBatch)
        run_batch(first, end - first < kBatch ? end : first + kBatch);
    } else {
      for (std::size_t block = begin; block < end; ++block)
        plain(block).write(total(block), 0, c.plain_target);
    }
  }

  const Conversion c;  // A copy, so that stores cannot be taken to change it.
};

template <class Plain, class Quantized>
[[gnu::noinline]] void convert(const Conversion& c) {
  const std::size_t blocks = c.elements / kScaleBlock;
  Loops<Whole, Plain, Quantized>{c}.run(0, blocks);
  if (c.elements % kScaleBlock != 0) Loops<Padded, Plain, Quantized>{c}.run(blocks, blocks + 1);
}

template <class Plain, class Quantized>
constexpr Codec kCodec = {run_in_default_mode<Conversion, convert<Plain, Quantized>>,
                          Plain::kCodeBytes, Quantized::kCodeBytes, Quantized::kScaleBytes};

// `Overflow` is the bits of the least float32 that rounds to infinity in the format.
template <class Format, std::int32_t Overflow>
const Codec* scaled(Precision precision) {
  if (precision == Precision::fp8) return &kCodec<Unscaled<Format>, Scaled<Fp8, Overflow>>;
  if (precision == Precision::int8) return &kCodec<Unscaled<Format>, Scaled<Int8, Overflow>>;
  return nullptr;
}

template <class Format>
constexpr const Codec* kWidenedFloat8 = &kCodec<Bytewise<Format>, Unscaled<OrderedBFloat16>>;

const Codec* widening(DataType type) {
  switch (type) {
    case DataType::float16:
      return &kCodec<Unscaled<Float16>, Unscaled<Native<float>>>;
    case DataType::float8_e4m3fn:
      return kWidenedFloat8<E4M3Fn>;
    case DataType::float8_e4m3fnuz:
      return kWidenedFloat8<E4M3Fnuz>;
    case DataType::float8_e5m2:
      return kWidenedFloat8<E5M2>;
    case DataType::float8_e5m2fnuz:
      return kWidenedFloat8<E5M2Fnuz>;
    default:
      return nullptr;
  }
}

}  // namespace

const Codec* PLAIT_SELECT(DataType type, Precision precision) {
  if (precision == Precision::exact) return widening(type);
  const bool halves = precision == Precision::bf16;
  switch (type) {
    case DataType::float32:
      if (halves) return &kCodec<Unscaled<Native<float>>, Unscaled<RoundedFloat32>>;
      return scaled<Native<float>, 0x7f800000>(precision);
    case DataType::bfloat16:
      // With one format on both sides, the order of lanes does not matter.
      if (halves) return &kCodec<Unscaled<BFloat16>, Unscaled<BFloat16>>;
      return scaled<OrderedBFloat16, 0x7f7f8000>(precision);
    case DataType::float16:
      // Codes of bfloat16 would save nothing, and lose bits.
      if (halves) return &kCodec<Unscaled<Float16>, Unscaled<Float16>>;
      return scaled<Float16, as<std::int32_t>(65520.0f)>(precision);
    default:
      return nullptr;
  }
}

}  // namespace plait::kernels
