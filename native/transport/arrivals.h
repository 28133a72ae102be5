// How a transport tells the engine which lanes can go on, so that it need not look at them all.
#pragma once

#include <atomic>
#include <cstdint>
#include <mutex>
#include <vector>

namespace plait {

class Arrivals {
 public:
  // For any thread, under any other lock.
  void add(std::uint32_t lane) {
    std::lock_guard lock(mutex_);
    lanes_.push_back(lane);
    has_any_.store(true, std::memory_order_relaxed);
  }

  template <typename Action>
  void take(Action action) {
    if (!has_any_.load(std::memory_order_relaxed)) return;  // A hint: the doorbell rings too.
    std::lock_guard lock(mutex_);
    for (const std::uint32_t lane : lanes_) action(lane);
    lanes_.clear();
    has_any_.store(false, std::memory_order_relaxed);
  }

 private:
  std::mutex mutex_;
  std::vector<std::uint32_t> lanes_;
  std::atomic<bool> has_any_ = false;
};

}  // namespace plait
