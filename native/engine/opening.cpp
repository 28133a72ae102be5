#include "engine/opening.h"

#include <cstring>

namespace plait {

namespace {

// The array that holds a block, and where in it that starts.
std::pair<const Array&, std::uint64_t> locate(const Request& call, unsigned side, unsigned block) {
  if (!call.lists[side].empty()) return {call.lists[side][block], 0};
  return {side ? call.output : call.input, call.blocks.start(side, block)};
}

}  // namespace

Request& Opening::pack(Request& call) {
  call_ = &call;
  const Plan& plan = *call.call.plan;
  const std::size_t cell_bytes = plan.cell_bytes, bytes = plan.input_blocks * cell_bytes;
  cells_.call = call.call;
  cells_.sequence = call.sequence;
  cells_.blocks.longest = cell_bytes;
  cells_.input.assign_flat(sent_.at_least(bytes), bytes);
  cells_.output.assign_flat(received_.at_least(bytes), bytes);
  std::memset(sent_.data(), 0, bytes);  // Or the padding would show peers this rank's memory.
  for (unsigned peer = 0; peer < plan.input_blocks; ++peer) {
    std::byte* cell = sent_.data() + peer * cell_bytes;
    const std::uint64_t length = call.blocks.length(0, peer);
    std::memcpy(cell, &length, sizeof length);
    if (!length || length > longest_block()) continue;
    const auto [array, start] = locate(call, 0, peer);
    array.gather(start, length, cell + sizeof length);
  }
  return cells_;
}

std::optional<Opening::Mismatch> Opening::unpack() {
  for (unsigned peer = 0; peer < call_->call.plan->output_blocks; ++peer) {
    const std::byte* cell = received_.data() + peer * cells_.blocks.longest;
    std::uint64_t length;
    std::memcpy(&length, cell, sizeof length);
    const std::uint64_t expected = call_->blocks.length(1, peer);
    if (length != expected) return Mismatch{static_cast<int>(peer), length, expected};
    if (!length || length > longest_block()) continue;
    const auto [array, start] = locate(*call_, 1, peer);
    array.scatter(start, length, cell + sizeof length);
  }
  return std::nullopt;
}

}  // namespace plait
