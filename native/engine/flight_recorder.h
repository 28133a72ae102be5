// The flight recorder: a rank's latest calls, all collectives that it has not finished, and the
// call that stands still.
#pragma once

#include <algorithm>
#include <atomic>
#include <vector>

#include "control/frames.h"
#include "engine/request.h"

namespace plait {

// A send or a receive, as its caller made it.
struct P2pCall {
  std::uint64_t bytes;
  const ElementType* type;
  int peer;
  std::uint64_t tag;
  bool any_tag, sends, probes;
  std::uint64_t after = 0;  // The latest collective then.
};

inline P2pCall p2p_call_of(const Request& request) {
  return {std::max(request.input.bytes, request.output.bytes),
          request.call.type,
          request.peer,
          request.tag,
          request.any_tag,
          request.kind == Request::Kind::send,
          request.probe != Request::Probe::none};
}

std::string describe(const P2pCall&);
std::string describe_tag(const P2pCall&);

class FlightRecorder {
 public:
  explicit FlightRecorder(std::uint64_t first)
      : finished(first - 1), issued_(first - 1), oldest_(first), calls_(kFirstRoom) {}

  // Returns the call's number.
  std::uint64_t add(const Call& call) {
    const std::uint64_t done = finished.load(std::memory_order_relaxed);
    if (issued_ - done + std::min(done + 1 - oldest_, kFinishedKept) >= calls_.size()) grow();
    calls_[++issued_ & (calls_.size() - 1)] = call;
    return issued_;
  }

  void keep(std::size_t calls) {
    while (calls_.size() < calls) grow();
  }

  void add_p2p(const Request& request) {
    if (p2p_calls_.size() < kFinishedKept) p2p_calls_.emplace_back();
    (p2p_calls_[p2p_count_++ % kFinishedKept] = p2p_call_of(request)).after = issued_;
  }

  std::uint64_t issued() const { return issued_; }
  std::uint64_t calls() const { return issued_ + p2p_count_; }
  Record record(std::uint64_t sequence) const;
  RankStatus status() const;

  // The oldest first.
  std::vector<std::string> history(std::size_t max_calls) const;

  // Only the progress engine changes which request stands still, so it may ask without a lock.
  const Request* still() const { return still_; }
  // Returns whether the wait is a new one.
  bool note_wait(const Request*, Time since = {}, std::vector<int> blockers = {});

  // True once for each wait that has lasted long enough for a warning.
  bool claim_warning(bool first_rank);

  std::atomic<std::uint64_t> finished;  // The progress engine sets this without a lock.

 private:
  static constexpr std::size_t kFinishedKept = 128, kFirstRoom = 8;  // Powers of two.

  struct Wait {
    std::string call;
    std::vector<int> blockers;
    Time since;
    Duration timeout;
    double warned;
  };

  std::string name_of(std::uint64_t sequence) const;

  std::uint64_t oldest() const {
    return issued_ + 1 - oldest_ > calls_.size() ? issued_ + 1 - calls_.size() : oldest_;
  }

  void grow();

  std::uint64_t issued_, oldest_, p2p_count_ = 0;
  std::vector<Call> calls_;
  const Request* still_ = nullptr;
  std::vector<P2pCall> p2p_calls_;
  Wait wait_{};
};

}  // namespace plait
