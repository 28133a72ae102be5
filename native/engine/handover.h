// Decides whether to wake the progress thread for the calls that a caller leaves unfinished.
//
// A wake-up costs both threads tens of microseconds, and is wasted if the caller comes straight
// back to wait. Without one, the thread finds the calls at its next tick, which is late if the
// caller has gone to compute. So this tries without, and backs off whenever the caller stays away.
#pragma once

#include <algorithm>
#include <utility>

#include "system/clock.h"

namespace plait {

class Handover {
 public:
  // Whether this one is to go without a wake-up.
  bool is_deferred() {
    if (wakeups_left_ == 0) return true;
    --wakeups_left_;
    return false;
  }

  // The clock is not free, so while all is well only some are timed.
  void note_deferral() {
    if (backoff_ || ++deferrals_ % kTimedOneIn == 0) deferred_at_ = Clock::now();
  }

  // The caller is back, to issue a call or to wait.
  void note_return() {
    if (deferred_at_ == Time{}) return;
    if (Clock::now() - std::exchange(deferred_at_, {}) < kPrompt) {
      backoff_ = backoff_ * 7 / 8;
    } else {
      wakeups_left_ = backoff_;  // None at first, since any thread may be held up once.
      backoff_ = std::min(2 * backoff_ + 2, kLongestBackoff);
    }
  }

 private:
  static constexpr Duration kPrompt = 50us;
  static constexpr unsigned kLongestBackoff = 256;
  static constexpr unsigned kTimedOneIn = 7;  // A prime, so as not to keep step with a loop.

  Time deferred_at_;
  unsigned deferrals_ = 0, backoff_ = 0, wakeups_left_ = 0;
};

}  // namespace plait
