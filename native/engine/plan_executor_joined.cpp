// Steps that move several chunks in one message. The payload is each chunk's slice in turn.

#include "engine/plan_executor_bytes.h"

namespace plait {

// Null unless the slices lie one after another in memory, as they do in a message.
std::byte* PlanExecutor::joined_address(std::span<const Step> steps,
                                        std::vector<Operand> Step::* side) const {
  std::byte *start = nullptr, *end = nullptr;
  for (std::size_t chunk = 0; chunk < steps.size(); ++chunk) {
    if (!spans_[chunk].length) continue;
    std::byte* data = address((steps[chunk].*side)[0], spans_[chunk]);
    if (!data || (start && data != end)) return nullptr;
    if (!start) start = data;
    end = data + spans_[chunk].length;
  }
  return start;
}

bool PlanExecutor::move_joined(std::span<const Step> steps, std::uint64_t slice) {
  const Step& first = steps[0];
  make_room(spans_, steps.size());
  Span whole{0, 0, 0};
  for (std::size_t chunk = 0; chunk < steps.size(); ++chunk) {
    spans_[chunk] = span_of(steps[chunk], slice);
    whole.extent += spans_[chunk].extent;
    whole.length += spans_[chunk].length;
  }
  const bool copies = first.sources.size() == 1;
  if (first.announces) {
    const bool lands = copies && is_place(first.targets[0]);
    announce(first, whole, lands ? joined_address(steps, &Step::targets) : nullptr);
  }
  // No sender lends such a message.
  if (bool borrows = false; !is_ready(first, whole, borrows)) return false;

  const auto packer = std::ranges::find_if(first.targets, &Operand::sender);
  const std::byte* payload = nullptr;
  std::byte* packed = nullptr;
  if (packer != first.targets.end() && whole.length) {
    const Operand& source = first.sources[0];
    if (copies) {
      payload =
          source.receiver ? source.receiver->payload() : joined_address(steps, &Step::sources);
    }
    if (!payload) payload = packed = packer->sender->reserve(plan_->protocol, whole.length);
  }
  for (std::size_t chunk = 0, offset = 0; chunk < steps.size(); offset += spans_[chunk++].length) {
    if (spans_[chunk].length) move_chunk(steps[chunk], spans_[chunk], offset, packed);
  }
  // The packer comes last, since its memory is gone once it has posted.
  for (auto target = first.targets.rbegin(); target != first.targets.rend(); ++target) {
    if (!target->sender) continue;
    target->sender->post(plan_->protocol, header_of(*target, whole), payload,
                         target->more || is_follower_);
  }
  for (const Operand& source : first.sources) {
    if (source.receiver) source.receiver->release();
  }
  return true;
}

// The chunk is at `offset` in every message. `packed`, unless it is null, is the one to be sent.
void PlanExecutor::move_chunk(const Step& step, const Span& span, std::size_t offset,
                              std::byte* packed) {
  const std::size_t count = step.sources.size();
  for (std::size_t i = 0; i < count; ++i) {
    const Operand& source = step.sources[i];
    sources_[i] = source.receiver ? source.receiver->payload() + offset : load(source, span, i);
  }
  const std::byte* result = sources_[0];
  if (count > 1) {
    std::byte* sum = packed ? packed + offset : address(step.targets[0], span);
    if (!sum) sum = spare_room(count);
    request_->kernel({sources_.data(), count, &sum, 1, span.length, step.divisor});
    result = sum;
  } else if (packed) {
    copy_bytes(packed + offset, result, span.length);
  }
  for (const Operand& target : step.targets) {
    if (is_place(target)) store(target, span, result);
  }
}

}  // namespace plait
