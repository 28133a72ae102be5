// Runs a plan's groups of lanes on several threads, with a PlanExecutor for each group.
//
// Groups share nothing, so each connection carries the same messages as with one thread, and peers
// need not know. Threads work only within `advance`: whatever else the engine does, it does alone.
#pragma once

#include <atomic>
#include <deque>
#include <exception>

#include "engine/plan_executor.h"
#include "engine/workers.h"

namespace plait {

class ThreadedExecutor {
 public:
  explicit ThreadedExecutor(const Settings& settings) : settings_(settings) {}

  bool suits(const Request& request) const {
    return !request.call.plan->groups.empty() && !request.is_brief() && settings_.workers;
  }

  // As PlanExecutor's, but `advance` may go on for a millisecond while steps run.
  void start(Request&);
  bool advance();
  bool finished() const { return !unfinished_.load(std::memory_order_relaxed); }
  void find_blockers(std::vector<Endpoint*>&);
  bool withdraw_loans();
  std::size_t footprint() const { return footprint_; }
  void trim() { groups_.clear(), count_ = footprint_ = 0; }

 private:
  struct alignas(128) Group {
    explicit Group(const Settings& settings) : executor(settings) {}

    PlanExecutor executor;
    std::exception_ptr error;
    // Taken with acquire and given up with release, which hands over the group and its connections.
    // A finished group stays taken.
    alignas(128) std::atomic<bool> is_taken = false;
  };

  bool advance(Group&);
  bool advance_alone();
  bool run_round();
  void work(unsigned thread);
  bool take_next(std::size_t& index);

  const Settings settings_;
  std::deque<Group> groups_;
  std::size_t count_ = 0;  // Of those that the call has.
  std::size_t footprint_ = 0;
  bool is_moving_ = false;
  // These order nothing.
  std::atomic<std::size_t> unfinished_ = 0;  // Groups.
  std::atomic<Time> round_ends_, moved_at_;
};

}  // namespace plait
