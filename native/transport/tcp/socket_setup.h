// What the connector and the listeners both do with sockets.
#pragma once

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <cerrno>
#include <memory>
#include <string>

#include "system/process.h"

namespace plait {

using Resolved = std::unique_ptr<addrinfo, void (*)(addrinfo*)>;

// Null unless `host` is numeric.
inline Resolved resolve(const std::string& host, int port) {
  addrinfo hints{}, *found = nullptr;
  hints.ai_flags = AI_NUMERICHOST | AI_NUMERICSERV;
  hints.ai_socktype = SOCK_STREAM;
  getaddrinfo(host.c_str(), std::to_string(port).c_str(), &hints, &found);
  return {found, freeaddrinfo};
}

inline Descriptor make_socket(int family) {
  return Descriptor(socket(family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
}

inline void set_option(const Descriptor& socket, int level, int option, int value) {
  setsockopt(socket.get(), level, option, &value, sizeof value);
}

// Loopback has no congestion, and a control that paces packets, such as BBR, only delays the end of
// a message there. Reno is the one that every kernel lets every user have.
inline void stop_pacing(const Descriptor& socket, const std::string& host) {
  if (host != "::1" && !host.starts_with("127.")) return;
  setsockopt(socket.get(), IPPROTO_TCP, TCP_CONGESTION, "reno", 4);
}

inline bool is_shortage(int error) {
  return error == EMFILE || error == ENFILE || error == ENOMEM || error == ENOBUFS;
}

}  // namespace plait
