#include "engine/workers.h"

#include <sched.h>

#include <system_error>

#include "system/clock.h"
#include "system/process.h"

namespace plait {

namespace {

// Threads leave a round up to a slice's time apart, and the next round follows at once.
constexpr Duration kSpin = 100us;

void spin_until(std::unique_lock<std::mutex>& lock, auto is_due) {
  if (is_due()) return;
  lock.unlock();
  for (const Time end = Clock::now() + kSpin; !is_due() && Clock::now() < end;) sched_yield();
  lock.lock();
}

}  // namespace

Workers::~Workers() {
  {
    std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  forked_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

void Workers::run(unsigned threads, const Work& work) {
  const bool has_forked = fork(threads, work);
  work(0);
  if (has_forked) join();
}

bool Workers::fork(unsigned threads, const Work& work) {
  std::unique_lock lock(mutex_);
  if (is_taken_) return false;
  try {
    threads_.reserve(threads);
    for (unsigned number = threads_.size() + 1; number < threads; ++number) {
      threads_.push_back(start_thread("plait-worker", [this, number] { serve(number); }));
    }
  } catch (const std::system_error&) {
    // Under a limit on threads, those that there are do all the work.
  }
  is_taken_ = true;
  work_ = &work;
  wanted_ = threads;
  round_.fetch_add(1, std::memory_order_relaxed);
  lock.unlock();
  forked_.notify_all();
  return true;
}

void Workers::join() {
  const auto have_left = [&] { return !working_.load(std::memory_order_relaxed); };
  std::unique_lock lock(mutex_);
  work_ = nullptr;
  spin_until(lock, have_left);
  left_.wait(lock, have_left);
  is_taken_ = false;
}

void Workers::serve(unsigned number) {
  std::uint64_t served = 0;
  const auto is_new = [&] { return round_.load(std::memory_order_relaxed) != served; };
  std::unique_lock lock(mutex_);
  while (true) {
    forked_.wait(lock, [&] { return stopping_ || (work_ && number < wanted_ && is_new()); });
    if (stopping_) return;
    served = round_.load(std::memory_order_relaxed);
    const Work& work = *work_;
    working_.fetch_add(1, std::memory_order_relaxed);
    lock.unlock();
    work(number);
    lock.lock();
    if (working_.fetch_sub(1, std::memory_order_relaxed) == 1) left_.notify_one();
    spin_until(lock, is_new);
  }
}

}  // namespace plait
