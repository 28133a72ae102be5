// Fills a staging buffer with ordinary or with non-temporal stores, whichever have lately been
// faster.
//
// Between cores that share no cache, taking a buffer's lines back from its reader is slow: on an
// AMD EPYC, 64 MiB took 17 ms that way and 6 ms through memory. Between cores that share one, the
// cache wins. A virtual machine's cores move from one case to the other, so this keeps measuring.
#pragma once

#include <algorithm>
#include <limits>

#include "kernels/copy.h"
#include "system/clock.h"
#include "transport/shm/fifo.h"

namespace plait {

class Stager {
 public:
  static constexpr std::size_t kWorthFrom = 8 * 1024;

  // `fill` writes `bytes` to one buffer with the copier that it is given.
  template <typename Fill>
  void run(std::size_t bytes, Fill fill) {
    const Time start = Clock::now();
    if (start >= next_trial_ && copies_ == 2 * kSamples) {
      copies_ = 0;
      best_[0] = best_[1] = std::numeric_limits<double>::infinity();
    }
    // A trial takes some copies the usual way, and then some the other.
    const bool in_trial = copies_ < 2 * kSamples;
    const bool non_temporal = non_temporal_ != (in_trial && copies_ >= kSamples);
    fill(non_temporal ? copy_non_temporal : copy_bytes);
    if (!in_trial) return;
    const Time end = Clock::now();
    if (copies_ % kSamples >= kUnsettled) {
      best_[non_temporal] =
          std::min(best_[non_temporal], static_cast<double>((end - start).count()) / bytes);
    }
    if (++copies_ < 2 * kSamples) return;
    non_temporal_ = best_[1] * kReadersShare < best_[0];
    next_trial_ = end + kBetweenTrials;
  }

 private:
  // The first copy into each buffer finds its lines wherever the other way, or the caller's own
  // work, has left them. Counting those chose the slower way, which cost up to half of the speed.
  static constexpr unsigned kUnsettled = kBuffers, kSamples = kUnsettled + 3;
  static constexpr Duration kBetweenTrials = 25ms;
  static constexpr double kReadersShare = 1.4;  // Non-temporal stores slow the reader too.

  bool non_temporal_ = false;
  unsigned copies_ = 2 * kSamples;  // Of the latest trial.
  double best_[2];                  // Its shortest time for a byte: ordinary, non-temporal.
  Time next_trial_;
};

}  // namespace plait
