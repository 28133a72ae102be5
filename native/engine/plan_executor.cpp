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
  shortest_block_ = 0;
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
  if (plan_->opening) [[unlikely]] {
    start_opening();
  }
}

void PlanExecutor::keep_only(std::span<const std::uint32_t> lanes) {
  std::fill_n(cursors_.begin(), plan_->lanes.size(), Cursor{slices_, 0});
  for (const std::uint32_t lane : lanes) cursors_[lane] = {0, 0};
  unfinished_ = lanes.size();
}

void PlanExecutor::start_opening() {
  if (!opening_) opening_ = std::make_unique<Opening>();
  request_ = &opening_->pack(*request_);
  is_opening_ = true;
  non_temporal_ = false;
  begin(*plan_->opening, request_->blocks);
}

void PlanExecutor::end_opening() {
  is_opening_ = false;
  request_ = &opening_->call();
  if (const std::optional<Opening::Mismatch> found = opening_->unpack()) {
    const Operand wire{Where::wire, 0, 0};
    throw Disagreement{found->peer, header_of(wire, {0, found->theirs, 0}),
                       header_of(wire, {0, found->ours, 0})};
  }
  shortest_block_ = opening_->longest_block() + 1;
  begin(*request_->call.plan, request_->blocks);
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
  if (plan_->tracks_ready_lanes) [[unlikely]] {
    ready_lanes_.start(unfinished_);
  }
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

[[gnu::always_inline]] inline bool PlanExecutor::take_turn(const std::vector<Step>& lane,
                                                           Cursor& at) {
  if (at.slice == slices_) return false;
  bool moved = false;
  while (attempt(lane[at.step], at.slice)) {
    moved = true;
    if ((at.step += lane[at.step].chunks) < lane.size()) continue;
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
  return moved;
}

[[gnu::noinline]] bool PlanExecutor::advance_ready_lanes() {
  bool moved = false;
  const std::uint64_t slices = slices_;
  for (const std::uint32_t lane : ready_lanes_.take()) {
    Cursor& at = cursors_[lane];
    const std::uint64_t slice = at.slice;
    if (take_turn(plan_->lanes[lane], at)) {
      moved = true;
      ready_lanes_.note_move(lane);
    }
    if (at.slice == slices_) continue;
    const Step& step = plan_->lanes[lane][at.step];
    if (const Dependency* unmet = find_unmet(step, at.slice)) {
      ready_lanes_.await_lane(lane, unmet->lane);
    } else if (at.slice != slice || !ready_lanes_.await_message(lane, step)) {
      ready_lanes_.keep(lane);
    }
  }
  // A block of a dynamic length has given finished lanes more to do.
  if (slices_ != slices) ready_lanes_.start(plan_->lanes.size());
  return moved;
}

bool PlanExecutor::advance() {
  bool moved = false;
  if (plan_->tracks_ready_lanes) [[unlikely]] {
    moved = advance_ready_lanes();
  } else {
    Cursor* cursor = cursors_.data();
    for (const std::vector<Step>& lane : plan_->lanes) moved |= take_turn(lane, *cursor++);
  }
  if (is_opening_ && unfinished_ == 0) [[unlikely]] {
    end_opening();
    return true;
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

// Both calls have one slice.
bool PlanExecutor::advance_behind(const PlanExecutor& ahead) {
  is_follower_ = true;
  bool moved = false;
  try {
    for (std::size_t index = 0; unfinished_ && index < plan_->lanes.size(); ++index) {
      const std::vector<Step>& lane = plan_->lanes[index];
      const Cursor limit = ahead.cursors_[index];
      Cursor& at = cursors_[index];
      while (!at.slice && (limit.slice || at.step < limit.step) && attempt(lane[at.step], 0)) {
        moved = true;
        if ((at.step += lane[at.step].chunks) < lane.size()) continue;
        at = {1, 0};
        --unfinished_;
      }
    }
  } catch (const Disagreement&) {
    // The earlier calls may be in order. This one finds it again when its turn comes.
  }
  return moved;
}

void PlanExecutor::take_over(PlanExecutor& follower) {
  request_ = follower.request_;
  begin(*follower.plan_, request_->blocks);
  same_view_ = follower.same_view_;
  non_temporal_ = follower.non_temporal_;
  unfinished_ = follower.unfinished_;
  std::swap(cursors_, follower.cursors_);
  std::swap(scratch_, follower.scratch_);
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

std::uint64_t PlanExecutor::slices_of(std::uint64_t block_bytes) const {
  const std::uint64_t chunk = chunk_of(block_bytes, plan_->parts);
  return chunk <= room_ ? 1 : (chunk + room_ - 1) / room_;
}

inline const Dependency* PlanExecutor::find_unmet(const Step& step, std::uint64_t slice) const {
  for (const Dependency& dependency : step.after) {
    const auto& [lane, index, lag] = dependency;
    const Cursor& other = cursors_[lane];
    if (other.slice + lag < slice || (other.slice + lag == slice && other.step <= index)) {
      return &dependency;
    }
  }
  return nullptr;
}

inline bool PlanExecutor::attempt(const Step& step, std::uint64_t slice) {
  if (!may_start(step, slice)) return false;
  if (step.sources.empty()) return true;
  if (step.chunks > 1) [[unlikely]] {
    return move_joined({&step, step.chunks}, slice);
  }
  if (routing_ && !hear(step)) return false;
  Span span = span_of(step, slice);
  if (plan_->is_alltoallv && ((slice > 0 && span.length == 0) || span.extent < shortest_block_)) {
    return true;
  }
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

inline bool PlanExecutor::move(const Step& step, const Span& span) try {
  if (step.announces) [[unlikely]] {
    const bool lands = step.sources.size() == 1 && is_place(step.targets[0]) && !step.converts;
    announce(step, span, lands ? address(step.targets[0], span) : nullptr);
  }
  bool borrows = false;
  if (!is_ready(step, span, borrows)) return false;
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
  const Loan loan{load_for(sender, source, span, wants_reply),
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
