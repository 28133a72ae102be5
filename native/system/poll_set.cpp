#include "system/poll_set.h"

#include <algorithm>
#include <cerrno>

namespace plait {

std::span<pollfd> PollSet::merge() {
  std::ranges::sort(fds_, {}, &pollfd::fd);
  std::size_t count = 0;
  for (const pollfd& each : fds_) {
    if (count && fds_[count - 1].fd == each.fd) {
      fds_[count - 1].events |= each.events;
    } else {
      fds_[count++] = {each.fd, each.events, 0};
    }
  }
  fds_.resize(count);
  return fds_;
}

bool PollSet::poll(Time until) {
  const std::span<pollfd> fds = merge();
  const Time now = Clock::now();
  const timespec limit = to_timespec(std::max(until, now) - now);
  return ppoll(fds.data(), fds.size(), &limit, nullptr) >= 0 || errno != EINTR;
}

pollfd* PollSet::find(int fd) {
  const auto found = std::ranges::lower_bound(fds_, fd, {}, &pollfd::fd);
  return found != fds_.end() && found->fd == fd ? &*found : nullptr;
}

short PollSet::events_of(const pollfd& wanted) {
  const pollfd* found = find(wanted.fd);
  return found ? found->revents & (wanted.events | POLLERR | POLLHUP | POLLNVAL) : 0;
}

short PollSet::take(const pollfd& wanted) {
  const short events = events_of(wanted);
  if (events) find(wanted.fd)->revents &= ~events;
  return events;
}

}  // namespace plait
