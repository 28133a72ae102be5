// The half of PlanExecutor that moves and computes bytes, once a step can run. It is for
// PlanExecutor's own files, so that the path of a short call is compiled as one piece.
#pragma once

#include <algorithm>
#include <cstring>

#include "engine/plan_executor.h"

namespace plait {

inline bool is_place(const Operand& operand) { return operand.where <= Where::scratch; }

template <typename T>
void make_room(std::vector<T>& items, std::size_t count) {
  if (items.size() < count) [[unlikely]] {
    items.resize(count);
  }
}

inline void vouch(const Step& step) {
  for (const Operand& source : step.sources) {
    if (source.receiver) source.receiver->vouch();
  }
}

inline Header PlanExecutor::header_of(const Operand& wire, const Span& span) const {
  const std::uint32_t length = wire.quantized ? span.quantized_length : span.length;
  return {request_->call.digest, request_->sequence, span.extent, length, epoch_, {}, 0};
}

// Chunks are whole cache lines, which also keeps every element that can be reduced in one piece.
// With a precision they are whole scale blocks too, so that no cut changes which elements share a
// scale.
inline std::uint64_t PlanExecutor::chunk_of(std::uint64_t block_bytes, std::uint64_t parts) const {
  const std::uint64_t unit =
      plan_->precision == Precision::exact ? kChunkMultiple : kQuantizedChunkMultiple;
  const std::uint64_t share = parts == 1 ? block_bytes : (block_bytes + parts - 1) / parts;
  return (share + unit - 1) & -unit;
}

inline PlanExecutor::Span PlanExecutor::span_of(const Step& step, std::uint64_t slice) const {
  const Blocks& blocks = *blocks_;
  const std::uint64_t block = blocks.length(step.side, step.block);
  const std::uint64_t chunk = blocks.uneven() ? chunk_of(block, plan_->parts) : chunk_bytes_;
  const std::uint64_t start = std::min(block, step.part * chunk);
  const std::uint64_t extent = std::min(chunk, block - start);
  const std::uint64_t done = std::min(extent, slice * room_);
  return {start + done, block, static_cast<std::uint32_t>(std::min(room_, extent - done))};
}

// Null until the next message has come.
inline const Header* PlanExecutor::arrival(const Operand& source, const Span& span) const {
  const Header* theirs = source.receiver->peek();
  if (theirs && !theirs->agrees(header_of(source, span))) [[unlikely]] {
    throw Disagreement{source.receiver->peer, *theirs, header_of(source, span)};
  }
  return theirs;
}

// The step may start, so its target is free for a payload that needs only to be copied there.
inline void PlanExecutor::announce(const Step& step, const Span& span, std::byte* landing) {
  for (const Operand& source : step.sources) {
    if (source.receiver) source.receiver->expect(header_of(source, span), landing);
  }
}

// Whether its messages have come, and there is room for those that it sends.
inline bool PlanExecutor::is_ready(const Step& step, const Span& span, bool& borrows) {
  bool ready = true;
  for (const Operand& source : step.sources) {
    if (!source.receiver) continue;
    const Header* theirs = arrival(source, span);
    ready &= theirs != nullptr;
    borrows |= theirs && theirs->form >= Form::shared;
  }
  return ready && std::ranges::all_of(step.targets, [&](const Operand& target) {
           return !target.sender || target.sender->ready(plan_->protocol);
         });
}

inline const Array& PlanExecutor::array_of(const Operand& place) const {
  const bool side = place.where == Where::output;
  if (!request_->lists[side].empty()) return request_->lists[side][place.index];
  return side ? request_->output : request_->input;
}

inline std::uint64_t PlanExecutor::offset_of(const Operand& place, const Span& span) const {
  const bool side = place.where == Where::output;
  if (!request_->lists[side].empty()) return span.offset;
  return request_->blocks.start(side, place.index) + span.offset;
}

inline std::uint64_t PlanExecutor::shared_offset(const Operand& place, const Span& span) const {
  if (place.where == Where::scratch) return 0;
  const Array& array = array_of(place);
  return array.shared && array.flat ? array.shared + offset_of(place, span) : 0;
}

// Null for a place in an array that is not flat.
inline std::byte* PlanExecutor::address(const Operand& place, const Span& span) const {
  if (place.where == Where::scratch) return scratch_.data() + place.index * room_;
  const Array& array = array_of(place);
  return array.flat ? array.data + offset_of(place, span) : nullptr;
}

inline const std::byte* PlanExecutor::load(const Operand& place, const Span& span, unsigned spare) {
  if (const std::byte* data = address(place, span)) return data;
  std::byte* packed = spare_room(spare);
  if (span.length) array_of(place).gather(offset_of(place, span), span.length, packed);
  return packed;
}

// A place that must be packed is mostly packed where the sender would copy it to.
inline const std::byte* PlanExecutor::load_for(Sender& sender, const Operand& place,
                                               const Span& span, bool wants_reply) {
  if (const std::byte* data = address(place, span)) return data;
  if (!wants_reply && sender.prefers_copy(plan_->protocol, span.length))
    return load(place, span, 0);
  std::byte* packed = sender.reserve(plan_->protocol, span.length);
  if (span.length) array_of(place).gather(offset_of(place, span), span.length, packed);
  return packed;
}

inline void PlanExecutor::store(const Operand& place, const Span& span, const std::byte* data) {
  std::byte* target = address(place, span);
  if (!target) {
    array_of(place).scatter(offset_of(place, span), span.length, data);
  } else if (target != data) {
    (non_temporal_ && place.where == Where::output ? copy_non_temporal : copy_bytes)(target, data,
                                                                                     span.length);
  }
}

inline std::byte* PlanExecutor::spare_room(unsigned index) {
  // A widened result is the last of a step's spares, and takes the room of two.
  return spares_.at_least((plan_->widest_step + 1 + plan_->widens) * room_) + index * room_;
}

inline void PlanExecutor::copy(const Step& step, const Span& span, bool borrows) {
  const Operand& source = step.sources[0];
  if (step.targets.size() == 1 && is_place(step.targets[0])) {
    std::byte* target = address(step.targets[0], span);
    // The arrays are apart, or else both are strided alike.
    if (target && !source.receiver && !address(source, span)) [[unlikely]] {
      return array_of(source).gather(offset_of(source, span), span.length, target);
    }
    if (target && source.receiver) {
      if (non_temporal_ && step.targets[0].where == Where::output) {
        source.receiver->copy_non_temporal_to(target, span.length);
      } else {
        source.receiver->copy_to(target, span.length);
      }
      if (borrows) vouch(step);
      return;
    }
  }
  const std::byte* data;
  if (borrows) {
    source.receiver->copy_to(spare_room(0), span.length);
    vouch(step);
    data = spare_room(0);
  } else if (source.receiver) {
    data = source.receiver->payload();
  } else if (step.targets.size() == 1 && step.targets[0].sender) {
    data = load_for(*step.targets[0].sender, source, span);
  } else {
    data = load(source, span, 0);
  }
  // Peers can read their messages while this rank stores. With non-temporal stores that was slower.
  const auto goes_first = [&](const Operand& target) {
    return target.sender && target.sender->has_own_memory && !non_temporal_;
  };
  for (const Operand& target : step.targets) {
    if (goes_first(target)) post(step, target, span, data);
  }
  for (const Operand& target : step.targets) {
    if (target.sender) {
      if (!goes_first(target)) post(step, target, span, data);
    } else if (target.where == Where::back) {
      std::memmove(target.receiver->reply(), data, span.length);
    } else if (!(same_view_ && source.where == Where::input && target.where == Where::output)) {
      store(target, span, data);
    }
  }
}

inline void PlanExecutor::reduce(const Step& step, const Span& span, bool borrows) {
  const std::size_t source_count = step.sources.size(), target_count = step.stores;
  for (std::size_t i = 0; i < source_count; ++i) {
    const Operand& source = step.sources[i];
    sources_[i] = source.receiver ? source.receiver->payload() : load(source, span, i);
  }
  bool stored = target_count == step.targets.size();
  for (std::size_t i = 0; i < target_count; ++i) {
    const Operand& target = step.targets[i];
    if (target.sender) {
      targets_[i] = target.sender->reserve(plan_->protocol, span.length);
      stored = false;
    } else if (target.where == Where::back) {
      targets_[i] = target.receiver->reply();
    } else if (!(targets_[i] = address(target, span))) {
      targets_[i] = spare_room(source_count + i);
      stored = false;
    }
  }
  request_->kernel(
      {sources_.data(), source_count, targets_.data(), target_count, span.length, step.divisor});
  if (borrows) vouch(step);
  if (stored) return;
  // Targets past the stores copy from the first, whose memory is gone once it is posted.
  const bool first_waits = step.targets[0].sender && target_count < step.targets.size();
  for (std::size_t i = first_waits; i < step.targets.size(); ++i) {
    const Operand& target = step.targets[i];
    if (target.sender) {
      post(step, target, span, targets_[i < target_count ? i : 0]);
    } else if (is_place(target)) {
      store(target, span, targets_[i]);
    }
  }
  if (first_waits) post(step, step.targets[0], span, targets_[0]);
}

// The result is made once in each form that a target needs, and copied to the other targets. No
// plan with a precision has loans.
[[gnu::noinline]] inline void PlanExecutor::convert(const Step& step, const Span& span) {
  const std::size_t count = step.sources.size();
  make_room(is_quantized_, count);
  for (std::size_t i = 0; i < count; ++i) {
    const Operand& source = step.sources[i];
    sources_[i] = source.receiver ? source.receiver->payload() : load(source, span, i);
    is_quantized_[i] = source.quantized;
  }
  const bool passes_on = count == 1 && !step.quantizes;
  std::byte *plain = nullptr, *quantized = nullptr;
  for (const Operand& target : step.targets) {
    std::byte*& memory = target.quantized ? quantized : plain;
    if (memory || (target.quantized && passes_on)) continue;
    if (!target.sender) {
      memory = address(target, span);
    } else if (step.targets.size() == 1) {
      memory = target.sender->reserve(plan_->protocol, header_of(target, span).length);
    }
  }
  if (!plain && !std::ranges::all_of(step.targets, &Operand::quantized)) plain = spare_room(count);
  if (!quantized && step.quantizes) quantized = spare_room(count + 1);
  if (plain || quantized) {
    const Codec& codec = *request_->codec;
    const bool averages = request_->call.op == static_cast<int>(Operator::avg);
    codec.convert({sources_.data(), is_quantized_.data(), count, quantized, plain,
                   span.length / codec.plain_bytes, averages ? step.divisor : 1});
  }
  for (const Operand& target : step.targets) {
    const std::byte* data = !target.quantized ? plain : passes_on ? sources_[0] : quantized;
    if (target.sender) {
      post(step, target, span, data);
    } else {
      store(target, {span.offset, 0, target.quantized ? span.quantized_length : span.length}, data);
    }
  }
}

// Senders without memory of their own are a step's last targets, so its places are written by now.
// With dynamic counts, a receiver must see a whole message to learn where the next belongs.
inline void PlanExecutor::post(const Step& step, const Operand& target, const Span& span,
                               const std::byte* data) {
  if (step.stable && !target.sender->has_own_memory && !routing_) [[unlikely]] {
    if (const std::byte* place = address(*step.stable, span)) {
      return target.sender->post_stable(plan_->protocol, header_of(target, span), place);
    }
  }
  target.sender->post(plan_->protocol, header_of(target, span), data, target.more || is_follower_);
}

}  // namespace plait
