#include "control/control_thread.h"

#include "control/sockets.h"

namespace plait {

ControlThread& ControlThread::get() {
  // A forked child starts afresh, and never touches its parent's.
  static std::atomic<ControlThread*> current = new ControlThread;
  ControlThread* thread = current.load();
  if (thread->depth_ != fork_depth) current.compare_exchange_strong(thread, new ControlThread);
  return *current.load();
}

void ControlThread::add(ControlSockets& pool) {
  std::scoped_lock lock(membership_, mutex);
  if (pools_.empty()) {
    doorbell_ = make_doorbell();
    thread_ = start_thread("plait-control", [this] { run(); });
  }
  pools_.push_back(&pool);
  wake();
}

void ControlThread::remove(ControlSockets& pool) {
  std::lock_guard membership(membership_);
  std::unique_lock lock(mutex);
  std::erase(pools_, &pool);
  wake();
  if (!pools_.empty()) return;
  lock.unlock();
  thread_.join();
  doorbell_.reset();
}

void ControlThread::run() {
  std::vector<pollfd> fds;
  std::unique_lock lock(mutex);
  while (!pools_.empty()) {
    fds.assign({{doorbell_.get(), POLLIN, 0}});
    for (const ControlSockets* pool : pools_) pool->watch(fds);
    lock.unlock();
    poll(fds.data(), fds.size(), -1);
    lock.lock();
    // Members may have changed meanwhile. Frames are rare, so trying every socket costs little.
    clear(doorbell_);
    for (ControlSockets* pool : pools_) pool->serve();
  }
}

}  // namespace plait
