// Lets short collectives that are queued in a row overlap, so that their latencies do not add up.
//
// The calls behind the running one are its followers. They all have the same plan, in which each
// connection serves one step, and a follower takes a step only after the call before it has. So
// every connection carries the same messages in the same order as without this, and ranks need not
// agree on which calls overlap. A call may have to wait until a later call's bytes have left a
// socket, and Sender::allow_drains makes sure that they can, whatever the peer is doing.
#pragma once

#include <memory>
#include <vector>

#include "engine/plan_executor.h"

namespace plait {

class Pipeline {
 public:
  explicit Pipeline(const Settings& settings) : settings_(settings) {}

  // `queued` is the first call behind the leader's. Returns whether any step ran.
  bool advance(PlanExecutor& leader, Request* queued);

  // For the first queued call, once the leader's has ended. False if that is no follower.
  bool promote(PlanExecutor& leader);

  bool empty() const { return followers_.empty(); }

  // While it is empty: see Footprint.
  std::size_t footprint() const { return spare_bytes_; }
  void trim() { spares_.clear(), spare_bytes_ = 0; }

 private:
  void admit(const Request& leading, Request* queued);

  const Settings settings_;
  std::vector<std::unique_ptr<PlanExecutor>> followers_, spares_;
  std::size_t spare_bytes_ = 0;
};

}  // namespace plait
