#include "transport/listener.h"

#include <sys/socket.h>

#include <cerrno>

namespace plait {

namespace {

// A peer says hello at once, so beyond this many the oldest silent caller is a stranger.
constexpr std::size_t kMostCallers = 256;

}  // namespace

void Listener::watch(std::vector<pollfd>& fds) const {
  if (socket_ && !error_) fds.push_back({socket_.get(), POLLIN, 0});
  for (const Caller& caller : callers_) fds.push_back({caller.socket.get(), POLLIN, 0});
}

bool Listener::serve() {
  if (!socket_) return false;
  bool news = false;
  if (Descriptor socket{accept4(socket_.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC)}) {
    if (callers_.size() == kMostCallers) callers_.erase(callers_.begin());
    callers_.push_back({std::move(socket)});
  } else if (!error_ &&
             (errno == EMFILE || errno == ENFILE || errno == ENOMEM || errno == ENOBUFS)) {
    // The kernel reports these whether or not anyone is calling.
    const int error = errno;
    pollfd waiting{socket_.get(), POLLIN, 0};
    if ((news = poll(&waiting, 1, 0) > 0)) error_ = error;
  }
  for (auto& [socket, hello, received] : callers_) {
    char* rest = reinterpret_cast<char*>(&hello) + received;
    const ssize_t count = recv(socket.get(), rest, sizeof hello - received, 0);
    if (count < 0 && errno == EAGAIN) continue;
    if (count > 0 && (received += count) < sizeof hello) continue;
    if (count > 0 && hello.key == key_) {
      std::lock_guard lock(mutex_);
      greeted_.try_emplace({hello.rank, hello.channel}, std::move(socket));
      news = true;
    }
    socket.reset();
  }
  std::erase_if(callers_, [](const Caller& caller) { return !caller.socket; });
  return news;
}

Descriptor Listener::take(int peer, unsigned channel) {
  std::lock_guard lock(mutex_);
  auto entry = greeted_.extract({peer, channel});
  if (!entry && error_) {
    errno = error_;
    throw_errno("accept a connection");
  }
  return entry ? std::move(entry.mapped()) : Descriptor();
}

}  // namespace plait
