// Pairs each type and precision with two encodings, and loops over tiles. Like vector_kernels.cpp,
// this file is compiled once for each instruction set.
#include "kernels/encodings.h"
#include "kernels/float_mode.h"
#include "kernels/select.h"

namespace plait::kernels {
namespace {

// Reaches whole tiles where they lie.
template <class Encoding>
struct Whole {
  PLAIT_INLINE Tile read(const std::byte* chunk) const {
    return Encoding::read(chunk + codes_at(), chunk + scale_at());
  }

  PLAIT_INLINE void write(const Tile& values, std::byte* chunk) const {
    Encoding::write(values, chunk + codes_at(), chunk + scale_at());
  }

  PLAIT_INLINE std::size_t codes_at() const { return tile * kTile * Encoding::kCodeBytes; }

  PLAIT_INLINE std::size_t scale_at() const {
    return elements * Encoding::kCodeBytes + tile * Encoding::kScaleBytes;
  }

  std::size_t tile, elements;
};

// Reaches a short last tile through a copy, padded with zeros, which leave its scale alone.
template <class Encoding>
struct Padded : Whole<Encoding> {
  [[gnu::noinline]] Tile read(const std::byte* chunk) const {
    std::byte codes[kTile * Encoding::kCodeBytes] = {};
    __builtin_memcpy(codes, chunk + this->codes_at(), bytes());
    return Encoding::read(codes, chunk + this->scale_at());
  }

  [[gnu::noinline]] void write(const Tile& values, std::byte* chunk) const {
    std::byte codes[kTile * Encoding::kCodeBytes];
    Encoding::write(values, codes, chunk + this->scale_at());
    __builtin_memcpy(chunk + this->codes_at(), codes, bytes());
  }

  PLAIT_INLINE std::size_t bytes() const { return this->elements % kTile * Encoding::kCodeBytes; }
};

// Every source is read before a target is written, which is what lets a target be a source.
template <template <class> class Access, class Plain, class Narrow>
PLAIT_INLINE void convert_tile(const Conversion& c, std::size_t tile) {
  const Access<Plain> plain{tile, c.elements};
  const Access<Narrow> narrow{tile, c.elements};
  Tile total = c.is_narrow[0] ? narrow.read(c.sources[0]) : plain.read(c.sources[0]);
  for (std::size_t s = 1; s < c.source_count; ++s) {
    const Tile next = c.is_narrow[s] ? narrow.read(c.sources[s]) : plain.read(c.sources[s]);
    PLAIT_UNROLL
    for (std::size_t i = 0; i < kTileVectors; ++i) total.parts[i] += next.parts[i];
  }
  if (c.divisor > 1) {
    PLAIT_UNROLL
    for (std::size_t i = 0; i < kTileVectors; ++i) total.parts[i] /= static_cast<float>(c.divisor);
  }
  if (c.narrow_target) {
    narrow.write(total, c.narrow_target);
    if (!c.plain_target) return;
    total = narrow.read(c.narrow_target);
  }
  plain.write(total, c.plain_target);
}

template <class Plain, class Narrow>
[[gnu::noinline]] void convert(const Conversion& conversion) {
  const Conversion c = conversion;  // A copy, so that stores cannot be taken to change it.
  const std::size_t tiles = c.elements / kTile;
  for (std::size_t tile = 0; tile < tiles; ++tile) convert_tile<Whole, Plain, Narrow>(c, tile);
  if (c.elements % kTile != 0) convert_tile<Padded, Plain, Narrow>(conversion, tiles);
}

template <class Plain, class Narrow>
constexpr Codec kCodec = {run_in_default_mode<Conversion, convert<Plain, Narrow>>,
                          Plain::kCodeBytes, Narrow::kCodeBytes, Narrow::kScaleBytes};

// `Overflow` is the bits of the least float32 that rounds to infinity in the format.
template <class Format, std::int32_t Overflow>
const Codec* scaled(Precision precision) {
  if (precision == Precision::fp8) return &kCodec<Unscaled<Format>, Scaled<Fp8, Overflow>>;
  if (precision == Precision::int8) return &kCodec<Unscaled<Format>, Scaled<Int8, Overflow>>;
  return nullptr;
}

}  // namespace

const Codec* PLAIT_SELECT(DataType type, Precision precision) {
  const bool halves = precision == Precision::bf16;
  switch (type) {
    case DataType::float32:
      if (halves) return &kCodec<Unscaled<Native<float>>, Unscaled<TruncatedFloat32>>;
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
