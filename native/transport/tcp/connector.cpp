#include "transport/tcp/connector.h"

#include <algorithm>

#include "transport/tcp/socket_setup.h"

namespace plait {

namespace {

// Beyond this many unfinished handshakes, and so many more for each rank, the oldest is most likely
// that of a stranger who has seen the token. A peer that is dropped among them connects again.
constexpr std::size_t kMaxIncoming = 64, kMaxIncomingPerRank = 4;
constexpr unsigned kMaxAttempts = 16;

// A socket counts as cut only after this many packets in a row have gone unanswered.
constexpr int kKeepAliveSeconds = 2, kTriesUnanswered = 3;

}  // namespace

bool PeerSocket::is_cut(Duration span) const {
  if (state() != State::open) return false;
  const Descriptor& fd = stream.fd();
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

TcpConnector::TcpConnector(int rank, const Key& key, std::vector<Address> addresses, TcpSetup setup)
    : rank_(rank),
      key_(key),
      addresses_(std::move(addresses)),
      destination_(std::move(setup.destination)),
      tls_key_(setup.tls_key) {
  if (tls_key_) Tls::require();  // The control thread could not throw.
  if (destination_) doorbell_ = make_doorbell();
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
  outgoing_.push_back({.stream = {}, .peer = peer, .number = number});
  ring(doorbell_);
}

void TcpConnector::check_outgoing(PeerSocket& peer_socket) {
  if ((errno = peer_socket.shortage_.exchange(0))) throw_errno("open a connection");
}

void TcpConnector::check_incoming() const {
  if (destination_ && (errno = destination_->shortage())) throw_errno("open a connection");
}

void TcpConnector::watch(std::vector<pollfd>& fds) {
  if (!destination_) return;
  std::lock_guard lock(mutex_);
  fds.push_back({doorbell_.get(), POLLIN, 0});
  fds.push_back({destination_->doorbell().get(), POLLIN, 0});
  for (const std::list<Handshake>* handshakes : {&incoming_, &outgoing_}) {
    for (const Handshake& handshake : *handshakes) {
      const bool connects = handshake.peer >= 0 && !handshake.sent_token;
      const short events = connects || handshake.stream.has_unsent() ? POLLOUT : POLLIN;
      fds.push_back({handshake.stream.fd().get(), events, 0});
    }
  }
}

bool TcpConnector::serve() {
  if (!destination_) return false;
  std::lock_guard lock(mutex_);
  clear(doorbell_);
  accept();
  bool changed = destination_->shortage();
  for (Handshake& handshake : incoming_) changed |= serve_incoming(handshake);
  for (Handshake& handshake : outgoing_) changed |= serve_outgoing(handshake);
  for (std::list<Handshake>* handshakes : {&incoming_, &outgoing_}) {
    handshakes->remove_if([](const Handshake& handshake) { return !handshake.stream; });
  }
  // Only now, so that every caller has been heard at least once.
  const std::size_t room = kMaxIncoming + kMaxIncomingPerRank * addresses_.size();
  while (incoming_.size() > room) incoming_.pop_front();
  return changed;
}

void TcpConnector::accept() {
  for (std::size_t count = 0; count < kMaxIncoming; ++count) {
    Descriptor socket = destination_->accept();
    if (!socket) return;
    incoming_.push_back({make_stream(std::move(socket), Tls::Role::server)});
  }
}

bool TcpConnector::serve_incoming(Handshake& handshake) {
  const Hearing hearing = handshake.stream.handshake() ? hearing_after_error() : hear(handshake);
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
        handshake.stream.send(&answer, sizeof answer) == sizeof answer &&
        !handshake.stream.has_unsent()) {
      open(peer_socket, handshake);
      return true;
    }
  }
  handshake.stream = {};
  return false;
}

