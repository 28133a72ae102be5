#include "engine/runner.h"

#include <algorithm>
#include <cstring>

#include "transport/heap.h"

namespace plait {

namespace {

// An output this long has left the cache by the time that its caller reads it.
constexpr std::uint64_t kStreamFrom = 16 << 20;

const Blocks kEmpty;

// Chunks are whole cache lines, which also keeps every element that can be reduced in one piece.
std::uint64_t chunk_bytes(std::uint64_t block_bytes, std::uint64_t parts) {
  const std::uint64_t share = parts == 1 ? block_bytes : (block_bytes + parts - 1) / parts;
  return (share + 63) & ~std::uint64_t{63};
}

bool is_place(const Operand& operand) { return operand.where <= Where::scratch; }

void vouch(const Step& step) {
  for (const Operand& source : step.sources) {
    if (source.receiver) source.receiver->vouch();
  }
}

template <typename T>
void make_room(std::vector<T>& items, std::size_t count) {
  if (items.size() < count) [[unlikely]] {
    items.resize(count);
  }
}

}  // namespace

void Runner::start(Request& request) {
  request_ = &request;
  begin(*request.call.plan, request.blocks);
  seals_left_ = plan_->seal ? 2 : 0;
  streams_ = request.output.bytes >= kStreamFrom && !plan_->reads_output && !plan_->reduces;
  separate_arrays();
}

inline void Runner::begin(const Plan& plan, const Blocks& blocks) {
  plan_ = &plan;
  blocks_ = &blocks;
  chunk_bytes_ = chunk_bytes(blocks.longest, plan_->parts);
  room_ = std::min(chunk_bytes_, plan_->slice_bytes);
  slices_ = chunk_bytes_ == room_ ? 1 : (chunk_bytes_ + room_ - 1) / room_;
  // A last slice of a few bytes would cost as much as the others. Ranks that know different
  // lengths must cut alike, though.
  if (slices_ > 1 && !plan_->private_lengths) room_ = chunk_bytes(chunk_bytes_, slices_);
  unfinished_ = plan_->lanes.size();
  make_room(cursors_, unfinished_);
  make_room(loans_, plan_->loans);
  make_room(sources_, plan_->widest_step);
  make_room(targets_, plan_->widest_step);
  for (std::size_t lane = 0; lane < unfinished_; ++lane) cursors_[lane] = {0, 0};
  scratch_.at_least(plan_->scratch_chunks * room_);
}

// The verifier has proved the plan for arrays that are apart, and perhaps for one overlay. Any
// other overlap needs a copy of the input.
void Runner::separate_arrays() {
  Array &input = request_->input, &output = request_->output;
  same_view_ = false;
  if (!request_->lists[0].empty() || !request_->lists[1].empty()) [[unlikely]] {
    return separate_lists();
  }
  if (plan_->overlay) {
    const Blocks& blocks = request_->blocks;
    const auto [from, to] = *plan_->overlay;
    if (input.flat && output.flat) {
      if (input.data + blocks.start(0, from) == output.data + blocks.start(1, to)) return;
    } else if (blocks.start(0, from) == blocks.start(1, to) && input.same_view(output)) {
      same_view_ = true;
      return;
    }
  }
  if (input.overlaps(output)) request_->copy_input();
}

// Opposite a list is another list or a single block, so an array's position is its block's.
void Runner::separate_lists() {
  const std::span<const Array> inputs = request_->arrays(0), outputs = request_->arrays(1);
  for (std::uint32_t from = 0; from < inputs.size(); ++from) {
    for (std::uint32_t to = 0; to < outputs.size(); ++to) {
      const Array &input = inputs[from], &output = outputs[to];
      const bool is_overlay = plan_->overlay == std::pair(from, to) && input.flat && output.flat &&
                              input.data == output.data;
      if (!is_overlay && input.overlaps(output)) return request_->copy_input();
    }
  }
}

bool Runner::advance() {
  bool moved = false;
  Cursor* cursor = cursors_.data();
  for (const std::vector<Step>& lane : plan_->lanes) {
    Cursor& at = *cursor++;
    if (at.slice == slices_) continue;
    while (attempt(lane[at.step], at.slice)) {
      moved = true;
      if (++at.step < lane.size()) continue;
      at.step = 0;
      if (++at.slice == slices_) --unfinished_;
      break;
    }
  }
  if (seals_left_ && unfinished_ == 0) [[unlikely]] {
    --seals_left_;
    begin(*request_->call.plan->seal, kEmpty);
    return true;
  }
  return moved;
}

void Runner::find_blockers(std::vector<Endpoint*>& blockers) {
  for (std::size_t lane = 0; lane < plan_->lanes.size(); ++lane) {
    const auto [slice, index] = cursors_[lane];
    const Step& step = plan_->lanes[lane][index];
    if (slice == slices_ || !may_start(step, slice)) continue;
    if (step.action == Action::reclaim) {
      Sender* sender = step.sources[0].sender;
      if (!sender->returned(loans_[step.loan].ticket)) blockers.push_back(sender);
      continue;
    }
    for (const Operand& source : step.sources) {
      if (source.receiver && !source.receiver->peek()) blockers.push_back(source.receiver);
    }
    for (const Operand& target : step.targets) {
      if (target.sender && !target.sender->ready(plan_->protocol))
        blockers.push_back(target.sender);
    }
  }
}

void Runner::withdraw_loans() {
  for (const OpenLoan& loan : std::exchange(loans_, {})) {
    if (!loan.exposed.empty()) make_private(loan.exposed.data(), loan.exposed.size());
  }
}

inline Runner::Span Runner::span_of(const Step& step, std::uint64_t slice) const {
  const Blocks& blocks = *blocks_;
  const std::uint64_t block = blocks.length(step.side, step.block);
  const std::uint64_t chunk = blocks.uneven() ? chunk_bytes(block, plan_->parts) : chunk_bytes_;
  const std::uint64_t start = std::min(block, step.part * chunk);
  const std::uint64_t extent = std::min(chunk, block - start);
  const std::uint64_t done = std::min(extent, slice * room_);
  return {start + done, extent, static_cast<std::uint32_t>(std::min(room_, extent - done))};
}

inline Header Runner::header_of(const Span& span) const {
  return {request_->call.digest, request_->sequence, span.extent, span.length, epoch_, {}, 0};
}

inline bool Runner::may_start(const Step& step, std::uint64_t slice) const {
  for (const auto& [lane, index, lag] : step.after) {
    const Cursor& other = cursors_[lane];
    if (other.slice + lag < slice || (other.slice + lag == slice && other.step <= index)) {
      return false;
    }
  }
  return true;
}

inline bool Runner::attempt(const Step& step, std::uint64_t slice) {
  if (!may_start(step, slice)) return false;
  if (step.sources.empty()) return true;
  const Span span = span_of(step, slice);
  if (plan_->private_lengths && slice > 0 && span.length == 0) return true;
  switch (step.action) {
    case Action::move:
      return move(step, span);
    case Action::lend:
      return lend(step, span);
    default:
      return reclaim(step, span);
  }
}

// The step may start, so its target is free for a payload that needs only to be copied there.
void Runner::announce(const Step& step, const Span& span) {
  const bool lands = step.sources.size() == 1 && is_place(step.targets[0]);
  for (const Operand& source : step.sources) {
    if (!source.receiver) continue;
    source.receiver->expect(header_of(span), lands ? address(step.targets[0], span) : nullptr);
  }
}

inline bool Runner::move(const Step& step, const Span& span) {
  if (step.announces) [[unlikely]] {
    announce(step, span);
  }
  bool ready = true, borrows = false;
  for (const Operand& source : step.sources) {
    if (!source.receiver) continue;
    const Header* theirs = source.receiver->peek();
    if (!theirs) {
      ready = false;
    } else if (!theirs->agrees(header_of(span))) [[unlikely]] {
      throw Disagreement{source.receiver->peer, *theirs, header_of(span)};
    } else {
      borrows |= theirs->form >= Form::shared;
    }
  }
  if (!ready) return false;
  for (const Operand& target : step.targets) {
    if (target.sender && !target.sender->ready(plan_->protocol)) return false;
  }
  if (span.length == 0) {
    for (const Operand& target : step.targets) {
      if (target.sender)
        target.sender->post(plan_->protocol, header_of(span), nullptr, target.more);
    }
  } else if (step.sources.size() == 1) {
    copy(step, span, borrows);
  } else {
    reduce(step, span, borrows);
  }
  for (const Operand& source : step.sources) {
    if (source.receiver) source.receiver->release();
  }
  return true;
}

inline void Runner::copy(const Step& step, const Span& span, bool borrows) {
  const Operand& source = step.sources[0];
  if (source.receiver && step.targets.size() == 1 && is_place(step.targets[0])) {
    if (std::byte* target = address(step.targets[0], span)) {
      if (streams_ && step.targets[0].where == Where::output) {
        source.receiver->stream_to(target, span.length);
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
  } else {
    data = source.receiver ? source.receiver->payload() : load(source, span, 0);
  }
  for (const Operand& target : step.targets) {
    if (target.sender) {
      post(step, target, span, data);
    } else if (target.where == Where::back) {
      std::memmove(target.receiver->reply(), data, span.length);
    } else if (!(same_view_ && source.where == Where::input && target.where == Where::output)) {
      store(target, span, data);
    }
  }
}

inline void Runner::reduce(const Step& step, const Span& span, bool borrows) {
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
  for (std::size_t i = 0; i < step.targets.size(); ++i) {
    const Operand& target = step.targets[i];
    if (target.sender) {
      post(step, target, span, targets_[i < target_count ? i : 0]);
    } else if (is_place(target)) {
      store(target, span, targets_[i]);
    }
  }
}

// Senders without memory of their own are a step's last targets, so its places are written by now.
inline void Runner::post(const Step& step, const Operand& target, const Span& span,
                         const std::byte* data) {
  if (step.lasting && !target.sender->has_own_memory) [[unlikely]] {
    if (const std::byte* place = address(*step.lasting, span)) {
      return target.sender->post_lasting(plan_->protocol, header_of(span), place);
    }
  }
  target.sender->post(plan_->protocol, header_of(span), data, target.more);
}

bool Runner::lend(const Step& step, const Span& span) {
  Sender& sender = *step.targets[0].sender;
  if (!sender.ready(plan_->protocol)) return false;
  const Operand& source = step.sources[0];
  const bool wants_reply = step.targets.size() == 2;
  const Loan loan{load(source, span, 0), address(source, span) != nullptr, wants_reply,
                  shared_offset(source, span),
                  wants_reply ? shared_offset(step.targets[1], span) : 0};
  auto& [ticket, exposed] = loans_[step.loan];
  ticket = sender.lend(header_of(span), loan);
  if (wants_reply && !ticket.reply) exposed = {address(step.targets[1], span), span.length};
  return true;
}

bool Runner::reclaim(const Step& step, const Span& span) {
  Sender& sender = *step.sources[0].sender;
  auto& [ticket, exposed] = loans_[step.loan];
  if (!sender.returned(ticket)) return false;
  exposed = {};
  if (ticket.reply) {
    if (span.length) store(step.targets[0], span, ticket.reply);
    sender.reclaim(ticket);
  }
  return true;
}

inline const Array& Runner::array_of(const Operand& place) const {
  const bool side = place.where == Where::output;
  if (!request_->lists[side].empty()) return request_->lists[side][place.index];
  return side ? request_->output : request_->input;
}

inline std::uint64_t Runner::offset_of(const Operand& place, const Span& span) const {
  const bool side = place.where == Where::output;
  if (!request_->lists[side].empty()) return span.offset;
  return request_->blocks.start(side, place.index) + span.offset;
}

inline std::uint64_t Runner::shared_offset(const Operand& place, const Span& span) const {
  if (place.where == Where::scratch || !array_of(place).shared) return 0;
  return array_of(place).shared + offset_of(place, span);
}

// Null for a place in an array that is not flat.
inline std::byte* Runner::address(const Operand& place, const Span& span) const {
  if (place.where == Where::scratch) return scratch_.data() + place.index * room_;
  const Array& array = array_of(place);
  return array.flat ? array.data + offset_of(place, span) : nullptr;
}

inline const std::byte* Runner::load(const Operand& place, const Span& span, unsigned spare) {
  if (const std::byte* data = address(place, span)) return data;
  std::byte* packed = spare_room(spare);
  if (span.length) array_of(place).gather(offset_of(place, span), span.length, packed);
  return packed;
}

inline void Runner::store(const Operand& place, const Span& span, const std::byte* data) {
  std::byte* target = address(place, span);
  if (!target) {
    array_of(place).scatter(offset_of(place, span), span.length, data);
  } else if (target != data) {
    (streams_ && place.where == Where::output ? stream_bytes : copy_bytes)(target, data,
                                                                           span.length);
  }
}

std::byte* Runner::spare_room(unsigned index) {
  return spares_.at_least(plan_->widest_step * room_) + index * room_;
}

}  // namespace plait
