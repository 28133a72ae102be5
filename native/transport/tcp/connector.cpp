#include "transport/tcp/connector.h"

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <memory>

namespace plait {

namespace {

// A peer sends its hello at once, so beyond this many unfinished handshakes the oldest is most
// likely a stranger's. A peer that is dropped among them connects again.
constexpr std::size_t kMaxIncoming = 64;
constexpr unsigned kMaxAttempts = 16;

// For this long, the kernel holds back a new connection on which nothing has arrived.
constexpr int kSilentSeconds = 10;

// A socket counts as cut only after this many packets in a row have gone unanswered.
constexpr int kKeepAliveSeconds = 2, kTriesUnanswered = 3;

using Resolved = std::unique_ptr<addrinfo, void (*)(addrinfo*)>;

Resolved resolve(const std::string& host, int port) {
  addrinfo hints{}, *found = nullptr;
  hints.ai_flags = AI_NUMERICHOST | AI_NUMERICSERV;
  hints.ai_socktype = SOCK_STREAM;
  getaddrinfo(host.c_str(), std::to_string(port).c_str(), &hints, &found);
  return {found, freeaddrinfo};
}

void set_option(const Descriptor& socket, int level, int option, int value) {
  setsockopt(socket.get(), level, option, &value, sizeof value);
}

// Loopback has no congestion, and a control that paces packets, such as BBR, only delays the end of
// a message there. Reno is the one that every kernel lets every user have.
void stop_pacing(const Descriptor& socket, const Port& port) {
  if (port.host != "::1" && !port.host.starts_with("127.")) return;
  setsockopt(socket.get(), IPPROTO_TCP, TCP_CONGESTION, "reno", 4);
}

bool is_shortage(int error) {
  return error == EMFILE || error == ENFILE || error == ENOMEM || error == ENOBUFS;
}

}  // namespace

bool PeerSocket::is_cut(Duration span) const {
  if (state() != State::open) return false;
  // The kernel is to ask, but the verdict is not the kernel's: it gets the most tries there are.
  int asks = 0;
  socklen_t length = sizeof asks;
  if (!getsockopt(fd.get(), SOL_SOCKET, SO_KEEPALIVE, &asks, &length) && !asks) {
    set_option(fd, IPPROTO_TCP, TCP_KEEPIDLE, kKeepAliveSeconds);
    set_option(fd, IPPROTO_TCP, TCP_KEEPINTVL, kKeepAliveSeconds);
    set_option(fd, IPPROTO_TCP, TCP_KEEPCNT, 127);
    set_option(fd, SOL_SOCKET, SO_KEEPALIVE, 1);
  }
  tcp_info info{};
  length = sizeof info;
  if (getsockopt(fd.get(), IPPROTO_TCP, TCP_INFO, &info, &length)) return false;
  const std::chrono::milliseconds quiet(
      std::min(info.tcpi_last_ack_recv, info.tcpi_last_data_recv));
  return quiet >= span && std::max(info.tcpi_retransmits, info.tcpi_probes) >= kTriesUnanswered;
}

TcpConnector::TcpConnector(int rank, const Key& key, std::vector<Address> addresses,
                           std::vector<Descriptor> listeners)
    : rank_(rank), key_(key), addresses_(std::move(addresses)), listeners_(std::move(listeners)) {
  if (listeners_.empty()) return;
  doorbell_ = make_doorbell();
  for (std::size_t index = 0; index < listeners_.size(); ++index) {
    set_option(listeners_[index], IPPROTO_TCP, TCP_DEFER_ACCEPT, kSilentSeconds);
    stop_pacing(listeners_[index], addresses_[rank].at(index));
  }
}

PeerSocket& TcpConnector::socket_for(int peer, unsigned number) {
  std::lock_guard lock(mutex_);
  return sockets_[{peer, number}];
}

void TcpConnector::connect(int peer, unsigned number) {
  std::lock_guard lock(mutex_);
  PeerSocket& peer_socket = sockets_[{peer, number}];
  if (peer_socket.state() != PeerSocket::State::unused) return;
  peer_socket.state_ = PeerSocket::State::connecting;
  outgoing_.push_back({.socket = {}, .peer = peer, .number = number});
  ring(doorbell_);
}

void TcpConnector::check() const {
  if (!error_) return;
  errno = error_;
  throw_errno("open a connection");
}

void TcpConnector::watch(std::vector<pollfd>& fds) {
  if (listeners_.empty()) return;
  std::lock_guard lock(mutex_);
  fds.push_back({doorbell_.get(), POLLIN, 0});
  for (const Descriptor& listener : listeners_) {
    if (!error_) fds.push_back({listener.get(), POLLIN, 0});
  }
  for (const Handshake& handshake : incoming_) fds.push_back({handshake.socket.get(), POLLIN, 0});
  for (const Handshake& handshake : outgoing_) {
    fds.push_back(
        {handshake.socket.get(), static_cast<short>(handshake.sent_hello ? POLLIN : POLLOUT), 0});
  }
}

bool TcpConnector::serve() {
  if (listeners_.empty()) return false;
  std::lock_guard lock(mutex_);
  clear(doorbell_);
  bool changed = false;
  for (const Descriptor& listener : listeners_) changed |= accept(listener);
  for (Handshake& handshake : incoming_) changed |= serve_incoming(handshake);
  for (Handshake& handshake : outgoing_) changed |= serve_outgoing(handshake);
  for (std::list<Handshake>* handshakes : {&incoming_, &outgoing_}) {
    handshakes->remove_if([](const Handshake& handshake) { return !handshake.socket; });
  }
  return changed;
}

bool TcpConnector::accept(const Descriptor& listener) {
  if (Descriptor socket{accept4(listener.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC)}) {
    if (incoming_.size() == kMaxIncoming) incoming_.pop_front();
    incoming_.push_back({std::move(socket)});
    return false;
  }
  // The kernel reports a shortage whether or not anyone is connecting.
  const int error = errno;
  pollfd waiting{listener.get(), POLLIN, 0};
  if (error_ || !is_shortage(error) || poll(&waiting, 1, 0) <= 0) return false;
  if (incoming_.empty()) {
    error_ = error;
  } else {
    incoming_.pop_front();
  }
  return error_;
}

bool TcpConnector::serve_incoming(Handshake& handshake) {
  const Hearing hearing = hear(handshake);
  if (hearing == Hearing::incomplete) return false;
  const auto [peer, number, proof] = handshake.heard;
  if (hearing == Hearing::complete && peer < addresses_.size() && number <= kControlSocket &&
      proof == make_hello(peer, rank_, number, false).proof) {
    PeerSocket& peer_socket = sockets_[{peer, number}];
    const bool both_connect = peer_socket.state() == PeerSocket::State::connecting;
    // The peer closes this socket once it gets this rank's hello. Until then it stays open, so that
    // the peer would notice if this rank died.
    if (both_connect && rank_ < static_cast<int>(peer)) return false;
    const Hello answer = make_hello(rank_, peer, number, true);
    if ((both_connect || peer_socket.state() == PeerSocket::State::unused) &&
        send(handshake.socket.get(), &answer, sizeof answer, MSG_NOSIGNAL) == sizeof answer) {
      open(peer_socket, handshake);
      return true;
    }
  }
  handshake.socket.reset();
  return false;
}

bool TcpConnector::serve_outgoing(Handshake& handshake) {
  PeerSocket& peer_socket = sockets_[{handshake.peer, handshake.number}];
  if (peer_socket.state() != PeerSocket::State::connecting) {
    handshake.socket.reset();
    return false;
  }
  bool alive = handshake.socket || start_attempt(handshake);
  if (alive && !handshake.sent_hello) {
    const Hello hello = make_hello(rank_, handshake.peer, handshake.number, false);
    handshake.sent_hello =
        send(handshake.socket.get(), &hello, sizeof hello, MSG_NOSIGNAL) == sizeof hello;
    alive = handshake.sent_hello || errno == EAGAIN;
  } else if (alive) {
    const Hearing hearing = hear(handshake);
    if (hearing == Hearing::complete &&
        handshake.heard.proof == make_hello(handshake.peer, rank_, handshake.number, true).proof) {
      open(peer_socket, handshake);
      return true;
    }
    alive =
        hearing == Hearing::incomplete || (hearing == Hearing::ended && start_attempt(handshake));
  }
  if (alive) return false;
  handshake.socket.reset();
  // A shortage here is no fault of the peer's.
  if (!error_) peer_socket.state_ = PeerSocket::State::failed;
  return true;
}

bool TcpConnector::start_attempt(Handshake& handshake) {
  const Address &theirs = addresses_[handshake.peer], &own = addresses_[rank_];
  if (theirs.empty() || ++handshake.attempts > kMaxAttempts) return false;
  const Port& port = theirs[handshake.number % theirs.size()];
  const Resolved target = resolve(port.host, port.number);
  if (!target) return false;
  handshake.sent_hello = false;
  handshake.received = 0;
  handshake.socket =
      Descriptor(socket(target->ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
  if (!handshake.socket) {
    if (is_shortage(errno)) error_ = errno;
    return false;
  }
  stop_pacing(handshake.socket, port);
  // Where two interfaces have routes to the peer, only the source address can pick one.
  const Resolved source = resolve(own[handshake.number % own.size()].host, 0);
  if (own.size() > 1 && source && source->ai_family == target->ai_family) {
    set_option(handshake.socket, IPPROTO_IP, IP_BIND_ADDRESS_NO_PORT, 1);
    if (bind(handshake.socket.get(), source->ai_addr, source->ai_addrlen)) return false;
  }
  return !::connect(handshake.socket.get(), target->ai_addr, target->ai_addrlen) ||
         errno == EINPROGRESS;
}

// A peer sends nothing after its hello until it has an answer, so any more ends the handshake.
TcpConnector::Hearing TcpConnector::hear(Handshake& handshake) const {
  char extra;
  const std::size_t missing = sizeof handshake.heard - handshake.received;
  char* rest = missing ? reinterpret_cast<char*>(&handshake.heard) + handshake.received : &extra;
  const ssize_t count = recv(handshake.socket.get(), rest, missing ? missing : 1, 0);
  if (count < 0 && errno == EAGAIN) return Hearing::incomplete;
  if (count <= 0 || !missing) return Hearing::ended;
  return (handshake.received += count) < sizeof handshake.heard ? Hearing::incomplete
                                                                : Hearing::complete;
}

TcpConnector::Hello TcpConnector::make_hello(int from, int to, unsigned number,
                                             bool answers) const {
  const std::uint64_t claim =
      std::uint64_t(from) << 36 | std::uint64_t(to) << 8 | number << 1 | answers;
  return {static_cast<std::uint32_t>(from), number, prove(key_, claim)};
}

void TcpConnector::open(PeerSocket& peer_socket, Handshake& handshake) {
  set_option(handshake.socket, IPPROTO_TCP, TCP_NODELAY, 1);
  peer_socket.fd = std::move(handshake.socket);
  peer_socket.state_.store(PeerSocket::State::open, std::memory_order_release);
}

}  // namespace plait
