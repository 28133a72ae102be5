#include "control/control.h"

#include <sys/socket.h>

#include <algorithm>
#include <cerrno>

#include "control/control_thread.h"

namespace plait {

namespace {

// A peer that left before it had a control socket could not say why. Others get this long to pass
// that on.
constexpr Duration kHearsayGrace = 200ms;

constexpr Duration kLongestHeartbeat = 400ms;

// A rank that only sends may close while this many of its calls have yet to be checked.
constexpr std::uint64_t kGoodbyeRecords = 32;

std::unique_lock<std::mutex> hold() { return std::unique_lock(ControlThread::get().mutex); }

}  // namespace

Control::Control(Connections& connections, std::vector<Descriptor> sockets,
                 StatusProvider& provider, const ControlSettings& settings)
    : heartbeat_timeout(settings.heartbeat_timeout),
      connections_(connections),
      provider_(provider),
      name_(settings.name),
      heartbeat_interval_(std::clamp<Duration>(heartbeat_timeout / 8, 1ms, kLongestHeartbeat)),
      heartbeats_(sockets.size()),
      statuses_(sockets.size()),
      status_server_(sockets.size() > 1 ? settings.status_socket : "") {
  for (Descriptor& socket : sockets) {
    const int peer = sockets_.size();
    const bool has_socket = states_.peers.emplace_back().has_socket =
        socket || peer == connections.rank;
    PeerSocket* pending =
        has_socket ? nullptr : &connections.connector.socket_for(peer, kControlSocket);
    sockets_.push_back({std::move(socket), {}, {}, pending});
  }
  if (sockets_.size() == 1) return;
  // From this frame on, peers may take this rank's silence for its host's.
  const std::string hello = encode(Report{{}, provider_.status()});
  ControlThread::get().add(*this);
  const auto lock = hold();
  for (ControlSocket& socket : sockets_) send(socket, hello);
}

Control::~Control() {
  if (sockets_.size() == 1) return;
  Goodbye goodbye{{}, provider_.status()};
  const std::uint64_t issued = goodbye.status.issued;
  for (std::uint64_t back = 0; back < std::min(kGoodbyeRecords, issued); ++back) {
    goodbye.records.push_back(provider_.record(issued - back));
  }
  const std::string bytes = encode(goodbye);
  for (const auto lock = hold(); ControlSocket& socket : sockets_) send(socket, bytes);
  ControlThread::get().remove(*this);
}

void Control::reach(int peer) {
  const auto lock = hold();
  connect(peer);
}

void Control::reach_all() {
  const auto lock = hold();
  for (int peer = 0; peer < std::ssize(sockets_); ++peer) connect(peer);
}

void Control::connect(int peer) {
  if (std::exchange(states_.peers[peer].has_socket, true)) return;
  changed_ = true;
  connections_.connector.connect(peer, kControlSocket);
}

void Control::probe(std::uint64_t subject) {
  const auto lock = hold();
  send_probes(subject);
}

Time Control::beat(std::uint64_t subject) {
  const auto lock = hold();
  if (Clock::now() >= probed_ + heartbeat_interval_) send_probes(subject);
  return probed_ + heartbeat_interval_;
}

void Control::send_probes(std::uint64_t subject) {
  const std::string bytes = encode(Probe{subject});
  const Time now = Clock::now();
  // A longer gap is this rank's own: it was not waiting, or the whole job was suspended.
  const Duration tick = std::min(now - std::exchange(probed_, now), 2 * heartbeat_interval_);
  for (int peer = 0; peer < std::ssize(sockets_); ++peer) {
    PeerState& peer_state = states_.peers[peer];
    if (!peer_state.has_socket || peer == connections_.rank || peer_state.ending == Ending::closed)
      continue;
    // With bytes unsent the peer is frozen, and probes would pile up.
    if (sockets_[peer].unsent.empty()) send(sockets_[peer], bytes);
    Heartbeat& heartbeat = heartbeats_[peer];
    if (!heartbeat.asked) {
      heartbeat.asked = now;
      continue;
    }
    // One that has never spoken may still be in the last steps of start-up.
    const Duration limit =
        std::max<Duration>(heartbeat_timeout, heartbeat.heard ? 0s : kHeartbeatTimeout);
    if ((heartbeat.missed += tick) < limit || std::exchange(peer_state.silent, true)) continue;
    changed_ = true;
    ring(connections_.own().doorbell);
  }
}

void Control::forget_records() {
  const auto lock = hold();
  for (PeerState& peer : states_.peers) peer.record.reset();
  changed_ = true;
}

void Control::announce(const Failure& failure) {
  const auto lock = hold();
  spread(failure);
}

void Control::spread(const Failure& failure) {
  announced_ = encode(failure);
  for (ControlSocket& socket : sockets_) send(socket, announced_);
}

void Control::report_cause(const FailureCause& cause) {
  const auto lock = hold();
  cause_ = encode(cause);
  for (ControlSocket& socket : sockets_) send(socket, cause_);
}

void Control::publish(std::vector<Tally> tallies) {
  const auto lock = hold();
  tallies_ = std::move(tallies);
  for (int peer = 0; peer < std::ssize(sockets_); ++peer) {
    Tally tally = tallies_[peer];
    if (tally.sent) connect(peer);
    tally.wants_answer = true;
    send(sockets_[peer], encode(tally));
  }
}

void Control::post(const ControlMessage& message) {
  const std::string bytes = encode(message);
  const auto lock = hold();
  posted_ += bytes;
  for (ControlSocket& socket : sockets_) {
    if (socket.fd) send(socket, bytes);
  }
}

std::vector<std::pair<int, ControlMessage>> Control::take_messages() {
  const auto lock = hold();
  return std::exchange(messages_, {});
}

void Control::refresh(PeerStates& states) {
  const auto lock = hold();
  if (std::exchange(changed_, false)) states = states_;
}

PeerStates Control::peer_states() {
  const auto lock = hold();
  return states_;
}

std::vector<RankStatus> Control::statuses() {
  const auto lock = hold();
  return all_statuses();
}

RankStatus Control::own_status() {
  RankStatus status = provider_.status();
  if (!status.waiting.empty()) return status;
  for (Control* other : ControlThread::get().controls()) {
    const std::string waiting = other->provider_.status().waiting;
    if (!waiting.empty()) status.elsewhere = waiting + " of communicator \"" + other->name_ + '"';
  }
  return status;
}

std::vector<RankStatus> Control::all_statuses() {
  std::vector<RankStatus> statuses = statuses_;
  const RankStatus& own = statuses[connections_.rank] = own_status();
  for (int peer = 0; peer < std::ssize(sockets_); ++peer) {
    if (peer == connections_.rank) continue;
    RankStatus& status = statuses[peer];
    const std::optional<Time>& asked = heartbeats_[peer].asked;
    status.left = states_.peers[peer].has_left();
    status.unanswered = asked ? to_seconds(Clock::now() - *asked) : 0;
    // A peer on this host shows how far it has come even if it is frozen or dead. The call is
    // known to be like this rank's only if this rank has got through it.
    const std::uint64_t issued = connections_.issued_by(peer).value_or(0);
    if (issued <= status.issued) continue;
    status.issued = issued;
    status.last = numbered(issued, issued <= own.finished ? provider_.record(issued).call : "");
    status.waiting.clear();
  }
  return statuses;
}

// A status client asks once for the peers to be probed, and then comes back for their answers.
std::string Control::answer_client(char question) {
  if (question == '?') {
    for (int peer = 0; peer < std::ssize(sockets_); ++peer) connect(peer);
    send_probes(0);
  }
  return encode(Overview{name_, provider_.history(), all_statuses()});
}

void Control::send(ControlSocket& socket, const std::string& bytes) {
  if (socket.pending && socket.pending->state() != PeerSocket::State::unused)
    socket.unsent += bytes;
  if (!socket.fd) return;
  const bool was_waiting = !socket.unsent.empty();
  socket.unsent += bytes;
  const ssize_t sent = ::send(socket.fd.get(), socket.unsent.data(), socket.unsent.size(),
                              MSG_NOSIGNAL | MSG_DONTWAIT);
  // A socket's end is noticed by reading it, after whatever the peer said last. The kernel reports
  // an error only once, though, and the read would then take it for an orderly close.
  socket.has_erred |= sent < 0 && errno != EAGAIN;
  socket.unsent.erase(0, sent >= 0 ? sent : socket.has_erred ? socket.unsent.size() : 0);
  if (!was_waiting && !socket.unsent.empty()) ControlThread::get().wake();
}

void Control::watch(std::vector<pollfd>& fds) const {
  for (const ControlSocket& socket : sockets_) {
    const short events = socket.unsent.empty() ? POLLIN : POLLIN | POLLOUT;
    if (socket.fd) fds.push_back({socket.fd.get(), events, 0});
  }
  connections_.connector.watch(fds);
  status_server_.watch(fds);
}

void Control::serve() {
  bool changed = connections_.connector.serve();
  for (std::size_t peer = 0; peer < sockets_.size(); ++peer) changed |= serve(peer);
  changed_ |= changed;
  if (changed) ring(connections_.own().doorbell);
  status_server_.serve([&](char question) { return answer_client(question); });
}

bool Control::take_socket(int peer) {
  ControlSocket& socket = sockets_[peer];
  const PeerSocket::State state = socket.pending->state();
  if (state == PeerSocket::State::open) {
    socket.fd = std::move(std::exchange(socket.pending, nullptr)->fd);
    states_.peers[peer].has_socket = heartbeats_[peer].heard = true;
    send(socket, announced_ + cause_ + posted_);
    if (!socket.unsent.empty()) ControlThread::get().wake();
  } else if (state == PeerSocket::State::failed) {
    end(peer, Ending::unreached, Clock::now() + kHearsayGrace);
  }
  return !socket.pending;
}

void Control::end(int peer, Ending ending, Time from) {
  sockets_[peer] = {};
  connections_.note_departure(peer);
  states_.peers[peer].ending = ending;
  states_.peers[peer].left = from;
}

bool Control::serve(int peer) {
  ControlSocket& socket = sockets_[peer];
  if (socket.pending) return take_socket(peer);
  if (!socket.fd) return false;
  if (!socket.unsent.empty()) send(socket, {});
  char bytes[16384];
  const ssize_t count = recv(socket.fd.get(), bytes, sizeof bytes, MSG_DONTWAIT);
  if (count < 0 && errno == EAGAIN) return false;
  if (count <= 0) {
    const bool closed = (count == 0 && !socket.has_erred) || connections_.shares_memory(peer) ||
                        states_.peers[peer].goodbye;
    end(peer, closed ? Ending::closed : Ending::reset, Clock::now());
    return true;
  }

  bool changed = std::exchange(states_.peers[peer].silent, false);
  heartbeats_[peer].missed = {};
  heartbeats_[peer].heard = true;
  socket.received.append(bytes, count);
  try {
    while (std::optional<Frame> frame = decode(socket.received, sockets_.size())) {
      changed |= take(peer, *frame);
    }
  } catch (const std::exception&) {
    end(peer, Ending::reset, Clock::now());
    return true;
  }
  return changed;
}

// Returns whether the watchdog should hear of it.
bool Control::take(int peer, Frame& frame) {
  PeerState& peer_state = states_.peers[peer];
  const auto locate = [&](RankStatus& status) {
    peer_state.issued = status.issued;
    peer_state.answered = Clock::now();
    statuses_[peer] = std::move(status);
    heartbeats_[peer].asked.reset();
  };
  if (const auto* probe = std::get_if<Probe>(&frame)) {
    send(sockets_[peer], encode(Report{provider_.record(probe->subject), own_status()}));
  } else if (auto* report = std::get_if<Report>(&frame)) {
    locate(report->status);
    if (report->record.subject) peer_state.record = std::move(report->record);
    return true;
  } else if (auto* goodbye = std::get_if<Goodbye>(&frame)) {
    locate(goodbye->status);
    peer_state.goodbye = std::move(goodbye->records);
    return true;
  } else if (auto* cause = std::get_if<FailureCause>(&frame)) {
    peer_state.cause_at = Clock::now();
    std::erase(cause->ranks, connections_.rank);
    for (int rank : cause->ranks) {
      connect(rank);
      send(sockets_[rank], encode(Probe{}));
    }
    peer_state.cause = cause->detail.empty() ? std::nullopt : std::optional(std::move(*cause));
    return true;
  } else if (auto* tally = std::get_if<Tally>(&frame)) {
    if (tally->wants_answer)
      send(sockets_[peer], encode(tallies_.empty() ? Tally{} : tallies_[peer]));
    peer_state.tally = std::move(*tally);
    return true;
  } else if (auto* message = std::get_if<ControlMessage>(&frame)) {
    messages_.emplace_back(peer, std::move(*message));
  } else if (auto* failure = std::get_if<Failure>(&frame)) {
    if (failure->sequence >= failed_from()) return false;
    failed_from_.store(failure->sequence, std::memory_order_relaxed);
    spread(*failure);
    states_.failure = std::move(*failure);
    return true;
  }
  return false;
}

}  // namespace plait
