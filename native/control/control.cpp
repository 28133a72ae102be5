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
constexpr std::uint64_t kPartingRecords = 32;

std::unique_lock<std::mutex> hold() { return std::unique_lock(ControlThread::get().mutex); }

}  // namespace

Control::Control(Connections& connections, std::vector<Descriptor> sockets, Witness& witness,
                 const ControlSettings& settings)
    : heartbeat_timeout(settings.heartbeat_timeout),
      connections_(connections),
      witness_(witness),
      name_(settings.name),
      heartbeat_interval_(std::clamp<Duration>(heartbeat_timeout / 8, 1ms, kLongestHeartbeat)),
      pulses_(sockets.size()),
      positions_(sockets.size()),
      desk_(sockets.size() > 1 ? settings.desk : "") {
  for (Descriptor& socket : sockets) {
    const int peer = sockets_.size();
    const bool has_socket = news_.peers.emplace_back().has_socket =
        socket || peer == connections.rank;
    PeerSocket* pending =
        has_socket ? nullptr : &connections.connector.socket_for(peer, kControlSocket);
    sockets_.push_back({std::move(socket), {}, {}, pending});
  }
  if (sockets_.size() == 1) return;
  // From this frame on, peers may take this rank's silence for its host's.
  const std::string hello = encode(Report{{}, witness_.position()});
  ControlThread::get().add(*this);
  const auto lock = hold();
  for (ControlSocket& socket : sockets_) send(socket, hello);
}

Control::~Control() {
  if (sockets_.size() == 1) return;
  Parting parting{{}, witness_.position()};
  const std::uint64_t issued = parting.position.issued;
  for (std::uint64_t back = 0; back < std::min(kPartingRecords, issued); ++back) {
    parting.records.push_back(witness_.record(issued - back));
  }
  const std::string bytes = encode(parting);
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
  if (std::exchange(news_.peers[peer].has_socket, true)) return;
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
    PeerNews& news = news_.peers[peer];
    if (!news.has_socket || peer == connections_.rank || news.ending == Ending::closed) continue;
    // With bytes unsent the peer is frozen, and probes would pile up.
    if (sockets_[peer].unsent.empty()) send(sockets_[peer], bytes);
    Pulse& pulse = pulses_[peer];
    if (!pulse.asked) {
      pulse.asked = now;
      continue;
    }
    // One that has never spoken may still be in the last steps of start-up.
    const Duration limit = std::max(heartbeat_timeout, pulse.heard ? 0s : kHeartbeatTimeout);
    if ((pulse.missed += tick) < limit || std::exchange(news.silent, true)) continue;
    changed_ = true;
    ring(connections_.own().doorbell);
  }
}

