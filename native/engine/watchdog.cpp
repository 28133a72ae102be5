#include "engine/watchdog.h"

#include <algorithm>
#include <cstdio>

namespace plait {

namespace {

// Ranks that disagree may wait on different connections, and never see each other's headers.
constexpr Duration kFirstProbe = 100ms, kLaterProbes = 400ms;

// How long a verdict waits for ranks that have not made the call yet, or do not answer.
constexpr Duration kInquiry = 300ms, kInquiryProbes = 20ms;

// A peer's link may close before its data socket has been accepted, or well after that has ended.
constexpr Duration kAcceptGrace = 200ms, kBrokenGrace = 1s;

// Up to this many ranks, every probe goes to all. Beyond it, only those of an inquiry do.
constexpr std::size_t kSmallJob = 32;

std::string rank_name(int rank) { return "rank " + std::to_string(rank); }

std::string in_seconds(Duration duration) {
  char text[32];
  std::snprintf(text, sizeof text, "%g s", std::chrono::duration<double>(duration).count());
  return text;
}

std::vector<int> distinct(std::vector<int> ranks) {
  std::ranges::sort(ranks);
  ranks.erase(std::unique(ranks.begin(), ranks.end()), ranks.end());
  return ranks;
}

}  // namespace

Watchdog::Watchdog(Control& control, int rank, std::function<Report(std::uint64_t)> own_report)
    : control_(control), rank_(rank), own_report_(std::move(own_report)) {
  refresh();
}

std::optional<Failure> Watchdog::judge(const Standstill& state, Time now) {
  alarm_ = Time::max();
  Request* collective = state.collective;
  // The ranks that have stopped did their part in earlier collectives, so those can still finish.
  if (news_.failure && (!collective || collective->sequence >= news_.failure->sequence)) {
    return news_.failure;
  }
  if (inquiry_) return conclude(state, now);
  for (const Endpoint* end : state.blockers) reach(end->peer);
  if (collective && own_.subject == collective->sequence && reports_differ()) {
    open_inquiry({.kind = Failure::Kind::mismatch, .subject = own_.subject}, now);
    return std::nullopt;
  }
  if (auto loss = find_loss(state, now)) return loss;

  if (collective) {
    const Time since = still_since(*collective, now);
    const bool probed = own_.subject == collective->sequence;
    if (due(since + collective->timeout, now)) {
      open_inquiry({.kind = Failure::Kind::stall,
                    .subject = collective->sequence,
                    .detail = in_seconds(collective->timeout)},
                   now);
    } else if (due(probed ? next_probe_ : since + kFirstProbe, now)) {
      probe(collective->sequence, now, kLaterProbes);
    }
  }
  for (Request* request : state.mail) {
    if (!request->waiters.load(std::memory_order_relaxed)) {
      request->moves_seen = 0;
    } else if (due(still_since(*request, now) + request->timeout, now)) {
      Failure stall{.kind = Failure::Kind::stall};
      for (int peer = 0; peer < std::ssize(news_.left); ++peer) {
        if (request->peer < 0 ? peer != rank_ : peer == request->peer) stall.ranks.push_back(peer);
      }
      const bool sends = request->kind == Request::Kind::send;
      stall.detail = rank_name(rank_) + (sends ? "'s send" : "'s receive") + " with tag " +
                     std::to_string(request->tag) + " waited " + in_seconds(request->timeout) +
                     " for " + (request->peer < 0 ? "any rank" : rank_name(request->peer)) +
                     (sends ? " to receive it" : " to send it");
      return stall;
    }
  }
  return std::nullopt;
}

std::optional<Failure> Watchdog::find_loss(const Standstill& state, Time now) {
  const auto is_lost = [&](const Endpoint* end) {
    const std::optional<Time>& left = news_.left[end->peer];
    return left && !end->in_transit() && due(*left + (end->opened() ? 0ms : kAcceptGrace), now);
  };
  Failure loss{.kind = Failure::Kind::lost, .ranks = state.deserters};
  if (lender_ >= 0 && news_.left[lender_]) loss.ranks.push_back(lender_);
  for (const Endpoint* end : state.blockers) {
    if (!is_lost(end)) continue;
    loss.ranks.push_back(end->peer);
    if (end->channel != kMailChannel) loss.subject = state.collective->sequence;
  }
  const auto from_anyone = [](const Request* request) {
    return request->peer < 0 && request->wanted;
  };
  const auto silent = [&](const Endpoint* end) { return end->peer == rank_ || is_lost(end); };
  if (std::ranges::any_of(state.mail, from_anyone)) {
    // One peer that is still there is enough to go on waiting.
    const auto hope = std::ranges::find_if_not(state.mail_receivers, silent);
    if (hope != state.mail_receivers.end()) reach((*hope)->peer);
    for (const Endpoint* end : state.mail_receivers) {
      if (end->peer != rank_ && hope == state.mail_receivers.end()) loss.ranks.push_back(end->peer);
    }
  }

  const auto broken = std::ranges::find_if(state.blockers, &Endpoint::broken);
  if (broken == state.blockers.end()) {
    broken_since_.reset();
  } else if (!broken_since_) {
    broken_since_ = now;
  }
  if (loss.ranks.empty() && broken_since_ && due(*broken_since_ + kBrokenGrace, now)) {
    loss.ranks = {(*broken)->peer};
    loss.detail = "its connection with " + rank_name(rank_) + " failed";
  }
  if (loss.ranks.empty()) return std::nullopt;
  loss.ranks = distinct(std::move(loss.ranks));
  return loss;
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
  if (verdict.kind == Failure::Kind::stall) control_.forget_reports();
  reach_all();
  probe(verdict.subject, now, kInquiryProbes);
  inquiry_ = Inquiry{std::move(verdict), now + kInquiry};
}

std::optional<Failure> Watchdog::conclude(const Standstill& state, Time now) {
  Failure& verdict = inquiry_->verdict;
  if (reports_differ()) verdict.kind = Failure::Kind::mismatch;
  const bool stall = verdict.kind == Failure::Kind::stall;
  verdict.calls.resize(news_.left.size());
  bool complete = true;
  for (int peer = 0; peer < std::ssize(news_.left); ++peer) {
    const Report* report = report_of(peer);
    if (report) verdict.calls[peer] = report->call;
    complete &= news_.left[peer] || (report && (stall || report->issued >= verdict.subject));
  }
  if (!complete && !due(inquiry_->deadline, now)) {
    if (!stall && due(next_probe_, now)) probe(verdict.subject, now, kInquiryProbes);
    return std::nullopt;
  }
  if (stall) verdict.ranks = laggards(state);
  return verdict;
}

std::vector<int> Watchdog::laggards(const Standstill& state) const {
  std::vector<int> ranks;
  if (state.collective && own_.subject == state.collective->sequence) {
    for (int peer = 0; peer < std::ssize(news_.left); ++peer) {
      const Report* report = report_of(peer);
      const bool asked = news_.linked[peer] && !news_.left[peer];
      if (asked && (!report || report->issued < own_.subject)) ranks.push_back(peer);
    }
  }
  if (!ranks.empty()) return ranks;
  for (const Endpoint* end : state.blockers) {
    if (end->channel != kMailChannel) ranks.push_back(end->peer);
  }
  return distinct(std::move(ranks));
}

void Watchdog::reach(int peer) {
  if (!news_.linked[peer]) control_.reach(peer);
}

void Watchdog::reach_all() {
  for (int peer = 0; peer < std::ssize(news_.linked); ++peer) reach(peer);
}

void Watchdog::probe(std::uint64_t subject, Time now, Duration until_next) {
  if (news_.linked.size() <= kSmallJob) reach_all();
  own_ = own_report_(subject);
  control_.probe(subject);
  next_probe_ = now + until_next;
  alarm_ = std::min(alarm_, now + kInquiryProbes);
}

const Report* Watchdog::report_of(int peer) const {
  if (peer == rank_) return &own_;
  const std::optional<Report>& report = news_.reports[peer];
  return report && report->subject == own_.subject ? &*report : nullptr;
}

bool Watchdog::reports_differ() const {
  for (int peer = 0; peer < std::ssize(news_.left); ++peer) {
    const Report* report = report_of(peer);
    if (report && !report->call.empty() && !own_.call.empty() && report->digest != own_.digest) {
      return true;
    }
  }
  return false;
}

bool Watchdog::due(Time moment, Time now) {
  if (moment > now) alarm_ = std::min(alarm_, moment);
  return moment <= now;
}

Time Watchdog::still_since(Request& request, Time now) {
  if (std::exchange(request.moves_seen, request.moves) != request.moves) request.still_since = now;
  return request.still_since;
}

}  // namespace plait
