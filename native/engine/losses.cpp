// The watchdog's verdicts on peers that have left, have fallen silent, or cannot be reached.

#include <algorithm>

#include "engine/flight_recorder.h"
#include "engine/watchdog.h"

namespace plait {

namespace {

// For what a departed peer may have sent over a transport that cannot tell. One that has closed in
// good order has most likely sent all that it should.
constexpr Duration kGoodbyeGrace = 200ms, kDeathGrace = 40ms;

// A peer's control socket may close well after its data socket has.
constexpr Duration kBrokenGrace = 1s;

// A data socket is checked once it has held up a call for this long, and heartbeats get this much
// longer to find first that the whole host is silent.
constexpr Duration kDataSocketCheck = 1s;

// A rank that leaves this long after an error has got over it.
constexpr Duration kCauseLasts = 60s;

// A heartbeat timeout of this or more means none.
constexpr Duration kNever = 24h * 365;

std::optional<std::uint64_t> sent_on(unsigned channel, const PeerState& peer_state) {
  if (!peer_state.sent) return std::nullopt;
  const auto found = std::ranges::find(*peer_state.sent, channel, &SentCount::channel);
  return found == peer_state.sent->end() ? 0 : found->messages;
}

bool from_anyone(const Request* request) { return request->peer < 0 && request->wanted; }

}  // namespace

bool Watchdog::is_lost(const Endpoint* end, Time now) {
  const PeerState& peer_state = states_.peers[end->peer];
  if (!peer_state.has_left() || end->in_transit(sent_on(end->channel, peer_state))) return false;
  const Duration grace = peer_state.goodbye ? kGoodbyeGrace : kDeathGrace;
  return due(peer_state.left + (end->tracks_transit() ? 0ms : grace), now);
}

// A peer on this host is there until its control socket closes. If it does not answer, it is only
// frozen.
bool Watchdog::is_silent(int peer) const {
  const PeerState& peer_state = states_.peers[peer];
  return peer_state.silent && !peer_state.has_left() && !connections_.shares_memory(peer);
}

std::optional<Failure> Watchdog::find_departure(const WaitState& state, Time now) {
  std::vector<int> departed = state.departed_peers;
  std::uint64_t subject = 0;
  if (lender_ >= 0 && states_.peers[lender_].has_left()) departed.push_back(lender_);
  for (const Endpoint* end : state.blockers) {
    if (!is_lost(end, now)) continue;
    departed.push_back(end->peer);
    if (end->channel != kP2pChannel) subject = state.collective->sequence;
  }
  // There is no need to wait for a late third rank to find that one will never make this call.
  for (int peer = 0; state.collective && peer < size(); ++peer) {
    const PeerState& peer_state = states_.peers[peer];
    if (!peer_state.has_left()) continue;
    const auto issued = peer_state.goodbye ? peer_state.issued : connections_.issued_by(peer);
    if (!issued || *issued >= state.collective->sequence) continue;
    departed.push_back(peer);
    subject = state.collective->sequence;
  }
  if (std::ranges::any_of(state.p2p, from_anyone)) {
    // One peer that is still there is enough to go on waiting.
    const auto hope = std::ranges::find_if(state.p2p_receivers, [&](const Endpoint* end) {
      return end->peer != rank_ && !is_lost(end, now) && !is_silent(end->peer);
    });
    if (hope != state.p2p_receivers.end()) reach((*hope)->peer);
    for (const Endpoint* end : state.p2p_receivers) {
      if (end->peer != rank_ && hope == state.p2p_receivers.end()) departed.push_back(end->peer);
    }
  }
  if (departed.empty()) return std::nullopt;
  Failure loss = blame(std::move(departed), subject);
  const auto stranded = std::ranges::find_if(state.p2p, [&](const Request* request) {
    return request->kind == Request::Kind::send && std::ranges::count(loss.ranks, request->peer);
  });
  if (loss.detail.empty() && stranded != state.p2p.end()) {
    loss.detail = "it exited, was killed or closed the communicator, and never received " +
                  rank_name(rank_) + "'s " + describe(p2p_call_of(**stranded));
  }
  return loss;
}

Failure Watchdog::blame(std::vector<int> departed, std::uint64_t subject) const {
  Failure loss{.kind = Failure::Kind::lost, .subject = subject};
  if (std::ranges::all_of(departed, [&](int peer) { return is_silent(peer); })) {
    loss.kind = Failure::Kind::silent;
    loss.detail = rank_name(rank_) + "'s heartbeats had no answer for " +
                  in_seconds(control_.heartbeat_timeout);
  }
  for (int peer : departed) {
    const PeerState& peer_state = states_.peers[peer];
    if (!peer_state.cause || is_silent(peer) ||
        (peer_state.has_left() && peer_state.left >= peer_state.cause_at + kCauseLasts)) {
      loss.ranks.push_back(peer);
    } else {
      // A rank that has answered since had left only the other communicator.
      std::ranges::copy_if(peer_state.cause->ranks, std::back_inserter(loss.ranks), [&](int rank) {
        return states_.peers[rank].has_left() || states_.peers[rank].answered < peer_state.cause_at;
      });
      if (!peer_state.cause->silent || loss.ranks.empty()) continue;
      loss.kind = Failure::Kind::silent;
      loss.detail = rank_name(peer) + " found that on another communicator, and has left";
    }
  }
  if (loss.ranks.empty()) {
    loss.detail = "its last error was: " + states_.peers[departed[0]].cause->detail;
    loss.ranks = std::move(departed);
  }
  loss.ranks = distinct(std::move(loss.ranks));
  return loss;
}

std::optional<Failure> Watchdog::known_loss() const {
  std::vector<int> departed;
  for (int peer = 0; peer < size(); ++peer) {
    if (states_.peers[peer].has_left() || is_silent(peer)) departed.push_back(peer);
  }
  if (departed.empty()) return std::nullopt;
  return blame(std::move(departed), 0);
}

std::optional<Failure> Watchdog::find_death(std::span<Endpoint* const> receivers, Time now) {
  if (states_.failure) return states_.failure;
  std::vector<int> dead;
  for (const Endpoint* end : receivers) {
    if (end->peer == rank_) continue;
    if (!is_lost(end, now) && !is_silent(end->peer)) {
      reach(end->peer);
      if (!connections_.shares_memory(end->peer)) control_.beat(0);
      return std::nullopt;
    }
    // Only a rank that closes in good order sends a final tally.
    const PeerState& peer_state = states_.peers[end->peer];
    const bool is_orderly = peer_state.tally && peer_state.tally->is_final;
    if (!is_orderly && peer_state.ending != Ending::unreached) dead.push_back(end->peer);
  }
  if (dead.empty()) return std::nullopt;
  return blame(std::move(dead), 0);
}

// A collective concerns all ranks, and a p2p message only its two.
std::optional<Failure> Watchdog::find_silence(const WaitState& state) const {
  const bool collective = state.collective && wait_.request == state.collective;
  const auto holds_up_p2p = [&](const Endpoint* end) {
    return end->channel == kP2pChannel && is_silent(end->peer);
  };
  if (!collective && std::ranges::none_of(state.blockers, holds_up_p2p)) return std::nullopt;
  std::vector<int> silent;
  for (int peer = 0; peer < size(); ++peer) {
    if (is_silent(peer)) silent.push_back(peer);
  }
  if (silent.empty()) return std::nullopt;
  return blame(std::move(silent), collective ? state.collective->sequence : 0);
}

// The peer answers on its control socket, and yet its data cannot get through.
std::optional<Failure> Watchdog::find_break(const WaitState& state, Time now) {
  const auto verdict = [&](const Endpoint* end, const char* what) {
    connections_.pool.is_suspect = true;
    return Failure{.kind = Failure::Kind::lost,
                   .ranks = {end->peer},
                   .detail = "its connection with " + rank_name(rank_) + what};
  };
  const auto broken = std::ranges::find_if(state.blockers, &Endpoint::broken);
  if (broken == state.blockers.end()) {
    broken_since_.reset();
  } else if (due(*(broken_since_ = broken_since_.value_or(now)) + kBrokenGrace, now)) {
    return verdict(*broken, " failed");
  }
  const Duration limit = control_.heartbeat_timeout;
  if (!wait_.request || now - wait_.since < kDataSocketCheck || limit >= kNever)
    return std::nullopt;
  for (const Endpoint* end : state.blockers) {
    if (end->is_cut(limit) && now - wait_.since >= limit + kDataSocketCheck) {
      return verdict(end, " is cut");
    }
  }
  return std::nullopt;
}

}  // namespace plait
