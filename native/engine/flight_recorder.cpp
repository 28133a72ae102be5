#include "engine/flight_recorder.h"

#include <algorithm>

namespace plait {

[[gnu::noinline]] void FlightRecorder::grow() {
  std::vector<Call> larger(2 * calls_.size());
  oldest_ = oldest();
  for (auto sequence = oldest_; sequence != issued_ + 1; ++sequence) {
    larger[sequence % larger.size()] = calls_[sequence % calls_.size()];
  }
  calls_ = std::move(larger);
}

Record FlightRecorder::record(std::uint64_t sequence) const {
  if (!sequence || sequence < oldest() || sequence > issued_) return {sequence, 0, {}};
  const Call& call = calls_[sequence % calls_.size()];
  return {sequence, call.digest, describe(call)};
}

std::string FlightRecorder::name_of(std::uint64_t sequence) const {
  return numbered(sequence, record(sequence).call);
}

std::string describe_tag(const P2pCall& p2p) {
  if (p2p.any_tag) return "any tag";
  return p2p.tag < kFirstOwnTag ? "tag " + std::to_string(p2p.tag) : "a part of an object";
}

std::string describe(const P2pCall& p2p) {
  const std::string elements =
      std::to_string(p2p.bytes / std::max<std::size_t>(p2p.type->bytes, 1));
  const std::string peer = p2p.peer < 0 ? "any rank" : "rank " + std::to_string(p2p.peer);
  const std::string tag = describe_tag(p2p);
  if (p2p.probes) return "probe(from " + peer + ", " + tag + ")";
  return (p2p.sends ? "send(" : "recv(") + (p2p.type->name.text + ("[" + elements)) +
         (p2p.sends ? "], to " : "], from ") + peer + ", " + tag + ")";
}

std::vector<std::string> FlightRecorder::history(std::size_t max_calls) const {
  std::vector<std::string> calls;
  std::uint64_t sequence = issued_, p2p_count = p2p_count_;
  while (calls.size() < std::min(max_calls, kFinishedKept)) {
    const P2pCall* p2p = p2p_count ? &p2p_calls_[(p2p_count - 1) % kFinishedKept] : nullptr;
    if (p2p && p2p->after == sequence) {
      calls.push_back(describe(*p2p));
      --p2p_count;
    } else if (sequence + 1 != oldest()) {
      calls.push_back(name_of(sequence--));
    } else {
      break;
    }
  }
  std::ranges::reverse(calls);
  return calls;
}

RankStatus FlightRecorder::status() const {
  RankStatus status = own_identity();
  status.issued = issued_;
  status.finished = finished.load(std::memory_order_relaxed);
  for (std::string& call : history(1)) status.last = std::move(call);
  if (!still_) return status;
  status.waiting = wait_.call;
  status.blockers = wait_.blockers;
  status.waited = to_seconds(Clock::now() - wait_.since);
  status.warned = wait_.warned;
  return status;
}

bool FlightRecorder::note_wait(const Request* request, Time since, std::vector<int> blockers) {
  const bool is_new = request && (request != still_ || since != wait_.since);
  if (is_new) {
    const bool collective = request->kind == Request::Kind::collective;
    wait_ = {collective ? name_of(request->sequence) : describe(p2p_call_of(*request)),
             {},
             since,
             request->timeout,
             0};
  }
  wait_.blockers = std::move(blockers);
  still_ = request;
  return is_new;
}

bool FlightRecorder::claim_warning(bool first_rank) {
  if (!still_ || wait_.warned) return false;
  const Duration delay = std::min<Duration>(wait_.timeout / 2, kLatestWarning);
  // Rank 0 gets the first turn: its output is the one that people read.
  if (Clock::now() - wait_.since < delay + (first_rank ? 0s : delay / 8)) return false;
  wait_.warned = to_seconds(std::chrono::system_clock::now().time_since_epoch());
  return true;
}

}  // namespace plait
