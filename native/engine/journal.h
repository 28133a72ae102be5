// A rank's latest collectives, and all that it has not finished, for its peers to ask about.
#pragma once

#include <atomic>
#include <vector>

#include "engine/call.h"

namespace plait {

class Journal {
 public:
  explicit Journal(std::uint64_t first)
      : finished(first - 1), issued_(first - 1), oldest_(first), calls_(2 * kFinishedKept) {}

  // Returns the call's number.
  std::uint64_t add(const Call& call) {
    if (issued_ - finished.load(std::memory_order_relaxed) + kFinishedKept >= calls_.size()) grow();
    at(calls_, ++issued_) = call;
    return issued_;
  }

  const Call* find(std::uint64_t sequence) {
    const bool kept = sequence >= oldest() && sequence <= issued_;
    return kept ? &at(calls_, sequence) : nullptr;
  }

  std::uint64_t issued() const { return issued_; }

  std::atomic<std::uint64_t> finished;  // The driver sets this without the engine's mutex.

 private:
  static constexpr std::size_t kFinishedKept = 128;  // A power of two.

  static Call& at(std::vector<Call>& ring, std::uint64_t sequence) {
    return ring[sequence & (ring.size() - 1)];
  }

  std::uint64_t oldest() const {
    return issued_ + 1 - oldest_ > calls_.size() ? issued_ + 1 - calls_.size() : oldest_;
  }

  [[gnu::noinline]] void grow() {
    std::vector<Call> larger(2 * calls_.size());
    oldest_ = oldest();
    for (auto sequence = oldest_; sequence <= issued_; ++sequence) {
      at(larger, sequence) = at(calls_, sequence);
    }
    calls_ = std::move(larger);
  }

  std::uint64_t issued_, oldest_;
  std::vector<Call> calls_;
};

}  // namespace plait
