#include "engine/progress_engine.h"

#include <sched.h>

#include <algorithm>
#include <cerrno>

namespace plait {

namespace {

// The most that a missed ring can cost. See ring_if_armed.
constexpr Duration kFirstSleep = 1ms;

// How often the watchdog gets a look while other traffic keeps the progress engine from sleeping.
constexpr Duration kReview = 10ms;

}  // namespace

ProgressEngine::ProgressEngine(Host& host, std::unique_ptr<Connections> connections,
                               ControlSockets& sockets, const Settings& settings)
    : host_(host),
      connections_(std::move(connections)),
      control_(*connections_, sockets, host, settings.control),
      watchdog_(control_, host, *connections_),
      executor_(settings),
      pipeline_(settings),
      vote_(*connections_),
      threaded_(settings),
      p2p_(*connections_, settings, [&host](Request& request) { host.finish(request); }),
      unfinished_from_(settings.first_sequence) {}

void ProgressEngine::start(Request& request) {
  moved_ = true;
  if (request.stuck) [[unlikely]] {
    stuck_ = &request;
    if (request.stuck->disagreement) watchdog_.suspect(*request.stuck->disagreement);
    return;
  }
  if (request.kind == Request::Kind::collective) {
    waiting_.push(request);
    if (!running_) guarded([&] { start_next(); });
    return;
  }
  if (request.kind == Request::Kind::stop) fail(*request.reason);
  if (request.kind == Request::Kind::revoke) revoke(*request.reason);
  if (!running_ && control_.has_failure()) hear_of_failure(request);
  if (failure_) return waiting_.push(request);
  if (request.kind == Request::Kind::audit) return start_audit(request);
  if (request.kind == Request::Kind::linger) return linger(request);
  if (request.probe == Request::Probe::immediate) return probe(request);
  if (request.kind != Request::Kind::leave) return guarded([&] { p2p_.start(request); });
  p2p_.leave(host_.status().issued);
  host_.finish(request);
}

// A loop of these is a wait too, and must end if the peers have died.
void ProgressEngine::probe(Request& request) {
  const Time now = Clock::now();
  const bool reviews = !running_ && now >= next_probe_review_;
  if (reviews) watchdog_.refresh();
  guarded([&] {
    if (p2p_.probe(request) || !reviews) return;
    next_probe_review_ = now + kReview;
    if (p2p_receivers_.empty()) p2p_.find_receivers(p2p_receivers_);
    const std::span<Endpoint* const> all = p2p_receivers_;
    auto death = watchdog_.find_death(request.peer < 0 ? all : all.subspan(request.peer, 1), now);
    if (death) fail(std::move(*death));
  });
  failure_ ? waiting_.push(request) : host_.finish(request);
}

void ProgressEngine::start_next() {
  if (!(running_ = waiting_.pop())) return;
  if (running_->sequence >= control_.failed_from()) [[unlikely]] {
    return adopt_peer_failure();
  }
  if (vote_.open(*running_)) [[unlikely]] {
    runner_ = Runner::vote;
  } else {
    start_executor();
  }
}

// A follower is flat and brief, so it neither votes nor has threads.
inline void ProgressEngine::start_executor() {
  if (threaded_.suits(*running_)) [[unlikely]] {
    runner_ = Runner::threads;
    return threaded_.start(*running_);
  }
  runner_ = Runner::executor;
  if (!pipeline_.promote(executor_)) executor_.start(*running_);
}

void ProgressEngine::adopt_peer_failure() {
  watchdog_.refresh();
  fail(*watchdog_.peer_failure());
}

// What a peer sent before it was lost may still be received. After a mismatch nothing may.
void ProgressEngine::hear_of_failure(const Request& request) {
  watchdog_.refresh();
  const Failure& reported = *watchdog_.peer_failure();
  const bool mismatch = reported.kind == Failure::Kind::mismatch;
  if (request.kind == Request::Kind::send || (request.kind == Request::Kind::receive && mismatch)) {
    fail(reported);
  }
}

void ProgressEngine::revoke(const Failure& reason) {
  watchdog_.refresh();
  fail(watchdog_.peer_failure().value_or(watchdog_.known_loss().value_or(reason)));
}

bool ProgressEngine::pass(bool all_p2p) {
  bool moved = false;
  guarded([&] {
    if (!connections_->backlog.empty()) moved = connections_->flush();
    if (all_p2p || !p2p_.requests().empty()) {
      moved |= connections_->restage();  // A collective gets here once it stands still.
      moved |= p2p_.advance(all_p2p);
    }
    if (running_ && !watchdog_.halted()) moved |= advance_collective();
    if (stuck_ && !watchdog_.halted()) [[unlikely]] {
      moved |= follow_kernel();
    }
  });
  moved_ |= moved;
  return moved;
}

inline bool ProgressEngine::advance_collective() {
  if (runner_ != Runner::executor) [[unlikely]] {
    return runner_ == Runner::vote ? advance_vote() : advance_threads();
  }
  if (executor_.needs_poll()) [[unlikely]] {
    connections_->poll();
  }
  bool moved = executor_.advance();
  running_->moves += moved;
  if (!waiting_.empty()) [[unlikely]] {
    moved |= advance_followers();
  }
  // Once the call returns, nobody may be left to pass on what its senders still hold.
  const auto is_p2p = [](const Sender* sender) { return sender->channel == kP2pChannel; };
  if (!executor_.finished() || !std::ranges::all_of(connections_->backlog, is_p2p)) return moved;
  // Followers may have finished too.
  for (bool has_finished = true; has_finished;) {
    const bool has_follower = !pipeline_.empty();
    finish_collective();
    has_finished = has_follower && !failure_ && executor_.finished();
  }
  return true;
}

inline void ProgressEngine::finish_collective() {
  unfinished_from_ = running_->sequence + 1;
  host_.finish(*std::exchange(running_, nullptr));
  start_next();
}

[[gnu::noinline]] bool ProgressEngine::advance_vote() {
  if (!vote_.has_ended(*running_)) return false;
  ++running_->moves;
  start_executor();
  return true;
}

// All its peers share memory, so no sender holds anything back.
[[gnu::noinline]] bool ProgressEngine::advance_threads() {
  if (!threaded_.advance()) return false;
  ++running_->moves;
  if (threaded_.finished()) finish_collective();
  return true;
}

// Their messages to one peer leave together.
[[gnu::noinline]] bool ProgressEngine::advance_followers() {
  if (!pipeline_.advance(executor_, waiting_.front())) return false;
  connections_->flush();
  for (Sender* sender : connections_->backlog) sender->allow_drains();
  return true;
}

// A failure stops all of a rank's kernels, whichever call it is about.
bool ProgressEngine::follow_kernel() {
  if (stuck_->stuck->has_moved()) {
    host_.finish(*std::exchange(stuck_, nullptr));
    return true;
  }
  if (control_.has_failure()) adopt_peer_failure();
  return false;
}

// The earlier of the two collectives that may be waiting.
Request* ProgressEngine::awaited() const {
  return stuck_ && (!running_ || stuck_->sequence < running_->sequence) ? stuck_ : running_;
}

bool ProgressEngine::spinning(const SpinPolicy& policy, Time now) {
  if (std::exchange(moved_, false)) still_since_ = now;
  return now - still_since_ < policy.spin;
}

ProgressEngine::Pause ProgressEngine::consider(const SpinPolicy& policy, Time now) {
  if (audit_) [[unlikely]] {
    continue_audit(now);
    if (!audit_) return Pause::none;
  }
  if (now >= next_review_) review(now);
  if (failure_ || spinning(policy, now)) return Pause::none;
  if (now - still_since_ >= policy.spin + policy.yield) return Pause::sleep;
  // A peer that is late may be held up by a message for this rank. Over TCP a look costs system
  // calls.
  return now - still_since_ >= policy.spin + policy.yield / 8 && pass(true) ? Pause::none
                                                                            : Pause::yield;
}

bool ProgressEngine::wait(const SpinPolicy& policy, Time now, Time until) {
  const Pause pause = consider(policy, now);
  if (pause == Pause::yield) sched_yield();
  return pause != Pause::sleep || sleep(until);
}

void ProgressEngine::review(Time now) {
  next_review_ = now + kReview;
  survey();
  if (!failure_) judge(false, now);
}

void ProgressEngine::judge(bool p2p_is_drained, Time now) {
  std::optional<Failure> failure = watchdog_.judge(wait_state(p2p_is_drained), now);
  host_.note_wait(watchdog_.wait());
  if (failure) fail(std::move(*failure));
}

Time ProgressEngine::prepare_sleep(std::vector<pollfd>& fds) {
  Doorbell& doorbell = connections_->doorbell;
  fds.clear();
  if (!doorbell.is_armed()) armed_at_ = Clock::now();
  const bool is_quiet = doorbell.arm();
  const bool is_settled = Clock::now() >= armed_at_ + kFirstSleep;
  survey();
  const bool moved = pass(true);
  if (!moved && !failure_) judge(true, Clock::now());
  if (moved || failure_ || !is_quiet) {
    doorbell.disarm();
    return {};
  }
  for (const Endpoint* end : blockers_) end->watch(fds);
  for (const Endpoint* end : p2p_receivers_) end->watch(fds);
  for (const Endpoint* end : connections_->backlog) end->watch(fds);
  return std::min(watchdog_.next_alarm(), is_settled ? Time::max() : armed_at_ + kFirstSleep);
}

bool ProgressEngine::sleep(Time until) {
  Doorbell& doorbell = connections_->doorbell;
  const auto is_rung = [&] { return !doorbell.is_armed(); };
  bool undisturbed = true;
  // Twice, if only the short first sleep has ended.
  for (bool again = true; again;) {
    const Time alarm = std::min(prepare_sleep(fds_), until);
    if (is_rung()) break;
    undisturbed = connections_->pool.sleepers.sleep(fds_, alarm, is_rung);
    again = undisturbed && alarm == armed_at_ + kFirstSleep && !is_rung() &&
            std::ranges::none_of(fds_, &pollfd::revents);
  }
  doorbell.disarm();
  return undisturbed;
}

// Peers' states first, then blockers: see Watchdog::refresh.
void ProgressEngine::survey() {
  watchdog_.refresh();
  guarded([&] {
    blockers_.clear();
    if (stuck_ && awaited() == stuck_) {
      blockers_ = stuck_->stuck->blockers;
    } else if (running_ && runner_ == Runner::vote) {
      vote_.find_blockers(*running_, blockers_);
    } else if (running_ && runner_ == Runner::threads) {
      threaded_.find_blockers(blockers_);
    } else if (running_) {
      executor_.find_blockers(blockers_);
    }
    for (Sender* sender : connections_->backlog) {
      if (sender->channel != kP2pChannel) blockers_.push_back(sender);
    }
    p2p_.find_blockers(blockers_);
    for (const Endpoint* end : blockers_) end->check();
    if (p2p_receivers_.empty()) p2p_.find_receivers(p2p_receivers_);
  });
}

WaitState ProgressEngine::wait_state(bool p2p_is_drained) {
  const auto receivers =
      std::span(p2p_receivers_).first(p2p_is_drained ? p2p_receivers_.size() : 0);
  return {awaited(),
          p2p_.requests(),
          blockers_,
          receivers,
          p2p_.departed_peers(running_),
          unfinished_from_ + p2p_.finished()};
}

std::vector<int> ProgressEngine::stragglers() {
  survey();
  return failure_ ? std::vector<int>{} : watchdog_.stragglers(wait_state(false));
}

void ProgressEngine::fail(Failure failure) {
  if (failure_) return;
  connections_->stop();
  if (executor_.withdraw_loans()) connections_->heap->quarantine();
  if (threaded_.withdraw_loans()) connections_->heap->quarantine();
  if (failure.kind == Failure::Kind::silent) connections_->pool.is_suspect = true;
  // This rank may be behind the one that failed first, and will not do its part in the calls
  // between.
  failure.sequence = std::min(failure.sequence, unfinished_from_);
  // Passing on another's verdict gets it to every peer before they see this rank leave.
  if (failure.kind < Failure::Kind::closed) control_.announce(failure);
  if (failure.kind != Failure::Kind::closed) unmatched_ = find_unmatched();
  failure_ = std::move(failure);
}

std::vector<Request*> ProgressEngine::abandon() {
  std::vector<Request*> requests = p2p_.abandon();
  if (running_) requests.push_back(std::exchange(running_, nullptr));
  if (stuck_) requests.push_back(std::exchange(stuck_, nullptr));
  if (audit_) requests.push_back(std::exchange(audit_, nullptr));
  while (Request* request = waiting_.pop()) requests.push_back(request);
  return requests;
}

}  // namespace plait
