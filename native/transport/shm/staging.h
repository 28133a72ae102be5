// The staging buffers of two ranks on one channel, as one of them sees them.
//
// Each rank owns half of them at any time, and fills only its own. A core that has just read a
// buffer has its cache lines, so it writes that one up to twice as fast as any other. Where both
// ranks send, a receiver therefore keeps the buffer that it has read, and hands back another.
#pragma once

#include <limits>

#include "transport/shm/segment.h"

namespace plait {

class Staging {
 public:
  static constexpr std::uint64_t kHeld = std::numeric_limits<std::uint64_t>::max();

  Staging(int rank, int peer, unsigned channel, const Segment& own, const Segment& theirs)
      : outward_(theirs.map_inbox(peer, rank, channel)),
        inward_(own.map_inbox(rank, peer, channel)),
        buffer_bytes_(own.layout.buffer_bytes) {
    const unsigned first = rank < peer ? 0 : kBuffers;
    halves_[first / kBuffers] = outward_.data() + kFirstBuffer;
    halves_[1 - first / kBuffers] = inward_.data() + kFirstBuffer;
    for (unsigned place = 0; place < kBuffers; ++place) owned_[place].number = first + place;
  }

  Inbox& outward() const { return *reinterpret_cast<Inbox*>(outward_.data()); }
  Inbox& inward() const { return *reinterpret_cast<Inbox*>(inward_.data()); }

  std::byte* buffer(unsigned number) const {
    return halves_[number / kBuffers % 2] + number % kBuffers * buffer_bytes_;
  }

  // For a declined loan, since all the others may hold messages that wait behind it.
  std::byte* spare_buffer(Inbox& inbox) const {
    return reinterpret_cast<std::byte*>(&inbox) + kFirstBuffer + kBuffers * buffer_bytes_;
  }

  // The last message that the peer is known to have finished with.
  std::uint64_t consumed() const { return consumed_; }

  // Reads the peer's flag, which costs a cache miss, and takes the buffers that it has handed back.
  void refresh() {
    consumed_ = outward().consumed.load(std::memory_order_acquire);
    for (Owned& each : owned_) {
      if (!each.message || each.message > consumed_) continue;
      each.number = outward().handed_back[std::exchange(each.message, 0) % kSlots];
    }
  }

  // Chooses the buffer for the next message, if any is free: one that has been kept, or else the
  // first, which is the most likely to be in a cache.
  bool choose() {
    next_ = nullptr;
    for (Owned& each : owned_) {
      if (!each.message && (!next_ || each.is_kept > next_->is_kept)) next_ = &each;
    }
    return next_;
  }
  unsigned chosen() const { return next_->number; }
  bool chosen_was_kept() const { return next_->is_kept; }

  // The chosen buffer is the peer's until it has consumed `message`, or for kHeld until `reclaim`.
  void fill(std::uint64_t message) {
    *next_ = {message, next_->number, false};
    if (message != kHeld && trades_due_ < kMaxTradesDue) ++trades_due_;
  }

  void reclaim(const std::byte* reply) {
    for (Owned& each : owned_) {
      if (each.message == kHeld && buffer(each.number) == reply) each.message = 0;
    }
  }

  // For a buffer of the peer's that has been read. Returns the one to hand back. Where data flows
  // one way only, trading would just spread it over more memory.
  unsigned trade(unsigned number) {
    if (!trades_due_) return number;
    Owned* spare = find_spare();
    if (!spare) {
      refresh();
      if (!(spare = find_spare())) return number;
    }
    --trades_due_;
    spare->is_kept = true;
    return std::exchange(spare->number, number);
  }

 private:
  // A rank that exchanges slices may be one ahead of its peer, and so send two in a row.
  static constexpr unsigned kMaxTradesDue = 2;

  struct Owned {
    std::uint64_t message = 0;  // That is in it. Zero if it is free.
    unsigned number;
    bool is_kept = false;
  };

  Owned* find_spare() {
    for (Owned& each : owned_) {
      if (!each.message && !each.is_kept) return &each;
    }
    return nullptr;
  }

  const Mapping outward_, inward_;
  const std::size_t buffer_bytes_;
  std::byte* halves_[2];  // The lower rank's first buffers are numbered from zero.
  Owned owned_[kBuffers];
  Owned* next_ = owned_;
  std::uint64_t consumed_ = 0;
  unsigned trades_due_ = 0;  // One for each buffer that has been sent.
};

}  // namespace plait
