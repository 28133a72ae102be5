// The two FIFOs between two ranks on one channel, and their staging buffers, as one rank sees them.
//
// Each rank owns half of them at any time, and fills only its own. A core that has just read a
// buffer has its cache lines, so it writes that one up to twice as fast as any other. Where both
// ranks send, a receiver therefore keeps the buffer that it has read, and hands back another.
#pragma once

#include <limits>

#include "system/pages.h"
#include "transport/shm/arena.h"

namespace plait {

class Staging {
 public:
  static constexpr std::uint64_t kHeld = std::numeric_limits<std::uint64_t>::max();

  Staging(const LocalRank& own, const LocalRank& theirs, int rank, int peer, unsigned channel,
          std::size_t buffer_bytes)
      : own(own),
        theirs(theirs),
        rank(rank),
        peer(peer),
        channel(channel),
        fifo_bytes_(fifo_bytes(buffer_bytes)),
        stride_(buffer_stride(buffer_bytes)),
        own_half_(rank >= peer) {
    for (unsigned place = 0; place < kBuffers; ++place) {
      owned_[place].number = own_half_ * kBuffers + place;
    }
  }

  // Any thread may open it while the receiver is at work, which has no use for it before a send.
  Fifo& open_outward(Arena& arena) {
    DirectoryEntry& entry = own.entry(theirs.segment, channel);
    outward_ = arena.open_fifo(own, entry, fifo_bytes_, rank);
    halves_[own_half_] = outward_.data() + kFirstBuffer;
    return outward();
  }

  // Null until the peer has opened it.
  Fifo* find_inward() {
    if (!inward_.data()) {
      const std::uint64_t page = theirs.entry(own.segment, channel).load(std::memory_order_relaxed);
      if (!page) return nullptr;
      inward_ = Mapping(*theirs.segment.memory, page * kPage, fifo_bytes_);
      halves_[!own_half_] = inward_.data() + kFirstBuffer;
    }
    return reinterpret_cast<Fifo*>(inward_.data());
  }

  std::byte* buffer(unsigned number) const {
    return halves_[number / kBuffers % 2] + number % kBuffers * stride_;
  }

  // For a declined loan, since all the others may hold messages that wait behind it.
  std::byte* spare_buffer(Fifo& fifo) const {
    return reinterpret_cast<std::byte*>(&fifo) + kFirstBuffer + kBuffers * stride_;
  }

  // The last message that the peer is known to have finished with.
  std::uint64_t consumed() const { return consumed_; }

  // Reads the peer's flag, which costs a cache miss, and takes the buffers that it has handed back.
  void refresh() {
    consumed_ = outward().consumed.load(std::memory_order_acquire);
    for (Owned& each : owned_) {
      if (!each.message || each.message > consumed_) continue;
      each.number = outward().handed_back[std::exchange(each.message, 0) % kSlots];
      // A peer that trades has sent something, which this rank may not have looked for yet.
      if (each.number / kBuffers != own_half_ && !inward_.data()) [[unlikely]] {
        find_inward();
      }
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

  // Gives back the pages of the buffers that this rank owns and has no message in.
  void trim() {
    refresh();
    for (Owned& each : owned_) {
      if (each.message) continue;
      discard_shared(buffer(each.number) - kBufferLead, stride_);
      each.is_kept = false;
    }
  }

  const LocalRank own, theirs;
  const int rank, peer;
  const unsigned channel;

 private:
  // A rank that exchanges slices may be one ahead of its peer, and so send two in a row.
  static constexpr unsigned kMaxTradesDue = 2;

  struct Owned {
    std::uint64_t message = 0;  // That is in it. Zero if it is free.
    unsigned number;
    bool is_kept = false;
  };

  Fifo& outward() const { return *reinterpret_cast<Fifo*>(outward_.data()); }

  Owned* find_spare() {
    for (Owned& each : owned_) {
      if (!each.message && !each.is_kept) return &each;
    }
    return nullptr;
  }

  Mapping outward_, inward_;
  const std::size_t fifo_bytes_, stride_;
  const bool own_half_;  // The buffers in the lower rank's FIFO are numbered from zero.
  std::byte* halves_[2] = {};
  Owned owned_[kBuffers];
  Owned* next_ = owned_;
  std::uint64_t consumed_ = 0;
  unsigned trades_due_ = 0;  // One for each buffer that has been sent.
};

}  // namespace plait
