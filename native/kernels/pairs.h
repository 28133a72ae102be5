// Fast paths for the commonest step: two sources, and one target or two. They multiply a kernel's
// code, so only the most used kernels have them.
#pragma once

#include "kernels/loops.h"

namespace plait::kernels {
namespace {

// The operands, from some offset on.
struct Pair {
  PLAIT_INLINE Pair(const Operands& operands, std::size_t at)
      : first(operands.sources[0] + at),
        second(operands.sources[1] + at),
        target(operands.targets[0] + at),
        last_target(operands.targets[operands.target_count - 1] + at),
        bytes(operands.bytes - at),
        divisor(operands.divisor) {}

  const std::byte *first, *second;
  std::byte *target, *last_target;  // The same, if there is only one.
  std::size_t bytes;
  std::uint32_t divisor;
};

template <class Format, class Op>
PLAIT_INLINE Register reduce_two(Register first, Register second, std::uint32_t divisor) {
  Total<Format, Op> total;
  total.start(first);
  total.add(second);
  return total.finish(divisor);
}

// Reduces a pair that needs `Count` registers. The last register ends where the operands do, so it
// may overlap the one before. A target may be a source, so every load precedes every store.
template <class Format, class Op, std::size_t Count>
PLAIT_INLINE void reduce_registers(const Pair& pair) {
  std::size_t offsets[Count];
  Register results[Count];
  PLAIT_UNROLL
  for (std::size_t r = 0; r < Count; ++r) {
    offsets[r] = r + 1 < Count ? r * kWidth : pair.bytes - kWidth;
    results[r] = reduce_two<Format, Op>(load<Register>(pair.first + offsets[r]),
                                        load<Register>(pair.second + offsets[r]), pair.divisor);
  }
  PLAIT_UNROLL
  for (std::size_t r = 0; r < Count; ++r) store(pair.target + offsets[r], results[r]);
  if (pair.last_target == pair.target) return;
  PLAIT_UNROLL
  for (std::size_t r = 0; r < Count; ++r) store(pair.last_target + offsets[r], results[r]);
}

constexpr std::size_t kShortBytes = 4 * kWidth;

// Reduces the bytes from `at` on, at most kShortBytes of them, without a loop.
template <class Format, class Op>
PLAIT_INLINE void reduce_short_pair(const Operands& operands, std::size_t at) {
  const Pair pair(operands, at);
  if (pair.bytes > 3 * kWidth) return reduce_registers<Format, Op, 4>(pair);
  if (pair.bytes > 2 * kWidth) return reduce_registers<Format, Op, 3>(pair);
  if (pair.bytes > kWidth) return reduce_registers<Format, Op, 2>(pair);
  if (pair.bytes == 0) return;
  const Register result = reduce_two<Format, Op>(load_ends(pair.first, pair.bytes),
                                                 load_ends(pair.second, pair.bytes), pair.divisor);
  store_ends(pair.target, pair.bytes, result);
  store_ends(pair.last_target, pair.bytes, result);
}

// With constant counts, the loops over operands vanish and the pointers stay in registers.
template <class Format, class Op, std::size_t Targets>
[[gnu::noinline]] void reduce_long_pair(const Operands& operands) {
  static_assert(kBlockBytes<Format> <= kShortBytes);
  const std::byte* const sources[] = {operands.sources[0], operands.sources[1]};
  std::byte* const targets[] = {operands.targets[0], operands.targets[Targets - 1]};
  const Operands pair{sources, 2, targets, Targets, operands.bytes, operands.divisor};
  std::size_t half = 0;
  // With two targets, two runs gained nothing.
  if (!kPrefetches && Targets == 1 && pair.bytes >= kTwoRunsFrom) {
    half = pair.bytes / (2 * kBlockBytes<Format>)*kBlockBytes<Format>;
    for (std::size_t at = 0; at < half; at += kBlockBytes<Format>) {
      reduce_block<Format, Op>(pair, at);
      reduce_block<Format, Op>(pair, at + half);
    }
  }
  reduce_blocks<Format, Op>(pair, 2 * half);
  const std::size_t rest = operands.bytes % kBlockBytes<Format>;
  if (rest != 0) reduce_short_pair<Format, Op>(operands, operands.bytes - rest);
}

// `reduce`, with the fast paths. The loops are out of line, so that a short call does not pay for
// the registers that they must save.
template <class Format, class Op>
PLAIT_INLINE void reduce_favouring_pairs(const Operands& operands) {
  if (operands.source_count != 2 || operands.target_count > 2) return reduce<Format, Op>(operands);
  if (operands.bytes <= kShortBytes) return reduce_short_pair<Format, Op>(operands, 0);
  if (operands.target_count == 1) return reduce_long_pair<Format, Op, 1>(operands);
  reduce_long_pair<Format, Op, 2>(operands);
}

}  // namespace
}  // namespace plait::kernels