void Control::forget_records() {
  const auto lock = hold();
  for (PeerNews& peer : news_.peers) peer.record.reset();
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

void Control::excuse(const Excuse& excuse) {
  const auto lock = hold();
  excused_ = encode(excuse);
  for (ControlSocket& socket : sockets_) send(socket, excused_);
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

void Control::post(const Note& note) {
  const std::string bytes = encode(note);
  const auto lock = hold();
  posted_ += bytes;
  for (ControlSocket& socket : sockets_) {
    if (socket.fd) send(socket, bytes);
  }
}

std::vector<std::pair<int, Note>> Control::take_notes() {
  const auto lock = hold();
  return std::exchange(notes_, {});
}

void Control::refresh(News& news) {
  const auto lock = hold();
  if (std::exchange(changed_, false)) news = news_;
}

News Control::news() {
  const auto lock = hold();
  return news_;
}

std::vector<Position> Control::positions() {
  const auto lock = hold();
  return all_positions();
}

Position Control::own_position() {
  Position position = witness_.position();
  if (!position.waiting.empty()) return position;
  for (Control* other : ControlThread::get().controls()) {
    const std::string waiting = other->witness_.position().waiting;
    if (!waiting.empty()) position.elsewhere = waiting + " of communicator \"" + other->name_ + '"';
  }
  return position;
}

std::vector<Position> Control::all_positions() {
  std::vector<Position> positions = positions_;
  const Position& own = positions[connections_.rank] = own_position();
  for (int peer = 0; peer < std::ssize(sockets_); ++peer) {
    if (peer == connections_.rank) continue;
    Position& position = positions[peer];
    const std::optional<Time>& asked = pulses_[peer].asked;
    position.left = news_.peers[peer].has_left();
    position.unanswered = asked ? to_seconds(Clock::now() - *asked) : 0;
    // A peer on this host shows how far it has come even if it is frozen or dead. The call is
    // known to be like this rank's only if this rank has got through it.
    const std::uint64_t issued = connections_.issued_by(peer).value_or(0);
    if (issued <= position.issued) continue;
    position.issued = issued;
    position.last = numbered(issued, issued <= own.finished ? witness_.record(issued).call : "");
    position.waiting.clear();
  }
  return positions;
}

// A visitor asks once for the peers to be probed, and then comes back for their answers.
std::string Control::answer_visitor(char question) {
  if (question == '?') {
    for (int peer = 0; peer < std::ssize(sockets_); ++peer) connect(peer);
    send_probes(0);
  }
  return encode(Overview{name_, witness_.history(), all_positions()});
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
  desk_.watch(fds);
}

void Control::serve() {
  bool news = connections_.connector.serve();
  for (std::size_t peer = 0; peer < sockets_.size(); ++peer) news |= serve(peer);
  changed_ |= news;
  if (news) ring(connections_.own().doorbell);
  desk_.serve([&](char question) { return answer_visitor(question); });
}

bool Control::take_socket(int peer) {
  ControlSocket& socket = sockets_[peer];
  const PeerSocket::State state = socket.pending->state();
  if (state == PeerSocket::State::open) {
    socket.fd = std::move(std::exchange(socket.pending, nullptr)->fd);
    news_.peers[peer].has_socket = pulses_[peer].heard = true;
    send(socket, announced_ + excused_ + posted_);
    if (!socket.unsent.empty()) ControlThread::get().wake();
  } else if (state == PeerSocket::State::failed) {
    end(peer, Ending::unreached, Clock::now() + kHearsayGrace);
  }
  return !socket.pending;
}

void Control::end(int peer, Ending ending, Time from) {
  sockets_[peer] = {};
  connections_.note_departure(peer);
  news_.peers[peer].ending = ending;
  news_.peers[peer].left = from;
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
                        news_.peers[peer].parting;
    end(peer, closed ? Ending::closed : Ending::reset, Clock::now());
    return true;
  }

  bool news = std::exchange(news_.peers[peer].silent, false);
  pulses_[peer].missed = {};
  pulses_[peer].heard = true;
  socket.received.append(bytes, count);
  try {
    while (std::optional<Frame> frame = decode(socket.received, sockets_.size())) {
      news |= take(peer, *frame);
    }
  } catch (const std::exception&) {
    end(peer, Ending::reset, Clock::now());
    return true;
  }
  return news;
}

// Returns whether the watchdog should hear of it.
bool Control::take(int peer, Frame& frame) {
  PeerNews& news = news_.peers[peer];
  const auto locate = [&](Position& position) {
    news.issued = position.issued;
    news.answered = Clock::now();
    positions_[peer] = std::move(position);
    pulses_[peer].asked.reset();
  };
  if (const auto* probe = std::get_if<Probe>(&frame)) {
    send(sockets_[peer], encode(Report{witness_.record(probe->subject), own_position()}));
  } else if (auto* report = std::get_if<Report>(&frame)) {
    locate(report->position);
    if (report->record.subject) news.record = std::move(report->record);
    return true;
  } else if (auto* parting = std::get_if<Parting>(&frame)) {
    locate(parting->position);
    news.parting = std::move(parting->records);
    return true;
  } else if (auto* excuse = std::get_if<Excuse>(&frame)) {
    news.excused = Clock::now();
    std::erase(excuse->ranks, connections_.rank);
    for (int rank : excuse->ranks) {
      connect(rank);
      send(sockets_[rank], encode(Probe{}));
    }
    news.excuse = excuse->detail.empty() ? std::nullopt : std::optional(std::move(*excuse));
    return true;
  } else if (auto* tally = std::get_if<Tally>(&frame)) {
    if (tally->wants_answer)
      send(sockets_[peer], encode(tallies_.empty() ? Tally{} : tallies_[peer]));
    news.tally = std::move(*tally);
    return true;
  } else if (auto* note = std::get_if<Note>(&frame)) {
    notes_.emplace_back(peer, std::move(*note));
  } else if (auto* failure = std::get_if<Failure>(&frame)) {
    if (failure->sequence >= failed_from()) return false;
    failed_from_.store(failure->sequence, std::memory_order_relaxed);
    spread(*failure);
    news_.failure = std::move(*failure);
    return true;
  }
  return false;
}

}  // namespace plait
