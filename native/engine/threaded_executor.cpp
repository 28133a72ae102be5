#include "engine/threaded_executor.h"

#include <sched.h>

#include <algorithm>
#include <ranges>

namespace plait {

namespace {

// Point-to-point messages, the watchdog and an abort get their turn between rounds.
constexpr Duration kLongestRound = 1ms;

// A thread leaves a round once no group has moved for this long: about a peer's time for a slice.
constexpr Duration kStandstill = 100us;

}  // namespace

void ThreadedExecutor::start(Request& request) {
  const std::vector<std::vector<std::uint32_t>>& lanes = request.call.plan->groups;
  while (groups_.size() < lanes.size()) groups_.emplace_back(settings_);
  unfinished_.store(count_ = lanes.size(), std::memory_order_relaxed);
  for (std::size_t index = 0; index < count_; ++index) {
    groups_[index].executor.start(request);
    groups_[index].executor.keep_only(lanes[index]);
    groups_[index].is_taken.store(false, std::memory_order_relaxed);
  }
  is_moving_ = false;
}

// Workers are woken only once something moves. So they sleep while a peer is late, and the pass
// with which an asynchronous call is issued stays short. A round may miss a group, and the engine
// may sleep only if none can move.
bool ThreadedExecutor::advance() {
  is_moving_ = (is_moving_ && run_round()) || advance_alone();
  if (finished()) {
    footprint_ = 0;
    for (const Group& group : groups_) footprint_ += group.executor.footprint();
  }
  return is_moving_;
}

bool ThreadedExecutor::advance(Group& group) {
  if (!group.executor.advance()) return false;
  if (group.executor.finished()) {
    group.is_taken.store(true, std::memory_order_relaxed);
    unfinished_.fetch_sub(1, std::memory_order_relaxed);
  }
  return true;
}

bool ThreadedExecutor::advance_alone() {
  return std::ranges::any_of(groups_ | std::views::take(count_),
                             [&](Group& group) { return advance(group); });
}

bool ThreadedExecutor::run_round() {
  const Time start = Clock::now();
  round_ends_.store(start + kLongestRound, std::memory_order_relaxed);
  moved_at_.store(start, std::memory_order_relaxed);
  const std::size_t unfinished = unfinished_.load(std::memory_order_relaxed);
  settings_.workers->run(count_, [this](unsigned thread) { work(thread); });
  std::exception_ptr error;
  for (Group& group : groups_) {
    if (group.error) error = std::exchange(group.error, nullptr);
  }
  if (error) std::rethrow_exception(error);
  return moved_at_.load(std::memory_order_relaxed) != start ||
         unfinished_.load(std::memory_order_relaxed) != unfinished;
}

// A thread prefers the group of its own number, whose buffers are in its cache. It changes only to
// a group that nobody has, so one thread gets through all if no other comes.
void ThreadedExecutor::work(unsigned thread) {
  std::size_t index = thread;
  if (!take_next(index)) return;
  while (true) {
    Group& group = groups_[index];
    bool moved = false;
    try {
      moved = advance(group);
    } catch (...) {
      group.error = std::current_exception();
      round_ends_.store({}, std::memory_order_relaxed);
    }
    const Time now = Clock::now();
    if (moved) moved_at_.store(now, std::memory_order_relaxed);
    const bool leaves = now >= round_ends_.load(std::memory_order_relaxed) ||
                        now - moved_at_.load(std::memory_order_relaxed) >= kStandstill;
    if (group.executor.finished()) {
      if (leaves || !take_next(index)) return;
    } else if (leaves || (!moved && take_next(index))) {
      group.is_taken.store(false, std::memory_order_release);
      if (leaves) return;
    } else if (!moved) {
      sched_yield();
    }
  }
}

// Takes the first free group from `index` on, and sets `index` to it.
bool ThreadedExecutor::take_next(std::size_t& index) {
  for (std::size_t step = 0; step < count_; ++step) {
    std::atomic<bool>& is_taken = groups_[(index + step) % count_].is_taken;
    if (is_taken.load(std::memory_order_relaxed)) continue;
    if (is_taken.exchange(true, std::memory_order_acquire)) continue;
    index = (index + step) % count_;
    return true;
  }
  return false;
}

void ThreadedExecutor::find_blockers(std::vector<Endpoint*>& blockers) {
  for (Group& group : groups_ | std::views::take(count_)) group.executor.find_blockers(blockers);
}

bool ThreadedExecutor::withdraw_loans() {
  bool any = false;
  for (Group& group : groups_) any |= group.executor.withdraw_loans();
  return any;
}

}  // namespace plait
