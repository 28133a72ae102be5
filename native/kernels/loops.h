// The loops that apply an operator to arrays of a format. They make one pass: a block is read from
// every source before it is written to any target, which is what lets a target be a source.
#pragma once

#include "kernels/reduce.h"
#include "kernels/vectors.h"

namespace plait::kernels {
namespace {

// From this length a loop works on both halves of an array at once, to keep more misses in flight.
constexpr std::size_t kTwoRunsFrom = 64 * 1024;

// The running total of one register of elements.
template <class Format, class Op>
struct Total {
  PLAIT_INLINE void start(Register raw) {
    PLAIT_UNROLL
    for (int i = 0; i < Format::kParts; ++i) parts[i] = Format::widen(raw, i);
  }

  PLAIT_INLINE void add(Register raw) {
    PLAIT_UNROLL
    for (int i = 0; i < Format::kParts; ++i)
      parts[i] = Op::combine(parts[i], Format::widen(raw, i));
  }

  PLAIT_INLINE Register finish(std::uint32_t divisor) {
    PLAIT_UNROLL
    for (int i = 0; i < Format::kParts; ++i) parts[i] = Op::finish(parts[i], divisor);
    return Format::narrow(parts);
  }

  typename Format::Value parts[Format::kParts];
};

// A block is four values: enough independent work to hide an addition's latency and pay for the
// loops over operands, and few enough to stay in sixteen registers beside a format's constants.
template <class Format>
constexpr std::size_t kBlockRegisters = 4 / Format::kParts;

template <class Format>
constexpr std::size_t kBlockBytes = kBlockRegisters<Format> * kWidth;

// A processor's own prefetching stops at each page, and is too timid for lines that another core
// holds. This takes a tenth off a long all-reduce with AVX-512 on Zen 5, but adds a few percent
// with the narrower registers of Zen 3.
constexpr bool kPrefetches = kWidth == 64;

template <class Format>
PLAIT_INLINE void prefetch_sources(const Operands& operands, std::size_t at, std::size_t end) {
  constexpr std::size_t kAhead = 4096;
  if (!kPrefetches || at + kAhead >= end) return;  // What lies past the end may be a peer's.
  for (std::size_t s = 0; s < operands.source_count; ++s) {
    PLAIT_UNROLL
    for (std::size_t line = 0; line < kBlockBytes<Format>; line += 64)
      __builtin_prefetch(operands.sources[s] + at + kAhead + line);
  }
}

template <class Format, class Op>
PLAIT_INLINE void reduce_block(const Operands& operands, std::size_t at) {
  constexpr std::size_t kRegisters = kBlockRegisters<Format>;
  Total<Format, Op> totals[kRegisters];
  const std::byte* first = operands.sources[0] + at;
  PLAIT_UNROLL
  for (std::size_t r = 0; r < kRegisters; ++r) totals[r].start(load<Register>(first + r * kWidth));

  for (std::size_t s = 1; s < operands.source_count; ++s) {
    const std::byte* source = operands.sources[s] + at;
    PLAIT_UNROLL
    for (std::size_t r = 0; r < kRegisters; ++r) totals[r].add(load<Register>(source + r * kWidth));
  }

  Register results[kRegisters];
  PLAIT_UNROLL
  for (std::size_t r = 0; r < kRegisters; ++r) results[r] = totals[r].finish(operands.divisor);

  for (std::size_t t = 0; t < operands.target_count; ++t) {
    std::byte* target = operands.targets[t] + at;
    PLAIT_UNROLL
    for (std::size_t r = 0; r < kRegisters; ++r) store(target + r * kWidth, results[r]);
  }
}

// Reduces every whole block from `at` on. `operands` is a copy, so that stores cannot be taken to
// change it.
template <class Format, class Op>
PLAIT_INLINE void reduce_blocks(const Operands operands, std::size_t at = 0) {
  const std::size_t end = operands.bytes - operands.bytes % kBlockBytes<Format>;
  for (; at < end; at += kBlockBytes<Format>) {
    prefetch_sources<Format>(operands, at, end);
    reduce_block<Format, Op>(operands, at);
  }
}

// Reduces what follows the last whole block, up to a register at a time.
template <class Format, class Op>
[[gnu::noinline]] void reduce_tail(const Operands& operands) {
  const std::size_t end = operands.bytes;
  for (std::size_t at = end - end % kBlockBytes<Format>; at < end; at += kWidth) {
    const std::size_t bytes = end - at < kWidth ? end - at : kWidth;
    Total<Format, Op> total;
    total.start(load_ends(operands.sources[0] + at, bytes));
    for (std::size_t s = 1; s < operands.source_count; ++s) {
      total.add(load_ends(operands.sources[s] + at, bytes));
    }
    const Register result = total.finish(operands.divisor);
    for (std::size_t t = 0; t < operands.target_count; ++t) {
      store_ends(operands.targets[t] + at, bytes, result);
    }
  }
}

// Any number of sources and targets.
template <class Format, class Op>
[[gnu::noinline]] void reduce(const Operands& operands) {
  if (operands.bytes >= kBlockBytes<Format>) reduce_blocks<Format, Op>(operands);
  if (operands.bytes % kBlockBytes<Format> != 0) reduce_tail<Format, Op>(operands);
}

}  // namespace
}  // namespace plait::kernels
