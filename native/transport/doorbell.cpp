#include "transport/doorbell.h"

namespace plait {

bool Sleepers::sleep(std::span<pollfd> fds, Time until, const std::function<bool()>& is_rung) {
  Sleeper self{fds, is_rung};
  std::unique_lock lock(mutex_);
  sleepers_.push_back(&self);
  if (is_polling_ && !fds.empty()) stir();
  bool interrupted = false;
  while (!self.is_due && !interrupted && !is_rung() && Clock::now() < until) {
    if (is_polling_) {
      self.wake.wait_until(lock, until);
    } else {
      interrupted = !poll_for_all(lock, until);
    }
  }
  std::erase(sleepers_, &self);
  if (!is_polling_ && !sleepers_.empty()) sleepers_.front()->wake.notify_one();
  return !interrupted;
}

bool Sleepers::poll_for_all(std::unique_lock<std::mutex>& lock, Time until) {
  const pollfd bell{eventfd_.get(), POLLIN, 0};
  polled_.clear();
  polled_.add({&bell, 1});
  for (const Sleeper* sleeper : sleepers_) {
    if (!sleeper->is_due) polled_.add(sleeper->fds);
  }
  is_polling_ = true;
  lock.unlock();
  const bool undisturbed = polled_.poll(until);
  if (polled_.events_of(bell)) clear(eventfd_);
  lock.lock();
  is_polling_ = false;
  for (Sleeper* sleeper : sleepers_) {
    if (sleeper->is_due) continue;
    for (pollfd& fd : sleeper->fds) sleeper->is_due |= (fd.revents = polled_.events_of(fd)) != 0;
    if ((sleeper->is_due = sleeper->is_due || sleeper->is_rung())) sleeper->wake.notify_one();
  }
  return undisturbed;
}

}  // namespace plait