bool TcpConnector::serve_outgoing(Handshake& handshake) {
  PeerSocket& peer_socket = sockets_[{handshake.peer, handshake.number}];
  if (peer_socket.state() != PeerSocket::State::connecting) {
    handshake.stream = {};
    return false;
  }
  if (handshake.stream || start_attempt(handshake)) {
    const Hearing hearing = greet(handshake);
    if (hearing == Hearing::incomplete) return false;
    // kNoReceiver is no proof and no record of TLS, so it ends the attempts as a refusal does.
    if (hearing == Hearing::complete &&
        handshake.heard.proof == make_hello(handshake.peer, rank_, handshake.number, true).proof) {
      open(peer_socket, handshake);
      return true;
    }
    if (hearing == Hearing::ended && handshake.sent_token && start_attempt(handshake)) return false;
  }
  handshake.stream = {};
  // A shortage here is no fault of the peer's, and may pass.
  peer_socket.shortage_ = handshake.shortage;
  peer_socket.state_ = handshake.shortage ? PeerSocket::State::unused : PeerSocket::State::failed;
  return true;
}

const Port& TcpConnector::port_for(const Handshake& handshake) const {
  const Address& theirs = addresses_[handshake.peer];
  return theirs[handshake.number % theirs.size()];
}

bool TcpConnector::start_attempt(Handshake& handshake) {
  if (addresses_[handshake.peer].empty() || ++handshake.attempts > kMaxAttempts) return false;
  const Port& port = port_for(handshake);
  const Resolved target = resolve(port.host, port.number);
  if (!target) return false;
  handshake.sent_token = handshake.sent_hello = false;
  handshake.received = 0;
  Descriptor socket = make_socket(target->ai_family);
  if (!socket) {
    if (is_shortage(errno)) handshake.shortage = errno;
    return false;
  }
  stop_pacing(socket, port.host);
  // Where two interfaces have routes to the peer, only the source address can pick one.
  const Address& own = addresses_[rank_];
  const Resolved source = resolve(own[handshake.number % own.size()].host, 0);
  if (own.size() > 1 && source && source->ai_family == target->ai_family) {
    set_option(socket, IPPROTO_IP, IP_BIND_ADDRESS_NO_PORT, 1);
    if (bind(socket.get(), source->ai_addr, source->ai_addrlen)) return false;
  }
  if (::connect(socket.get(), target->ai_addr, target->ai_addrlen) && errno != EINPROGRESS) {
    return false;
  }
  handshake.stream = make_stream(std::move(socket), Tls::Role::client);
  return true;
}

Stream TcpConnector::make_stream(Descriptor socket, Tls::Role role) const {
  set_option(socket, IPPROTO_TCP, TCP_NODELAY, 1);
  return Stream(std::move(socket), tls_key_ ? std::make_unique<Tls>(*tls_key_, role) : nullptr);
}

TcpConnector::Hearing TcpConnector::hearing_after_error() {
  if (errno == EAGAIN) return Hearing::incomplete;
  return errno == EBADMSG ? Hearing::garbled : Hearing::ended;
}

// The connecting side's steps, as far as they go without waiting. A new socket has room for them.
TcpConnector::Hearing TcpConnector::greet(Handshake& handshake) const {
  Stream& stream = handshake.stream;
  if (!handshake.sent_token) {
    const Token& token = port_for(handshake).token;
    if (send(stream.fd().get(), token.data(), token.size(), MSG_NOSIGNAL | MSG_MORE) < 0) {
      return hearing_after_error();
    }
    handshake.sent_token = true;
  }
  if (stream.handshake()) return hearing_after_error();
  if (!std::exchange(handshake.sent_hello, true)) {
    const Hello hello = make_hello(rank_, handshake.peer, handshake.number, false);
    if (stream.send(&hello, sizeof hello) != sizeof hello) return Hearing::ended;
  }
  return hear(handshake);
}

// A peer sends nothing after its hello until it has an answer, so any more ends the handshake.
TcpConnector::Hearing TcpConnector::hear(Handshake& handshake) const {
  char extra;
  const std::size_t missing = sizeof handshake.heard - handshake.received;
  char* rest = missing ? reinterpret_cast<char*>(&handshake.heard) + handshake.received : &extra;
  const ssize_t count = handshake.stream.recv(rest, missing ? missing : 1);
  if (count < 0) return hearing_after_error();
  if (!count || !missing) return Hearing::ended;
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
  peer_socket.stream = std::move(handshake.stream);
  peer_socket.shortage_ = 0;
  peer_socket.state_.store(PeerSocket::State::open, std::memory_order_release);
}

}  // namespace plait
