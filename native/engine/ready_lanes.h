// For a plan with many lanes or sockets: which lanes may be able to move.
//
// A lane that waits for another, or for a message whose transport will report it, is set aside. So
// the work of a pass grows with what has happened, and not with the number of peers.
#pragma once

#include <vector>

#include "engine/plan.h"

namespace plait {

class ReadyLanes {
 public:
  // All lanes are ready. Those that were set aside for a message stay so.
  void start(std::size_t lanes);

  // The lanes for this pass. Each is then ready again only if one of the next three says so.
  const std::vector<std::uint32_t>& take();

  void keep(std::uint32_t lane) { ready_.push_back(lane); }
  void await_lane(std::uint32_t lane, std::uint32_t other) { followers_[other].push_back(lane); }
  // Returns false, and does nothing, unless one of the step's receivers will report its message.
  bool await_message(std::uint32_t lane, const Step&);

  void note_move(std::uint32_t lane);

  bool awaits_messages() const { return awaited_count_; }

 private:
  std::vector<std::uint32_t> ready_, taken_;
  std::vector<std::vector<std::uint32_t>> followers_;  // By the lane that they wait for.
  std::vector<Receiver*> awaited_;                     // By lane.
  std::size_t awaited_count_ = 0;
  Arrivals arrivals_;
};

}  // namespace plait
