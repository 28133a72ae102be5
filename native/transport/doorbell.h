// How a thread that sleeps on a communicator is woken.
//
// A pool has one eventfd for all its communicators. Each communicator has a flag in shared memory,
// which says whether it needs the eventfd written, and afterwards that it was the one meant.
#pragma once

#include <atomic>
#include <condition_variable>
#include <functional>
#include <mutex>

#include "system/poll_set.h"
#include "system/process.h"

namespace plait {

// Wakes whoever sleeps on this flag, in any process. It is to follow the store that the sleeper
// waits for. Without a fence between the two, a thread that is just falling asleep can miss both,
// and makes up for that by keeping its first sleep short.
inline void ring_if_armed(std::atomic<std::uint64_t>& armed, const Descriptor& eventfd,
                          std::memory_order order = std::memory_order_relaxed) {
  if (armed.load(order) && armed.exchange(0, order)) [[unlikely]] {
    ring(eventfd);
  }
}

// A communicator's doorbell, as its own process sees it.
class Doorbell {
 public:
  Doorbell(std::atomic<std::uint64_t>& armed, const Descriptor& eventfd)
      : armed_(armed), eventfd_(eventfd) {}

  // For any thread. It is never missed: this and `arm` each store one flag and then load the other,
  // in sequentially consistent order.
  void ring() {
    has_rung_.store(true);
    ring_if_armed(armed_, eventfd_, std::memory_order_seq_cst);
  }

  // Comes before the last look for work. Returns false if this process has rung since the last
  // call.
  bool arm() {
    armed_.store(1);
    return !has_rung_.exchange(false);
  }

  // Peers read the flag after every message, so it is not written without need.
  void disarm() {
    if (is_armed()) armed_.store(0, std::memory_order_relaxed);
  }

  // A ring disarms it.
  bool is_armed() const { return armed_.load(std::memory_order_relaxed); }

 private:
  std::atomic<std::uint64_t>& armed_;
  const Descriptor& eventfd_;
  std::atomic<bool> has_rung_ = false;
};

// The threads that sleep on one pool. The first polls the eventfd and the descriptors of all, and
// wakes the others as their turns come. So no thread needs a descriptor of its own.
class Sleepers {
 public:
  explicit Sleepers(const Descriptor& eventfd) : eventfd_(eventfd) {}

  // Sleeps until one of `fds` has `revents`, or `is_rung`. Another sleeper may call that, and the
  // eventfd must be written after it turns true. Returns false if a signal ended the sleep.
  bool sleep(std::span<pollfd> fds, Time until, const std::function<bool()>& is_rung);

  // Makes the sleepers call `is_rung` again.
  void stir() const { ring(eventfd_); }

 private:
  struct Sleeper {
    std::span<pollfd> fds;
    const std::function<bool()>& is_rung;
    bool is_due = false;
    std::condition_variable wake = {};
  };

  bool poll_for_all(std::unique_lock<std::mutex>&, Time until);

  const Descriptor& eventfd_;
  std::mutex mutex_;
  std::vector<Sleeper*> sleepers_;
  bool is_polling_ = false;
  PollSet polled_;  // The polling thread's.
};

}  // namespace plait
