#include "engine/plan_executor.h"

#include <algorithm>

#include "engine/plan_executor_bytes.h"
#include "transport/shm/heap.h"

namespace plait {

namespace {

const Blocks kEmpty;

}  // namespace

void PlanExecutor::start(Request& request) {
  request_ = &request;
  routing_ = request.routing.get();
  begin(*request.call.plan, request.blocks);
  barriers_left_ = plan_->closing_barrier ? 2 : 0;
  if (routing_) [[unlikely]] {
    slices_ = slices_of(routing_->begin(request));
    non_temporal_ = same_view_ = false;
    return;
  }
  non_temporal_ =
      request.output.bytes >= non_temporal_from_ && !plan_->reads_output && !plan_->reduces;
  separate_arrays();
}

inline void PlanExecutor::begin(const Plan& plan, const Blocks& blocks) {
  plan_ = &plan;
  blocks_ = &blocks;
  chunk_bytes_ = chunk_of(blocks.longest, plan_->parts);
  room_ = std::min(chunk_bytes_, plan_->slice_bytes);
  slices_ = chunk_bytes_ == room_ ? 1 : (chunk_bytes_ + room_ - 1) / room_;
  // A last slice of a few bytes would cost as much as the others. Ranks that know different
  // lengths must cut alike, though.
  if (slices_ > 1 && !plan_->is_alltoallv) room_ = chunk_of(chunk_bytes_, slices_);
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
void PlanExecutor::separate_arrays() {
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
void PlanExecutor::separate_lists() {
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

bool PlanExecutor::advance() {
  bool moved = false;
  Cursor* cursor = cursors_.data();
  for (const std::vector<Step>& lane : plan_->lanes) {
    Cursor& at = *cursor++;
    if (at.slice == slices_) continue;
    while (attempt(lane[at.step], at.slice)) {
      moved = true;
      if (++at.step < lane.size()) continue;
      at.step = 0;
      if (++at.slice == slices_) {
        --unfinished_;
      } else if (lane[0].action == Action::lend && loans_[lane[0].loan].ticket.message) {
        // Or the borrower would stand idle while this rank works on its other lanes. A loan that
        // ended at once is not hurried: the next is better staged in a buffer that was just read.
        // The verifier has made sure that a reclaim follows, so there is a second step.
        at.step = attempt(lane[0], at.slice);
      }
      break;
    }
  }
  if (barriers_left_ && unfinished_ == 0) [[unlikely]] {
    --barriers_left_;
    begin(*request_->call.plan->closing_barrier, kEmpty);
    return true;
  }
  if (routing_ && unfinished_ == 0) [[unlikely]] {
    std::exchange(routing_, nullptr)->finish(*request_);
  }
  return moved;
}

void PlanExecutor::find_blockers(std::vector<Endpoint*>& blockers) {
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

bool PlanExecutor::withdraw_loans() {
  bool any = false;
  for (const OpenLoan& loan : std::exchange(loans_, {})) {
    if (loan.exposed.empty()) continue;
    make_private(loan.exposed.data(), loan.exposed.size());
    any = true;
  }
  return any;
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

std::uint64_t PlanExecutor::slices_of(std::uint64_t block_bytes) const {
  const std::uint64_t chunk = chunk_of(block_bytes, plan_->parts);
  return chunk <= room_ ? 1 : (chunk + room_ - 1) / room_;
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

inline bool PlanExecutor::may_start(const Step& step, std::uint64_t slice) const {
  for (const auto& [lane, index, lag] : step.after) {
    const Cursor& other = cursors_[lane];
    if (other.slice + lag < slice || (other.slice + lag == slice && other.step <= index)) {
      return false;
    }
  }
  return true;
}

inline bool PlanExecutor::attempt(const Step& step, std::uint64_t slice) {
  if (!may_start(step, slice)) return false;
  if (step.sources.empty()) return true;
  if (routing_ && !hear(step)) return false;
  Span span = span_of(step, slice);
  if (plan_->is_alltoallv && slice > 0 && span.length == 0) return true;
  if (step.converts) [[unlikely]] {
    const Codec& codec = *request_->codec;
    const std::size_t elements = span.length / codec.plain_bytes;
    span.quantized_length = elements * codec.code_bytes +
                            (elements + kScaleBlock - 1) / kScaleBlock * codec.scale_bytes;
  }
  if (routing_) [[unlikely]] {
    span.extent = routing_->stated(step.side, step.block, span.extent);
    if (routing_->refuses() && step.sources[0].receiver) return discard(step, span);
  }
  switch (step.action) {
    case Action::move:
      return move(step, span);
    case Action::lend:
      return lend(step, span);
    default:
      return reclaim(step, span);
  }
}

// Returns whether the length of the step's block is known. Every block goes straight to its
// receiver, and always has a first slice, so a call cannot end before all have been heard of.
bool PlanExecutor::hear(const Step& step) {
  const Operand& source = step.sources[0];
  if (!source.receiver || routing_->has_heard(step.block)) return true;
  const Header* theirs = source.receiver->peek();
  if (!theirs) return false;
  const Header ours = header_of(source, {0, theirs->extent, theirs->length, theirs->length});
  if (!theirs->agrees(ours)) throw Disagreement{source.receiver->peer, *theirs, ours};
  const std::uint64_t slices = slices_of(routing_->hear(*request_, step.block, theirs->extent));
  if (slices > slices_) {
    slices_ = slices;
    unfinished_ = plan_->lanes.size();
  }
  return true;
}

bool PlanExecutor::discard(const Step& step, const Span& span) {
  const Operand& source = step.sources[0];
  if (!arrival(source, span)) return false;
  source.receiver->release();
  return true;
}

// The step may start, so its target is free for a payload that needs only to be copied there.
void PlanExecutor::announce(const Step& step, const Span& span) {
  const bool lands = step.sources.size() == 1 && is_place(step.targets[0]) && !step.converts;
  for (const Operand& source : step.sources) {
    if (!source.receiver) continue;
    source.receiver->expect(header_of(source, span),
                            lands ? address(step.targets[0], span) : nullptr);
  }
}

inline bool PlanExecutor::move(const Step& step, const Span& span) try {
  if (step.announces) [[unlikely]] {
    announce(step, span);
  }
  bool ready = true, borrows = false;
  for (const Operand& source : step.sources) {
    if (!source.receiver) continue;
    const Header* theirs = arrival(source, span);
    ready &= theirs != nullptr;
    borrows |= theirs && theirs->form >= Form::shared;
  }
  if (!ready) return false;
  for (const Operand& target : step.targets) {
    if (target.sender && !target.sender->ready(plan_->protocol)) return false;
  }
  if (span.length == 0) {
    for (const Operand& target : step.targets) {
      if (target.sender)
        target.sender->post(plan_->protocol, header_of(target, span), nullptr, target.more);
    }
  } else if (step.converts) [[unlikely]] {
    convert(step, span);
  } else if (step.sources.size() == 1) {
    copy(step, span, borrows);
  } else {
    reduce(step, span, borrows);
  }
  for (const Operand& source : step.sources) {
    if (source.receiver) source.receiver->release();
  }
  return true;
} catch (const LoanDeclined&) {
  return false;  // A step reads all its sources before it sends or releases anything.
}

bool PlanExecutor::lend(const Step& step, const Span& span) {
  Sender& sender = *step.targets[0].sender;
  if (!sender.ready(plan_->protocol)) return false;
  const Operand& source = step.sources[0];
  const bool wants_reply = step.targets.size() == 2;
  const Loan loan{load_for(sender, source, span),
                  address(source, span) != nullptr,
                  wants_reply,
                  shared_offset(source, span),
                  wants_reply ? shared_offset(step.targets[1], span) : 0,
                  wants_reply ? address(step.targets[1], span) : nullptr};
  auto& [ticket, exposed] = loans_[step.loan];
  ticket = sender.lend(header_of(step.targets[0], span), loan);
  if (wants_reply && !ticket.reply) exposed = {loan.reply, span.length};
  return true;
}

bool PlanExecutor::reclaim(const Step& step, const Span& span) {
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

}  // namespace plait
