// Vectors as wide as the registers of the instruction set being compiled, and ways to fill them.
// These are the vector extensions of GCC and clang: operators work lane by lane, a comparison gives
// a mask, and `mask ? a : b` selects. See select.h for why the namespace is unnamed.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <utility>

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

// A loop over an array of registers must unroll, or the array lives in memory.
#define PLAIT_UNROLL _Pragma("GCC unroll 16")
#define PLAIT_INLINE [[gnu::always_inline]] inline

namespace plait::kernels {
namespace {

static_assert(std::endian::native == std::endian::little, "narrow lanes are unpacked by shifting");

#if defined(__AVX512F__)
constexpr std::size_t kWidth = 64;
#elif defined(__AVX2__)
constexpr std::size_t kWidth = 32;
#else
constexpr std::size_t kWidth = 16;
#endif

// GCC ignores the attribute on an alias template.
template <class T, std::size_t Width>
struct VectorOf {
  typedef T Type __attribute__((vector_size(Width)));
};

template <class T, std::size_t Width = kWidth>
using Vector = typename VectorOf<T, Width>::Type;

// A register's bytes as they lie in memory.
using Register = Vector<std::uint64_t>;
using Floats = Vector<float>;
using Words = Vector<std::uint32_t>;

template <class V>
constexpr std::size_t kLanes = sizeof(V) / sizeof(V{}[0]);

template <class To, class From>
PLAIT_INLINE constexpr To as(From from) {
  return __builtin_bit_cast(To, from);
}

template <class T>
PLAIT_INLINE T load(const std::byte* from) {
  T value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
PLAIT_INLINE void store(std::byte* to, T value) {
  __builtin_memcpy(to, &value, sizeof value);
}

// Lane i of the result is lane Pick(i) of `a` followed by `b`.
template <class To, std::size_t (*Pick)(std::size_t), class V, std::size_t... Lane>
PLAIT_INLINE To shuffle(V a, V b, std::index_sequence<Lane...>) {
#if __has_builtin(__builtin_shufflevector)
  return __builtin_shufflevector(a, b, Pick(Lane)...);
#else
  return To{(Pick(Lane) < kLanes<V> ? a : b)[Pick(Lane) % kLanes<V>]...};
#endif
}

template <class To, std::size_t (*Pick)(std::size_t), class V>
PLAIT_INLINE To shuffle(V a, V b) {
  return shuffle<To, Pick>(a, b, std::make_index_sequence<kLanes<To>>{});
}

constexpr std::size_t in_order(std::size_t lane) { return lane; }

// Even lanes from the first vector, odd lanes from the second.
template <std::size_t Lanes>
constexpr std::size_t alternating(std::size_t lane) {
  return lane + lane % 2 * Lanes;
}

// Not a shuffle, so that half of a vector just loaded becomes a narrower load.
template <class V>
PLAIT_INLINE auto half(V whole, int which) {
  using Half = Vector<std::uint64_t, sizeof(V) / 2>;
  const auto* bytes = reinterpret_cast<const std::byte*>(&whole);
  return which == 0 ? load<Half>(bytes) : load<Half>(bytes + sizeof(Half));
}

template <class V>
PLAIT_INLINE auto join(V low, V high) {
#if defined(__AVX2__)
  // GCC's own choice, vperm2i128, is slow on AMD.
  if constexpr (sizeof(V) == 16) {
    return as<Vector<std::uint64_t, 32>>(_mm256_set_m128i(as<__m128i>(high), as<__m128i>(low)));
  }
#endif
  return shuffle<Vector<std::uint64_t, sizeof(V) * 2>, in_order>(low, high);
}

// Reads 1 to Width bytes, and none beyond them, as two pieces of a power-of-two size: one from each
// end. The pieces may overlap, which only repeats some elements; each lands whole in its lanes,
// because element sizes are powers of two as well. Spare lanes are zero. This lets the tail of an
// array take the same arithmetic as its body, without the stall of a trip through the stack.
template <std::size_t Width = kWidth>
PLAIT_INLINE Vector<std::uint64_t, Width> load_ends(const std::byte* from, std::size_t bytes) {
  using Whole = Vector<std::uint64_t, Width>;
  const std::byte* end = from + bytes;
  if constexpr (Width > 16) {
    using Half = Vector<std::uint64_t, Width / 2>;
    if (bytes < sizeof(Half)) return join(load_ends<Width / 2>(from, bytes), Half{});
    return join(load<Half>(from), load<Half>(end - sizeof(Half)));
  } else {
    using std::uint16_t, std::uint32_t, std::uint64_t;
    if (bytes >= 8) return Whole{load<uint64_t>(from), load<uint64_t>(end - 8)};
    if (bytes >= 4) return Whole{load<uint32_t>(from), load<uint32_t>(end - 4)};
    if (bytes >= 2) return Whole{load<uint16_t>(from), load<uint16_t>(end - 2)};
    return Whole{load<std::uint8_t>(from), 0};
  }
}

// The inverse of `load_ends`.
template <class V>
PLAIT_INLINE void store_ends(std::byte* to, std::size_t bytes, V value) {
  std::byte* end = to + bytes;
  if constexpr (sizeof(V) > 16) {
    if (bytes < sizeof(V) / 2) return store_ends(to, bytes, half(value, 0));
    store(to, half(value, 0));
    store(end - sizeof(V) / 2, half(value, 1));
  } else if (bytes >= 8) {
    store<std::uint64_t>(to, value[0]);
    store<std::uint64_t>(end - 8, value[1]);
  } else if (bytes >= 4) {
    store(to, static_cast<std::uint32_t>(value[0]));
    store(end - 4, static_cast<std::uint32_t>(value[1]));
  } else if (bytes >= 2) {
    store(to, static_cast<std::uint16_t>(value[0]));
    store(end - 2, static_cast<std::uint16_t>(value[1]));
  } else {
    store(to, static_cast<std::uint8_t>(value[0]));
  }
}

}  // namespace
}  // namespace plait::kernels
