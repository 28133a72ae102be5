#include "transport/tcp/listeners.h"

#include <sys/un.h>

#include <algorithm>
#include <cstddef>
#include <system_error>

#include "transport/tcp/socket_setup.h"

namespace plait {

namespace {

// For this long, the kernel holds back a new connection on which nothing has arrived.
constexpr int kSilentSeconds = 10;

// A port that Linux picks for one address may be taken on another.
constexpr int kMaxPicks = 16;

// A name in the abstract namespace has the scope of a port, and it too ends with its process.
std::shared_ptr<Descriptor> claim_port(int port, const Listeners& open) {
  for (const auto& listener : open) {
    if (listener->port == port) return listener->claim;
  }
  const std::string name = "plait-port-" + std::to_string(port);
  sockaddr_un address{AF_UNIX, {}};
  const socklen_t length =
      offsetof(sockaddr_un, sun_path) + 1 + name.copy(address.sun_path + 1, name.size());
  Descriptor claim = make_socket(AF_UNIX);
  if (!claim || bind(claim.get(), reinterpret_cast<const sockaddr*>(&address), length)) {
    throw_errno("listen on port " + std::to_string(port));
  }
  return std::make_shared<Descriptor>(std::move(claim));
}

int port_of(const Descriptor& socket) {
  sockaddr_in6 address{};  // The port has the same place in both families.
  socklen_t length = sizeof address;
  if (getsockname(socket.get(), reinterpret_cast<sockaddr*>(&address), &length)) {
    throw_errno("find a listener's port");
  }
  return ntohs(address.sin6_port);
}

std::shared_ptr<Listener> find_or_open(const std::string& host, int port,
                                       const std::shared_ptr<Descriptor>& claim,
                                       const Listeners& open) {
  for (const auto& listener : open) {
    if (listener->host == host && listener->port == port) return listener;
  }
  const std::string action = "listen on " + (port ? "port " + std::to_string(port) + " of " : "");
  const Resolved address = resolve(host, port);
  if (!address) throw std::system_error(EINVAL, std::generic_category(), "cannot " + action + host);
  Descriptor socket = make_socket(address->ai_family);
  if (!socket) throw_errno(action + host);
  // The connections of a job that has just ended still have the port, in TIME_WAIT.
  set_option(socket, SOL_SOCKET, SO_REUSEADDR, 1);
  set_option(socket, IPPROTO_TCP, TCP_DEFER_ACCEPT, kSilentSeconds);
  stop_pacing(socket, host);
  if (bind(socket.get(), address->ai_addr, address->ai_addrlen) ||
      listen(socket.get(), SOMAXCONN)) {
    throw_errno(action + host);
  }
  port = port_of(socket);
  return std::shared_ptr<Listener>(new Listener{host, port, std::move(socket), claim});
}

// With a port of 0, Linux picks one.
Listeners listen_at(const std::vector<std::string>& hosts, int port, Listeners open) {
  const std::shared_ptr<Descriptor> claim = port ? claim_port(port, open) : nullptr;
  Listeners found;
  for (const std::string& host : hosts) {
    port = found.emplace_back(find_or_open(host, port, claim, open))->port;
    open.push_back(found.back());  // A host may be named twice.
  }
  return found;
}

}  // namespace

// A thread that polls the socket would keep it listening after it has been closed.
Listener::~Listener() { shutdown(socket.get(), SHUT_RDWR); }

Listeners listen_on(const std::vector<std::string>& hosts, const std::vector<int>& ports,
                    const Listeners& open) {
  std::vector<int> choices;
  for (const auto& listener : open) {
    if (ports.empty() || std::ranges::count(ports, listener->port)) {
      choices.push_back(listener->port);
    }
  }
  choices.insert(choices.end(), ports.begin(), ports.end());
  if (ports.empty()) choices.insert(choices.end(), kMaxPicks, 0);
  for (auto port = choices.begin();;) {
    try {
      return listen_at(hosts, *port, open);
    } catch (const std::system_error& error) {
      const int code = error.code().value();
      if ((code != EADDRINUSE && code != EACCES) || ++port == choices.end()) throw;
    }
  }
}

}  // namespace plait
