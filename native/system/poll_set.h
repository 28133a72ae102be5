// Descriptors that several parties wait on. `poll` refuses more entries than a process may have
// descriptors, so each is listed once.
#pragma once

#include <poll.h>

#include <span>
#include <vector>

#include "system/clock.h"

namespace plait {

class PollSet {
 public:
  void clear() { fds_.clear(); }
  void add(std::span<const pollfd> fds) { fds_.insert(fds_.end(), fds.begin(), fds.end()); }

  // Each descriptor once, in rising order. Whoever polls them sets `revents`.
  std::span<pollfd> merge();

  // Returns false if a signal ended the wait.
  bool poll(Time until);

  // After a poll: which of the wanted events have come, errors included.
  short events_of(const pollfd& wanted);

  // The same, but each event goes to the first that asks for it.
  short take(const pollfd& wanted);

 private:
  pollfd* find(int fd);

  std::vector<pollfd> fds_;
};

}  // namespace plait
