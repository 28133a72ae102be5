// The progress engine's last steps on a communicator.
//
// A rank that only had to send has checked nothing, and has no later call in which it would. So it
// ends with an audit: it sends each connected peer a tally of its calls, waits for the answers, and
// compares them with its own. A rank publishes its tallies before it reads any, and answers with
// them from then on. So of two ranks that close, at least one sees the other's final tally. That
// holds if only one of them waits for answers, so a rank that has made no call need not.

#include "engine/progress_engine.h"

namespace plait {

namespace {

// A control thread answers well within this, unless its process is frozen or cut off.
constexpr Duration kAnswerTimeout = 500ms;

Failure unreceived(int sender, int receiver, std::uint64_t count, const std::string& first) {
  std::string detail = rank_name(receiver) + " never received ";
  detail += count == 1 ? "a message" : std::to_string(count) + " messages";
  detail += " that " + rank_name(sender) + " sent";
  if (!first.empty()) detail += (count == 1 ? " (" : " (the first: ") + first + ")";
  return {.kind = Failure::Kind::unreceived,
          .ranks = distinct({sender, receiver}),
          .detail = std::move(detail)};
}

}  // namespace

void ProgressEngine::linger(Request& request) {
  std::optional<std::vector<Request*>> receives;
  if (!running_ && !stuck_) guarded([&] { receives = p2p_.linger(); });
  if (failure_) return waiting_.push(request);
  if (!receives) return host_.cancel(request);
  for (Request* receive : *receives) host_.cancel(*receive);
  host_.finish(request);
}

void ProgressEngine::start_audit(Request& request) {
  if (audit_) return host_.finish(request);
  const Time now = Clock::now();
  audit_ = &request;
  has_published_ = false;
  audit_deadline_ = now + request.timeout;
  // The request has the number of the latest collective. Another thread may have issued more since.
  if (!running_) find_unread_header(request.sequence);
  continue_audit(now);
}

void ProgressEngine::find_unread_header(std::uint64_t issued) {
  watchdog_.refresh();
  const std::optional<Failure>& reported = watchdog_.peer_failure();
  if (reported && reported->kind == Failure::Kind::mismatch && reported->subject <= issued) {
    fail(*reported);
  }
  guarded([&] {
    for (int peer = 0; peer < connections_->size(); ++peer) {
      const Header* unread = connections_->receiver(peer, 0).peek();
      if (!unread || unread->sequence > issued) continue;
      Header next{};
      next.sequence = issued + 1;
      throw Disagreement{peer, *unread, next};
    }
  });
}

void ProgressEngine::continue_audit(Time now) {
  if (failure_ || watchdog_.halted()) return;  // The verdict ends the audit.
  const int size = connections_->size();
  if (!has_published_) {
    guarded([&] {
      while (p2p_.advance(true)) {
      }
    });
    // To give up a receive that has begun would fail its sender.
    if (failure_ || (p2p_.is_filling() && now < audit_deadline_)) return;
    std::vector<Tally> tallies;
    for (int peer = 0; peer < size; ++peer) tallies.push_back(tally_for(peer, audit_->sequence));
    const bool has_made_calls = !host_.status().last.empty();
    const bool waits = size > 1 && control_.publish(std::move(tallies), has_made_calls);
    has_published_ = true;
    audit_deadline_ = waits ? Clock::now() + kAnswerTimeout : now;
  }
  watchdog_.refresh();
  bool all_answered = true;
  for (int peer = 0; peer < size; ++peer) {
    if (auto mismatch = compare_collectives(peer, audit_->sequence))
      return watchdog_.suspect(std::move(*mismatch));
    if (auto failure = find_unreceived(peer)) return fail(std::move(*failure));
    const PeerState& peer_state = watchdog_.state_of(peer);
    all_answered &= peer == connections_->rank || !peer_state.has_socket || peer_state.has_left() ||
                    peer_state.tally;
  }
  if (all_answered || now >= audit_deadline_) host_.finish(*std::exchange(audit_, nullptr));
}

// No audit can follow a failure, so this does its part with the tallies that have come.
std::optional<Failure> ProgressEngine::find_unmatched() {
  const std::uint64_t issued = host_.status().issued;
  for (int peer = 0; peer < connections_->size(); ++peer) {
    if (auto mismatch = compare_collectives(peer, issued)) return mismatch;
    if (auto failure = find_unreceived(peer)) return failure;
  }
  return std::nullopt;
}

Tally ProgressEngine::tally_for(int peer, std::uint64_t issued) const {
  return {.is_final = true,
          .sent = p2p_.eager_sent(peer),
          .received = p2p_.eager_received(peer),
          .issued = issued,
          .finished = host_.record(unfinished_from_ - 1)};
}

// A message that awaits its CTS is for its sender to report, since that still has the request.
std::optional<Failure> ProgressEngine::find_unreceived(int peer) const {
  const int rank = connections_->rank;
  const std::uint64_t sent = p2p_.eager_sent(peer), received = p2p_.eager_received(peer);
  const std::optional<Tally>& theirs = watchdog_.state_of(peer).tally;
  const bool is_final = theirs && theirs->is_final;
  const std::string first = p2p_.first_unreceived(peer);
  if (is_final && theirs->sent > received) {
    return unreceived(peer, rank, theirs->sent - received, first);
  }
  if (!first.empty()) return unreceived(peer, rank, 1, first);
  if (is_final && sent > theirs->received)
    return unreceived(rank, peer, sent - theirs->received, {});
  // A rank that closes connects to all from which it has received.
  if (sent && watchdog_.state_of(peer).ending == Ending::unreached) {
    return unreceived(rank, peer, sent, {});
  }
  return std::nullopt;
}

// A call that was refused or given up has not finished, and its rank has had an error for it.
std::optional<Failure> ProgressEngine::compare_collectives(int peer, std::uint64_t issued) const {
  const std::optional<Tally>& theirs = watchdog_.state_of(peer).tally;
  if (!theirs || !theirs->is_final) return std::nullopt;
  const int rank = connections_->rank;
  const Tally ours = tally_for(peer, issued);
  const auto skipped = [](int by, const Tally& its) {
    return Failure{.kind = Failure::Kind::mismatch,
                   .subject = its.issued + 1,
                   .ranks = {by},
                   .detail = rank_name(by) + " left without making it"};
  };
  if (ours.finished.subject > theirs->issued) return skipped(peer, *theirs);
  if (theirs->finished.subject > ours.issued) return skipped(rank, ours);
  const Record &own = ours.finished, &other = theirs->finished;
  if (own.subject != other.subject || own.call.empty() || other.call.empty() ||
      own.digest == other.digest) {
    return std::nullopt;
  }
  return Failure{.kind = Failure::Kind::mismatch,
                 .subject = own.subject,
                 .ranks = distinct({rank, peer}),
                 .detail = rank_name(peer) + " and " + rank_name(rank) + " made different calls"};
}

}  // namespace plait
