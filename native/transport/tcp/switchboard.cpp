#include "transport/tcp/switchboard.h"

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <memory>

namespace plait {

namespace {

// A peer greets at once, so beyond this many the oldest caller is most likely a stranger. A peer
// that is cut off among them dials again.
constexpr std::size_t kMostCallers = 64;
constexpr unsigned kMostAttempts = 16;

// The kernel keeps silent callers to itself for this long.
constexpr int kSilentSeconds = 10;

// A line is cut only after this many packets in a row have gone unanswered.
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

bool Line::is_cut(Duration span) const {
  if (state() != State::open) return false;
  // The kernel is to ask, but the verdict is not the kernel's: it gets the most tries there are.
  int asks = 0;
  socklen_t length = sizeof asks;
  if (!getsockopt(socket.get(), SOL_SOCKET, SO_KEEPALIVE, &asks, &length) && !asks) {
    set_option(socket, IPPROTO_TCP, TCP_KEEPIDLE, kKeepAliveSeconds);
    set_option(socket, IPPROTO_TCP, TCP_KEEPINTVL, kKeepAliveSeconds);
    set_option(socket, IPPROTO_TCP, TCP_KEEPCNT, 127);
    set_option(socket, SOL_SOCKET, SO_KEEPALIVE, 1);
  }
  tcp_info info{};
  length = sizeof info;
  if (getsockopt(socket.get(), IPPROTO_TCP, TCP_INFO, &info, &length)) return false;
  const std::chrono::milliseconds quiet(
      std::min(info.tcpi_last_ack_recv, info.tcpi_last_data_recv));
  return quiet >= span && std::max(info.tcpi_retransmits, info.tcpi_probes) >= kTriesUnanswered;
}

Switchboard::Switchboard(int rank, const Key& key, std::vector<Address> addresses,
                         std::vector<Descriptor> listeners)
    : rank_(rank), key_(key), addresses_(std::move(addresses)), listeners_(std::move(listeners)) {
  if (listeners_.empty()) return;
  doorbell_ = make_doorbell();
  for (std::size_t index = 0; index < listeners_.size(); ++index) {
    set_option(listeners_[index], IPPROTO_TCP, TCP_DEFER_ACCEPT, kSilentSeconds);
    stop_pacing(listeners_[index], addresses_[rank].at(index));
  }
}

Line& Switchboard::line(int peer, unsigned number) {
  std::lock_guard lock(mutex_);
  return lines_[{peer, number}];
}

void Switchboard::dial(int peer, unsigned number) {
  std::lock_guard lock(mutex_);
  Line& line = lines_[{peer, number}];
  if (line.state() != Line::State::unused) return;
  line.state_ = Line::State::dialling;
  outgoing_.push_back({.socket = {}, .peer = peer, .number = number});
  ring(doorbell_);
}

void Switchboard::check() const {
  if (!error_) return;
  errno = error_;
  throw_errno("open a connection");
}

void Switchboard::watch(std::vector<pollfd>& fds) {
  if (listeners_.empty()) return;
  std::lock_guard lock(mutex_);
  fds.push_back({doorbell_.get(), POLLIN, 0});
  for (const Descriptor& listener : listeners_) {
    if (!error_) fds.push_back({listener.get(), POLLIN, 0});
  }
  for (const Call& call : incoming_) fds.push_back({call.socket.get(), POLLIN, 0});
  for (const Call& call : outgoing_) {
    fds.push_back({call.socket.get(), static_cast<short>(call.greeted ? POLLIN : POLLOUT), 0});
  }
}

bool Switchboard::serve() {
  if (listeners_.empty()) return false;
  std::lock_guard lock(mutex_);
  clear(doorbell_);
  bool news = false;
  for (const Descriptor& listener : listeners_) news |= accept(listener);
  for (Call& call : incoming_) news |= serve_incoming(call);
  for (Call& call : outgoing_) news |= serve_outgoing(call);
  for (std::list<Call>* calls : {&incoming_, &outgoing_}) {
    calls->remove_if([](const Call& call) { return !call.socket; });
  }
  return news;
}

bool Switchboard::accept(const Descriptor& listener) {
  if (Descriptor socket{accept4(listener.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC)}) {
    if (incoming_.size() == kMostCallers) incoming_.pop_front();
    incoming_.push_back({std::move(socket)});
    return false;
  }
  // The kernel reports a shortage whether or not anyone is calling.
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

bool Switchboard::serve_incoming(Call& call) {
  const Hearing hearing = hear(call);
  if (hearing == Hearing::incomplete) return false;
  const auto [peer, number, proof] = call.heard;
  if (hearing == Hearing::complete && peer < addresses_.size() && number <= kLinkLine &&
      proof == greeting(peer, rank_, number, false).proof) {
    Line& line = lines_[{peer, number}];
    const bool both_dial = line.state() == Line::State::dialling;
    // The peer hangs up once it hears this rank's call. Until then, its socket would tell it if
    // this rank died.
    if (both_dial && rank_ < static_cast<int>(peer)) return false;
    const Greeting answer = greeting(rank_, peer, number, true);
    if ((both_dial || line.state() == Line::State::unused) &&
        send(call.socket.get(), &answer, sizeof answer, MSG_NOSIGNAL) == sizeof answer) {
      open(line, call);
      return true;
    }
  }
  call.socket.reset();
  return false;
}

bool Switchboard::serve_outgoing(Call& call) {
  Line& line = lines_[{call.peer, call.number}];
  if (line.state() != Line::State::dialling) {
    call.socket.reset();
    return false;
  }
  bool alive = call.socket || connect(call);
  if (alive && !call.greeted) {
    const Greeting hello = greeting(rank_, call.peer, call.number, false);
    call.greeted = send(call.socket.get(), &hello, sizeof hello, MSG_NOSIGNAL) == sizeof hello;
    alive = call.greeted || errno == EAGAIN;
  } else if (alive) {
    const Hearing hearing = hear(call);
    if (hearing == Hearing::complete &&
        call.heard.proof == greeting(call.peer, rank_, call.number, true).proof) {
      open(line, call);
      return true;
    }
    alive = hearing == Hearing::incomplete || (hearing == Hearing::ended && connect(call));
  }
  if (alive) return false;
  call.socket.reset();
  if (!error_) line.state_ = Line::State::failed;  // A shortage here is no fault of the peer's.
  return true;
}

bool Switchboard::connect(Call& call) {
  const Address &theirs = addresses_[call.peer], &own = addresses_[rank_];
  if (theirs.empty() || ++call.attempts > kMostAttempts) return false;
  const Port& port = theirs[call.number % theirs.size()];
  const Resolved target = resolve(port.host, port.number);
  if (!target) return false;
  call.greeted = false;
  call.received = 0;
  call.socket =
      Descriptor(socket(target->ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
  if (!call.socket) {
    if (is_shortage(errno)) error_ = errno;
    return false;
  }
  stop_pacing(call.socket, port);
  // Where two interfaces have routes to the peer, only the source address can pick one.
  const Resolved source = resolve(own[call.number % own.size()].host, 0);
  if (own.size() > 1 && source && source->ai_family == target->ai_family) {
    set_option(call.socket, IPPROTO_IP, IP_BIND_ADDRESS_NO_PORT, 1);
    if (bind(call.socket.get(), source->ai_addr, source->ai_addrlen)) return false;
  }
  return !::connect(call.socket.get(), target->ai_addr, target->ai_addrlen) || errno == EINPROGRESS;
}

// A caller says nothing after its greeting until it has an answer, so more than that ends the call.
Switchboard::Hearing Switchboard::hear(Call& call) const {
  char extra;
  const std::size_t missing = sizeof call.heard - call.received;
  char* rest = missing ? reinterpret_cast<char*>(&call.heard) + call.received : &extra;
  const ssize_t count = recv(call.socket.get(), rest, missing ? missing : 1, 0);
  if (count < 0 && errno == EAGAIN) return Hearing::incomplete;
  if (count <= 0 || !missing) return Hearing::ended;
  return (call.received += count) < sizeof call.heard ? Hearing::incomplete : Hearing::complete;
}

Switchboard::Greeting Switchboard::greeting(int from, int to, unsigned number, bool answers) const {
  const std::uint64_t claim =
      std::uint64_t(from) << 36 | std::uint64_t(to) << 8 | number << 1 | answers;
  return {static_cast<std::uint32_t>(from), number, prove(key_, claim)};
}

void Switchboard::open(Line& line, Call& call) {
  set_option(call.socket, IPPROTO_TCP, TCP_NODELAY, 1);
  line.socket = std::move(call.socket);
  line.state_.store(Line::State::open, std::memory_order_release);
}

}  // namespace plait
