#include "control/status_server.h"

#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <cerrno>
#include <cstddef>

namespace plait {

namespace {

constexpr std::size_t kMaxClients = 8;  // Beyond it, the oldest has to go.

}  // namespace

StatusServer::StatusServer(const std::string& name) {
  sockaddr_un address{AF_UNIX, {}};
  if (name.empty() || name.size() >= sizeof address.sun_path) return;
  name.copy(address.sun_path + 1, name.size());
  const socklen_t length = offsetof(sockaddr_un, sun_path) + 1 + name.size();
  Descriptor listener(socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
  if (listener && !bind(listener.get(), reinterpret_cast<sockaddr*>(&address), length) &&
      !listen(listener.get(), SOMAXCONN)) {
    listener_ = std::move(listener);
  }
}

void StatusServer::watch(std::vector<pollfd>& fds) const {
  if (listener_) fds.push_back({listener_.get(), POLLIN, 0});
  for (const Client& client : clients_) {
    const short events = client.unsent.empty() ? POLLIN : POLLOUT;
    fds.push_back({client.socket.get(), events, 0});
  }
}

void StatusServer::admit() {
  pollfd waiting{listener_.get(), POLLIN, 0};
  if (!listener_ || poll(&waiting, 1, 0) <= 0) return;
  Descriptor socket(accept4(listener_.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC));
  if (!socket) {
    // Out of descriptors, the listener would stay ready, and the control thread would spin.
    if (errno != EAGAIN && errno != ECONNABORTED) listener_.reset();
    return;
  }
  ucred theirs;
  socklen_t length = sizeof theirs;
  if (getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &theirs, &length)) return;
  if (theirs.uid != 0 && theirs.uid != geteuid()) return;
  if (clients_.size() == kMaxClients) clients_.pop_front();
  clients_.push_back({std::move(socket)});
}

void StatusServer::serve(const std::function<std::string(StatusQuestion)>& answer) {
  admit();
  clients_.remove_if([&](Client& client) {
    const int fd = client.socket.get();
    std::string& unsent = client.unsent;
    if (unsent.empty()) {
      std::uint64_t question;
      const ssize_t count = recv(fd, &question, sizeof question, 0);
      if (count != sizeof question) return count >= 0 || errno != EAGAIN;
      unsent = answer({question / 2, question % 2 == 1});
    }
    const ssize_t sent = send(fd, unsent.data(), unsent.size(), MSG_NOSIGNAL);
    return sent < 0 ? errno != EAGAIN : unsent.erase(0, sent).empty();
  });
}

}  // namespace plait
