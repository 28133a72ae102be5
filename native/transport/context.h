// Communicators share a pool's connections, and tell their messages apart by context.
//
// Each process numbers its own contexts, and a message carries its receiver's number. So ranks need
// not agree on a free one. A process reserves a context before it tells anybody the number, and
// never uses a number twice. So a message finds its context open, or closed for good.
#pragma once

#include <cstdint>
#include <mutex>
#include <unordered_map>

#include "transport/doorbell.h"

namespace plait {

struct ContextId {
  std::uint64_t number;
  std::uint64_t record;  // Where its Status lies in its process's segment.
};

// That of the communicator whose start-up made the pool, in every process.
inline constexpr ContextId kFirstContext{1, 0};

// A rank of a communicator.
struct Member {
  int process;  // Its rank in the pool.
  ContextId context;
};

// What the two ends for one peer and channel know of their communicator.
struct Route {
  int peer;
  unsigned channel;
  Member own, theirs;
  Doorbell& doorbell;
};

// A process's open contexts. Any thread may use it, under any other lock.
class OpenContexts {
 public:
  // Returns the new context's number.
  std::uint64_t add(Doorbell& doorbell) {
    std::lock_guard lock(mutex_);
    doorbells_.emplace(next_, &doorbell);
    return next_++;
  }
  bool remove(std::uint64_t number) {
    std::lock_guard lock(mutex_);
    return doorbells_.erase(number);
  }

  // Null unless it is open. Whoever keeps the doorbell must be told by Context::stop.
  Doorbell* find(std::uint64_t number) const {
    std::lock_guard lock(mutex_);
    const auto found = doorbells_.find(number);
    return found == doorbells_.end() ? nullptr : found->second;
  }

  // Not the same as not open: peers may use the first context before this process has it.
  bool has_closed(std::uint64_t number) const {
    std::lock_guard lock(mutex_);
    return number < next_ && !doorbells_.contains(number);
  }

  bool has_had_several() const {
    std::lock_guard lock(mutex_);
    return next_ > kFirstContext.number + 1;
  }

  void ring_all() const {
    std::lock_guard lock(mutex_);
    for (const auto& [number, doorbell] : doorbells_) doorbell->ring();
  }

 private:
  mutable std::mutex mutex_;
  std::uint64_t next_ = kFirstContext.number;
  std::unordered_map<std::uint64_t, Doorbell*> doorbells_;
};

}  // namespace plait
