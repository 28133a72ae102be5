#include "engine/ready_lanes.h"

#include <utility>

namespace plait {

void ReadyLanes::start(std::size_t lanes) {
  if (awaited_.size() < lanes) {
    awaited_.resize(lanes);
    followers_.resize(lanes);
  }
  ready_.clear();
  for (std::uint32_t lane = 0; lane < lanes; ++lane) {
    followers_[lane].clear();
    if (!awaited_[lane]) ready_.push_back(lane);
  }
}

const std::vector<std::uint32_t>& ReadyLanes::take() {
  arrivals_.take([&](std::uint32_t lane) {
    std::exchange(awaited_[lane], nullptr)->is_awaited = false;
    --awaited_count_;
    ready_.push_back(lane);
  });
  taken_.clear();
  std::swap(taken_, ready_);
  return taken_;
}

bool ReadyLanes::await_message(std::uint32_t lane, const Step& step) {
  for (const Operand& source : step.sources) {
    if (!source.receiver || !source.receiver->report_to(arrivals_, lane)) continue;
    (awaited_[lane] = source.receiver)->is_awaited = true;
    ++awaited_count_;
    return true;
  }
  return false;
}

void ReadyLanes::note_move(std::uint32_t lane) {
  ready_.insert(ready_.end(), followers_[lane].begin(), followers_[lane].end());
  followers_[lane].clear();
}

}  // namespace plait
