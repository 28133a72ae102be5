// Runs a plan: each lane once for every slice, as far as it can go without waiting.
#pragma once

#include <span>
#include <vector>

#include "engine/opening.h"
#include "engine/ready_lanes.h"
#include "engine/request.h"
#include "engine/settings.h"

namespace plait {

// Thrown for a message that belongs to another call, before any of it is used.
struct Disagreement {
  int peer;
  Header theirs, ours;
};

class PlanExecutor {
 public:
  explicit PlanExecutor(const Settings& settings)
      : epoch_(settings.epoch), non_temporal_from_(settings.non_temporal_from) {}

  void start(Request&);

  // After `start`: leaves all lanes but these to other executors.
  void keep_only(std::span<const std::uint32_t> lanes);

  // Gives each lane one turn, of at most one slice and the next one's loan. Returns whether any
  // step ran.
  bool advance();

  // For Pipeline. The first takes the steps that `ahead` has taken, and lets their messages wait
  // for a flush. The second goes on with a follower's call.
  bool advance_behind(const PlanExecutor& ahead);
  void take_over(PlanExecutor& follower);
  const Request& request() const { return *request_; }

  // Whether the transports must be polled for it to learn of messages.
  bool needs_poll() const { return ready_lanes_.awaits_messages(); }

  bool finished() const { return unfinished_ == 0; }

  // Adds every end that a lane's next step is waiting on.
  void find_blockers(std::vector<Endpoint*>&);

  // For a plan that will never finish: a borrower that is late must not write to the caller's
  // array. Returns whether any loan was open for writing.
  bool withdraw_loans();

  // Between calls: see Footprint.
  std::size_t footprint() const {
    return scratch_.size() + spares_.size() + (opening_ ? opening_->footprint() : 0);
  }
  void trim() { scratch_ = {}, spares_ = {}, opening_.reset(); }

 private:
  struct OpenLoan {
    Ticket ticket;
    std::span<std::byte> exposed;  // What the borrower may write of a shared array.
  };

  struct Cursor {
    std::uint64_t slice;
    std::uint32_t step;
  };

  // The part of a chunk that a step moves in one slice.
  struct Span {
    std::uint64_t offset;  // Within the block.
    std::uint64_t extent;  // Of the block.
    std::uint32_t length;
    std::uint32_t quantized_length = 0;  // Only for a step that converts.
  };

  void begin(const Plan&, const Blocks&);
  void start_opening();
  void end_opening();
  void separate_arrays();
  void separate_lists();
  Span span_of(const Step&, std::uint64_t slice) const;
  std::uint64_t chunk_of(std::uint64_t block_bytes, std::uint64_t parts) const;
  std::uint64_t slices_of(std::uint64_t block_bytes) const;
  Header header_of(const Operand&, const Span&) const;
  const Header* arrival(const Operand& source, const Span&) const;
  bool take_turn(const std::vector<Step>& lane, Cursor&);
  bool advance_ready_lanes();
  const Dependency* find_unmet(const Step&, std::uint64_t slice) const;
  bool may_start(const Step& step, std::uint64_t slice) const { return !find_unmet(step, slice); }
  bool attempt(const Step&, std::uint64_t slice);
  bool hear(const Step&);
  bool discard(const Step&, const Span&);
  void announce(const Step&, const Span&, std::byte* landing);
  bool is_ready(const Step&, const Span&, bool& borrows);
  bool move(const Step&, const Span&);
  void copy(const Step&, const Span&, bool borrows);
  void reduce(const Step&, const Span&, bool borrows);
  void convert(const Step&, const Span&);
  void post(const Step&, const Operand& target, const Span&, const std::byte* data);
  bool lend(const Step&, const Span&);
  bool reclaim(const Step&, const Span&);

  // In plan_executor_joined.cpp.
  bool move_joined(std::span<const Step>, std::uint64_t slice);
  void move_chunk(const Step&, const Span&, std::size_t offset, std::byte* packed);
  std::byte* joined_address(std::span<const Step>, std::vector<Operand> Step::* side) const;

  const Array& array_of(const Operand& place) const;
  std::uint64_t offset_of(const Operand& place, const Span&) const;
  std::uint64_t shared_offset(const Operand& place, const Span&) const;
  std::byte* address(const Operand& place, const Span&) const;
  const std::byte* load(const Operand& place, const Span&, unsigned spare);
  const std::byte* load_for(Sender&, const Operand& place, const Span&, bool wants_reply = false);
  void store(const Operand& place, const Span&, const std::byte* data);
  std::byte* spare_room(unsigned index);

  const std::uint16_t epoch_;
  const std::size_t non_temporal_from_;
  Request* request_ = nullptr;
  const Plan* plan_ = nullptr;
  const Blocks* blocks_ = nullptr;
  Routing* routing_ = nullptr;
  unsigned barriers_left_ = 0;
  std::unique_ptr<Opening> opening_;
  bool is_opening_ = false;
  std::uint64_t shortest_block_ = 0;  // Shorter ones have travelled in the opening.
  std::uint64_t slices_ = 0;
  std::uint64_t chunk_bytes_ = 0;  // Of the longest chunk.
  std::uint64_t room_ = 0;         // For the longest slice.
  std::size_t unfinished_ = 0;     // Lanes.
  bool same_view_ = false;
  bool is_follower_ = false;
  bool non_temporal_ = false;  // Copies to the output use non-temporal stores.
  std::vector<Cursor> cursors_;
  ReadyLanes ready_lanes_;
  std::vector<Span> spans_;  // For a step of several chunks.
  std::vector<OpenLoan> loans_;
  std::vector<const std::byte*> sources_;
  std::vector<std::byte*> targets_;
  std::vector<std::uint8_t> is_quantized_;  // Beside `sources_`.
  Buffer scratch_, spares_;
};

}  // namespace plait
