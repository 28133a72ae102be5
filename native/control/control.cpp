#include "control/control.h"

#include <algorithm>

#include "control/control_thread.h"

namespace plait {

namespace {

constexpr Duration kLongestHeartbeat = 400ms;

// A rank that only sends may close while this many of its calls have yet to be checked.
constexpr std::uint64_t kGoodbyeRecords = 32;

constexpr auto hold = ControlThread::hold;

}  // namespace

Control::Control(Connections& connections, ControlSockets& sockets, StatusProvider& provider,
                 const ControlSettings& settings)
    : heartbeat_timeout(settings.heartbeat_timeout),
      connections_(connections),
      sockets_(sockets),
      provider_(provider),
      name_(settings.name),
      context_(connections.members[connections.rank].context.number),
      heartbeat_interval_(std::clamp<Duration>(heartbeat_timeout / 8, 1ms, kLongestHeartbeat)),
      heartbeats_(size()) {
  states_.peers.resize(size());
  states_.peers[connections.rank].has_socket = true;
  if (size() == 1) return;
  for (int peer = 0; peer < size(); ++peer) ranks_.emplace_back(process_of(peer), peer);
  std::ranges::sort(ranks_);
  const auto lock = hold();
  // A peer may have said its last words and left by now.
  sockets_.attach(context_, *this);
  for (const auto& [process, peer] : ranks_) review(process, false);
}

Control::~Control() {
  // A peer that gets the goodbye frees its FIFOs, if it finds this rank closed.
  connections_.stop();
  connections_.close();
  if (size() == 1) return;
  Goodbye goodbye{{}, provider_.status()};
  const std::uint64_t issued = goodbye.status.issued;
  for (std::uint64_t back = 0; back < std::min(kGoodbyeRecords, issued); ++back) {
    goodbye.records.push_back(provider_.record(issued - back));
  }
  const auto lock = hold();
  for (int peer = 0; peer < size(); ++peer) {
    if (peer == connections_.rank) continue;
    goodbye.sent = connections_.sent_to(peer);
    if (!goodbye.sent.empty()) connect(peer);
    if (states_.peers[peer].has_socket) send(peer, encode(goodbye));
  }
  sockets_.detach(context_);
}

int Control::rank_of(int process) const {
  const auto found = std::ranges::lower_bound(ranks_, std::pair(process, 0));
  return found != ranks_.end() && found->first == process ? found->second : -1;
}

void Control::reach(int peer) {
  const auto lock = hold();
  connect(peer);
}

void Control::reach_all() {
  const auto lock = hold();
  for (int peer = 0; peer < size(); ++peer) connect(peer);
}

// Start-up has done this for the pool's first communicator.
void Control::connect_first_peers() {
  for (int peer : first_control_peers(connections_.rank, size())) connect(peer);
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
  const std::string frame = encode(Probe{subject});
  const Time now = Clock::now();
  // A longer gap is this rank's own: it was not waiting, or the whole job was suspended.
  const Duration tick = std::min(now - std::exchange(probed_, now), 2 * heartbeat_interval_);
  for (int peer = 0; peer < size(); ++peer) {
    PeerState& peer_state = states_.peers[peer];
    if (!peer_state.has_socket || peer == connections_.rank || peer_state.ending == Ending::closed)
      continue;
    if (!sockets_.is_backed_up(process_of(peer))) send(peer, frame);
    if (note_life(peer)) note_change();
    Heartbeat& heartbeat = heartbeats_[peer];
    if (!heartbeat.asked) {
      heartbeat.asked = now;
      continue;
    }
    // One that has never spoken may still be in the last steps of start-up.
    const Duration limit =
        std::max<Duration>(heartbeat_timeout, heartbeat.reads ? 0s : kHeartbeatTimeout);
    if ((heartbeat.missed += tick) >= limit && !std::exchange(peer_state.silent, true))
      note_change();
  }
}

// Whatever a process says shows that it is there. Returns whether the peer was taken for silent.
bool Control::note_life(int peer) {
  Heartbeat& heartbeat = heartbeats_[peer];
  const std::uint64_t reads = sockets_.peer(process_of(peer)).reads;
  if (std::exchange(heartbeat.reads, reads) == reads) return false;
  heartbeat.missed = {};
  return std::exchange(states_.peers[peer].silent, false);
}

void Control::note_change() {
  changed_ = true;
  connections_.doorbell.ring();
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
  connect_first_peers();
  send_to_all(announced_ = encode(failure));
}

void Control::report_cause(const FailureCause& cause) {
  const auto lock = hold();
  if (!cause.detail.empty()) connect_first_peers();
  send_to_all(cause_ = encode(cause));
}

void Control::publish(std::vector<Tally> tallies, bool wants_answers) {
  const auto lock = hold();
  tallies_ = std::move(tallies);
  if (wants_answers) connect_first_peers();
  for (int peer = 0; peer < size(); ++peer) {
    Tally tally = tallies_[peer];
    if (tally.sent) connect(peer);
    tally.wants_answer = wants_answers;
    if (states_.peers[peer].has_socket) send(peer, encode(tally));
  }
}

void Control::post(const ControlMessage& message) {
  const auto lock = hold();
  const std::string& frame = posted_.emplace_back(encode(message));
  for (int peer = 0; peer < size(); ++peer) {
    if (sockets_.is_open(process_of(peer))) send(peer, frame);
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
  for (const ControlSockets* pool : ControlThread::get().pools()) {
    for (const auto& [context, other] : pool->controls()) {
      if (!other->provider_.is_waiting()) continue;
      const std::string waiting = other->provider_.status().waiting;
      if (waiting.empty()) continue;
      status.elsewhere = waiting + " of communicator \"" + other->name_ + '"';
      return status;
    }
  }
  return status;
}

std::vector<RankStatus> Control::all_statuses() {
  std::vector<RankStatus> statuses(size());
  const RankStatus& own = statuses[connections_.rank] = own_status();
  for (int peer = 0; peer < size(); ++peer) {
    if (peer == connections_.rank) continue;
    const auto given = statuses_.find(peer);
    RankStatus& status = statuses[peer] =
        given == statuses_.end() ? sockets_.peer(process_of(peer)).identity : given->second;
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
std::string Control::answer_client(bool probes) {
  if (probes) {
    for (int peer = 0; peer < size(); ++peer) connect(peer);
    send_probes(0);
  }
  return encode(Overview{name_, provider_.history(), all_statuses()});
}

ListingEntry Control::entry() const {
  const Member& first = connections_.members[0];
  ListingEntry entry{context_, static_cast<std::uint32_t>(size()),
                     static_cast<std::uint32_t>(first.process), first.context.number};
  // Ranks may be on one machine and yet use the network.
  const std::string host = own_identity().host;
  for (int peer = 0; peer < size(); ++peer) {
    const std::string& theirs = sockets_.peer(process_of(peer)).identity.host;
    if (!connections_.shares_memory(peer) && theirs != host) continue;
    entry.processes.push_back(process_of(peer));
    entry.ranks.push_back(peer);
  }
  return entry;
}

void Control::send(int peer, std::span<const std::string> frames) {
  const Member& member = connections_.members[peer];
  sockets_.send(member.process, {member.context.number, context_}, frames);
}

void Control::send_to_all(const std::string& frame) {
  for (int peer = 0; peer < size(); ++peer) send(peer, frame);
}

// Something has changed about that process's socket.
void Control::review(int process, bool has_opened) {
  const int peer = rank_of(process);
  if (peer < 0) return;
  const ControlSockets::Peer& known = sockets_.peer(process);
  PeerState& peer_state = states_.peers[peer];
  peer_state.has_socket = known.has_socket;
  if (!peer_state.has_left()) {
    peer_state.ending = known.ending;
    peer_state.left = known.left;
  }
  note_life(peer);
  note_change();
  if (!has_opened) return;
  // The report draws a goodbye from a peer that has closed the communicator.
  const std::string frames[] = {encode(Report{{}, provider_.status()}), announced_, cause_};
  send(peer, frames);
  send(peer, posted_);
}

bool Control::take(int process, std::string& bytes) try {
  const int peer = rank_of(process);
  std::optional<Frame> frame = decode(bytes, size());
  if (peer < 0 || !frame) return false;
  if (note_life(peer) | take(peer, *frame)) note_change();
  return true;
} catch (const std::runtime_error&) {
  return false;
}

void Control::take_goodbye(int peer, Goodbye& goodbye) {
  PeerState& peer_state = states_.peers[peer];
  peer_state.ending = Ending::closed;
  peer_state.left = Clock::now() + (goodbye.is_belated ? kHearsayGrace : 0ms);
  if (!goodbye.is_belated) peer_state.goodbye = std::move(goodbye.records);
  peer_state.sent = std::move(goodbye.sent);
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
    send(peer, encode(Report{provider_.record(probe->subject), own_status()}));
  } else if (auto* report = std::get_if<Report>(&frame)) {
    locate(report->status);
    if (report->record.subject) peer_state.record = std::move(report->record);
    return true;
  } else if (auto* goodbye = std::get_if<Goodbye>(&frame)) {
    if (peer_state.has_left()) return false;
    if (!goodbye->is_belated) locate(goodbye->status);
    take_goodbye(peer, *goodbye);
    return true;
  } else if (auto* cause = std::get_if<FailureCause>(&frame)) {
    peer_state.cause_at = Clock::now();
    std::erase(cause->ranks, connections_.rank);
    for (int rank : cause->ranks) {
      connect(rank);
      send(rank, encode(Probe{}));
    }
    peer_state.cause = cause->detail.empty() ? std::nullopt : std::optional(std::move(*cause));
    return true;
  } else if (auto* tally = std::get_if<Tally>(&frame)) {
    if (tally->wants_answer) send(peer, encode(tallies_.empty() ? Tally{} : tallies_[peer]));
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
