#include "engine/watchdog.h"

#include <algorithm>
#include <cstdio>
#include <map>

#include "engine/flight_recorder.h"

namespace plait {

namespace {

// Ranks that disagree may wait on different connections, and never see each other's headers.
constexpr Duration kFirstProbe = 100ms;

// How long a verdict waits for ranks that have not made the call yet, or do not answer.
constexpr Duration kInquiry = 300ms, kInquiryProbes = 20ms;

// Up to this many ranks, every probe goes to all. Beyond it, only those of an inquiry do.
constexpr int kSmallJob = 32;

Time still_since(Request& request, Time now) {
  if (std::exchange(request.moves_seen, request.moves) != request.moves) request.still_since = now;
  return request.still_since;
}

std::vector<int> collectives_blockers(const WaitState& state) {
  std::vector<int> ranks;
  for (const Endpoint* end : state.blockers) {
    if (end->channel != kP2pChannel) ranks.push_back(end->peer);
  }
  return distinct(std::move(ranks));
}

}  // namespace

std::string rank_name(int rank) { return "rank " + std::to_string(rank); }

std::string in_seconds(Duration duration) {
  char text[32];
  std::snprintf(text, sizeof text, "%g s", to_seconds(duration));
  return text;
}

std::vector<int> distinct(std::vector<int> ranks) {
  std::ranges::sort(ranks);
  ranks.erase(std::unique(ranks.begin(), ranks.end()), ranks.end());
  return ranks;
}

Watchdog::Watchdog(Control& control, StatusProvider& provider, const Connections& connections)
    : control_(control), provider_(provider), connections_(connections), rank_(connections.rank) {
  refresh();
}

std::optional<Failure> Watchdog::judge(const WaitState& state, Time now) {
  alarm_ = Time::max();
  wait_ = find_wait(state, now);
  const Request* collective = state.collective;
  // The ranks that have stopped did their part in earlier collectives, so those can still finish.
  if (states_.failure && (!collective || collective->sequence >= states_.failure->sequence)) {
    return states_.failure;
  }
  if (inquiry_) return conclude(state, now);
  for (const Endpoint* end : state.blockers) reach(end->peer);

  std::optional<Failure> loss = find_departure(state, now);
  // A peer that has left may have made another call first.
  if (collective && (loss || probed_ == collective->sequence)) {
    focus(collective->sequence);
    if (records_differ()) {
      open_inquiry({.kind = Failure::Kind::mismatch, .subject = own_.subject}, now);
      return std::nullopt;
    }
  }
  if (loss || (loss = find_silence(state)) || (loss = find_break(state, now))) return loss;

  if (collective && due(collective->still_since + collective->timeout, now)) {
    open_inquiry({.kind = Failure::Kind::stall,
                  .subject = collective->sequence,
                  .detail = in_seconds(collective->timeout)},
                 now);
    return std::nullopt;
  }
  keep_asking(state, now);
  return find_stalled_p2p(state, now);
}

Wait Watchdog::find_wait(const WaitState& state, Time now) {
  const auto is_long = [&](Request& request) {
    return due(still_since(request, now) + std::min(kFirstProbe, request.timeout / 4), now);
  };
  Wait wait;
  const bool others_move =
      std::exchange(finished_calls_, state.finished_calls) != state.finished_calls;
  for (Request* request : state.p2p) {
    if (is_awaited(*request, others_move, now) && is_long(*request) &&
        (!wait.request || request->still_since < wait.since)) {
      wait = {request, request->still_since};
      if (request->peer >= 0) wait.blockers = {request->peer};
    }
  }
  if (!state.collective || !is_long(*state.collective)) return wait;
  return {state.collective, state.collective->still_since, collectives_blockers(state)};
}

// Whether the timeout of a send or receive is running. A poll stands for a wait of a quarter of the
// timeout, so a loop of polls ends however slow it is, and a single poll is harmless. A rank whose
// other calls go on is not stuck, and may listen for a message for as long as it likes.
bool Watchdog::is_awaited(Request& request, bool others_move, Time now) {
  const bool is_paused = request.paused_at != Time{};
  const Time polled_at = request.polled_at.load(std::memory_order_relaxed);
  others_move |= request.poller_is_busy.exchange(false, std::memory_order_relaxed);
  if (request.waiters.load(std::memory_order_relaxed)) {
    if (is_paused) request.moves_seen = 0;
  } else if (polled_at == Time{} || others_move) {
    request.moves_seen = 0;
    return false;
  } else if (due(polled_at + request.timeout / 4, now)) {
    if (!is_paused) request.paused_at = now;
    return false;
  } else if (is_paused) {
    request.still_since += now - request.paused_at;
  }
  request.paused_at = {};
  return true;
}

void Watchdog::keep_asking(const WaitState& state, Time now) {
  // A send or receive that nobody awaits never stands still, and yet its peer's host may fall
  // silent.
  const auto may_be_far = [&](const Request* request) {
    return request->peer < 0 || !connections_.shares_memory(request->peer);
  };
  if (!wait_.request && std::ranges::none_of(state.p2p, may_be_far)) return;
  if (wait_.request && size() <= kSmallJob) control_.reach_all();
  const std::uint64_t subject =
      wait_.request && wait_.request == state.collective ? wait_.request->sequence : 0;
  if (subject && subject != probed_) {
    focus(subject);
    probe(now);
  }
  due(control_.beat(subject), now);
}

std::optional<Failure> Watchdog::find_stalled_p2p(const WaitState& state, Time now) {
  for (const Request* request : state.p2p) {
    if (!request->moves_seen || request->paused_at != Time{}) continue;
    if (!due(request->still_since + request->timeout, now)) continue;
    Failure stall{.kind = Failure::Kind::stall, .statuses = control_.statuses()};
    for (int peer = 0; peer < size(); ++peer) {
      if (request->peer < 0 ? peer != rank_ : peer == request->peer) stall.ranks.push_back(peer);
    }
    const bool sends = request->kind == Request::Kind::send;
    const char* call = sends                                    ? "send"
                       : request->probe != Request::Probe::none ? "probe"
                                                                : "receive";
    stall.detail = rank_name(rank_) + "'s " + call + " with " +
                   describe_tag(p2p_call_of(*request)) + " waited " + in_seconds(request->timeout) +
                   " for " + (request->peer < 0 ? "any rank" : rank_name(request->peer)) +
                   (sends ? " to receive it" : " to send it");
    return stall;
  }
  return std::nullopt;
}

void Watchdog::suspect(const Disagreement& found) {
  const auto& [peer, theirs, ours] = found;
  // Where the numbers differ, the earlier call is the one that the two ranks took differently.
  Failure verdict{.kind = Failure::Kind::mismatch,
                  .subject = std::min(theirs.sequence, ours.sequence),
                  .ranks = distinct({peer, rank_}),
                  .detail = rank_name(peer) + " sent " + rank_name(rank_)};
  if (theirs.sequence == ours.sequence && theirs.digest == ours.digest) {
    verdict.detail += " " + std::to_string(theirs.extent) + " bytes where it expects " +
                      std::to_string(ours.extent);
  } else {
    verdict.detail += " part of another call";
  }
  open_inquiry(std::move(verdict), Clock::now());
}

void Watchdog::open_inquiry(Failure verdict, Time now) {
  // A rank that answered before may have frozen since.
  if (verdict.kind == Failure::Kind::stall) control_.forget_records();
  control_.reach_all();
  focus(verdict.subject);
  probe(now);
  inquiry_ = Inquiry{std::move(verdict), now + kInquiry};
}

std::optional<Failure> Watchdog::conclude(const WaitState& state, Time now) {
  Failure& verdict = inquiry_->verdict;
  if (records_differ()) verdict.kind = Failure::Kind::mismatch;
  const bool stall = verdict.kind == Failure::Kind::stall;
  verdict.calls.resize(size());
  bool complete = true;
  std::map<std::uint64_t, std::string> texts;  // A rank may not have kept a call's label.
  for (int peer = 0; peer < size(); ++peer) {
    const Record* record = record_of(peer);
    const PeerState& peer_state = states_.peers[peer];
    if (record && !record->call.empty()) {
      verdict.calls[peer] = texts.try_emplace(record->digest, record->call).first->second;
    } else if (record) {
      verdict.calls[peer].clear();
    }
    complete &=
        peer_state.has_left() || (record && (stall || peer == rank_ || !record->call.empty()));
  }
  if (!complete && !due(inquiry_->deadline, now)) {
    if (!stall && due(next_probe_, now)) probe(now);
    return std::nullopt;
  }
  if (stall) {
    verdict.ranks = stragglers(state);
    verdict.statuses = control_.statuses();
  }
  return verdict;
}

std::vector<int> Watchdog::stragglers(const WaitState& state) const {
  std::vector<int> ranks;
  if (state.collective && probed_ == state.collective->sequence) {
    for (int peer = 0; peer < size(); ++peer) {
      const PeerState& peer_state = states_.peers[peer];
      const bool asked = peer != rank_ && peer_state.has_socket && !peer_state.has_left();
      if (asked && (!record_of(peer) || peer_state.issued < probed_)) ranks.push_back(peer);
    }
  }
  return ranks.empty() ? collectives_blockers(state) : ranks;
}

void Watchdog::reach(int peer) {
  if (!states_.peers[peer].has_socket) control_.reach(peer);
}

void Watchdog::focus(std::uint64_t subject) {
  if (own_.subject != subject) own_ = provider_.record(subject);
}

void Watchdog::probe(Time now) {
  control_.probe(probed_ = own_.subject);
  next_probe_ = now + kInquiryProbes;
  alarm_ = std::min(alarm_, next_probe_);
}

const Record* Watchdog::record_of(int peer) const {
  if (peer == rank_) return &own_;
  const PeerState& peer_state = states_.peers[peer];
  if (peer_state.goodbye) {
    const auto found = std::ranges::find(*peer_state.goodbye, own_.subject, &Record::subject);
    if (found != peer_state.goodbye->end()) return &*found;
  }
  return peer_state.record && peer_state.record->subject == own_.subject ? &*peer_state.record
                                                                         : nullptr;
}

bool Watchdog::records_differ() const {
  for (int peer = 0; peer < size() && !own_.call.empty(); ++peer) {
    const Record* record = record_of(peer);
    if (record && !record->call.empty() && record->digest != own_.digest) return true;
  }
  return false;
}

bool Watchdog::due(Time moment, Time now) {
  if (moment > now) alarm_ = std::min(alarm_, moment);
  return moment <= now;
}

}  // namespace plait
