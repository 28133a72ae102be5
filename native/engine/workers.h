// A pool's threads that help with long calls. They start on first use, and sleep between calls.
#pragma once

#include <atomic>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

namespace plait {

class Workers {
 public:
  using Work = std::function<void(unsigned thread)>;

  ~Workers();

  // One round of fork and join, for any thread. It calls `work(0)`, and each worker that comes
  // before that returns calls `work` with its own number, below `threads`. None comes while another
  // caller has them. `work` must not throw.
  void run(unsigned threads, const Work& work);

 private:
  bool fork(unsigned threads, const Work&);
  void join();
  void serve(unsigned number);

  std::mutex mutex_;
  std::condition_variable forked_, left_;
  std::vector<std::thread> threads_;
  const Work* work_ = nullptr;  // Null once it is too late to come.
  unsigned wanted_ = 0;         // Threads, with the caller's.
  bool is_taken_ = false, stopping_ = false;
  // Written under the mutex. A thread that spins reads them as a hint to take it.
  std::atomic<std::uint64_t> round_ = 0;
  std::atomic<unsigned> working_ = 0;
};

}  // namespace plait
