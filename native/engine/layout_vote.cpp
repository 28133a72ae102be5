#include "engine/layout_vote.h"

#include <algorithm>

namespace plait {

namespace {

// Here, packing takes as long as a vote between cores that share no cache.
constexpr std::uint64_t kVoteFrom = 1024;

bool has_started(const LocalRank& rank, std::uint64_t sequence) {
  const Ballot& ballot = rank.status.ballot;
  return ballot.context.load(std::memory_order_acquire) == rank.number &&
         ballot.started.load(std::memory_order_acquire) >= sequence;
}

void flatten(Array& array) {
  const std::uint64_t shared = array.shared;
  array.assign_flat(array.data, array.bytes);
  array.shared = shared;
}

}  // namespace

LayoutVote::LayoutVote(const Connections& connections)
    : connections_(connections), own_(connections.status.ballot) {
  own_.started.store(0, std::memory_order_relaxed);
  for (Ballot::Vote& vote : own_.votes) vote.sequence.store(0, std::memory_order_relaxed);
  own_.context.store(connections.members[connections.rank].context.number,
                     std::memory_order_release);
}

// Off the root, a reduce has no output and a broadcast no input.
bool LayoutVote::cast(const Request& request) {
  const Array &input = request.input, &output = request.output;
  const Array& array = input.bytes ? input : output;
  if (!request.call.plan->is_elementwise || array.bytes < kVoteFrom ||
      !connections_.is_on_one_host() || !array.is_permutation()) {
    return false;
  }
  const std::uint64_t layout = array.layout_digest();
  if (output.bytes && !(output.is_permutation() && output.layout_digest() == layout)) return false;
  Ballot::Vote& vote = own_.votes[votes_++ % std::size(own_.votes)];
  vote.sequence.store(request.sequence, std::memory_order_relaxed);
  vote.digest.store(digest_ = mix(request.call.digest, layout), std::memory_order_relaxed);
  counted_ = 0;
  is_unanimous_ = true;
  return true;
}

bool LayoutVote::has_ended(Request& request) {
  const auto agrees = [&](const Ballot::Vote& vote) {
    return vote.sequence.load(std::memory_order_relaxed) == request.sequence &&
           vote.digest.load(std::memory_order_relaxed) == digest_;
  };
  for (const LocalRank& rank : connections_.local_ranks().subspan(counted_)) {
    if (!has_started(rank, request.sequence)) return false;
    is_unanimous_ &= std::ranges::any_of(rank.status.ballot.votes, agrees);
    ++counted_;
  }
  if (is_unanimous_) flatten(request.input), flatten(request.output);
  return true;
}

// A peer that starts just now may miss the flag, as it may the doorbell's: see ring_if_armed.
void LayoutVote::find_blockers(const Request& request, std::vector<Endpoint*>& blockers) {
  while (std::ssize(ends_) < connections_.size()) ends_.emplace_back(ends_.size(), 0);
  for (Endpoint& end : ends_) {
    const LocalRank& rank = connections_.local_ranks()[end.peer];
    if (has_started(rank, request.sequence)) continue;
    rank.status.ballot.is_awaited.store(1);
    blockers.push_back(&end);
  }
}

// A voter that awaits a later call is woken too, and so asks again.
void LayoutVote::wake_voters() {
  own_.is_awaited.exchange(0);
  for (const LocalRank& rank : connections_.local_ranks()) rank.wake();
}

}  // namespace plait
