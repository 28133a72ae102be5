// Lets the ranks of one host find out that their arrays are all permuted alike, as transposes or
// channels-last images are. An elementwise call can then take them as flat, and pack nothing.
//
// Only a rank with such arrays votes, and only a voter waits: until every peer has started the
// call. A rank votes before it shows that, so all voters see the same votes, and they go flat only
// if every rank has voted alike. A rank that does not vote then knows that none goes flat.
//
// Votes take turns in two slots. A rank overwrites one only after the vote between has ended, for
// which every peer had to start a later call, and so to be done with the old vote.
#pragma once

#include <vector>

#include "engine/request.h"
#include "transport/connections.h"

namespace plait {

class LayoutVote {
 public:
  explicit LayoutVote(const Connections&);

  // For every collective, as its turn comes. Returns whether it must wait for `has_ended`.
  bool open(const Request& request) {
    const bool votes = !(request.input.flat && request.output.flat) && cast(request);
    own_.started.store(request.sequence, std::memory_order_release);
    if (own_.is_awaited.load(std::memory_order_relaxed)) [[unlikely]] {
      wake_voters();
    }
    return votes;
  }

  // Makes the request's arrays flat if all ranks agree.
  bool has_ended(Request&);

  // Adds the peers that have not started the call, and asks them to ring when they do.
  void find_blockers(const Request&, std::vector<Endpoint*>&);

 private:
  bool cast(const Request&);
  void wake_voters();

  const Connections& connections_;
  Ballot& own_;
  unsigned votes_ = 0;
  std::uint64_t digest_ = 0;    // Of the latest.
  std::size_t counted_ = 0;     // Ranks, for the latest.
  bool is_unanimous_ = false;   // Among those.
  std::vector<Endpoint> ends_;  // What the watchdog knows each rank by.
};

}  // namespace plait
