#include "engine/pipeline.h"

#include <algorithm>

namespace plait {

namespace {

constexpr std::size_t kMaxFollowers = 31;

// A barrier has no bytes, and promises its peers that this rank's earlier calls have ended.
bool may_overlap(const Request& call) {
  return call.call.plan->pipelines && call.blocks.longest && call.is_brief() && !call.routing &&
         call.blocks.longest <= call.call.plan->slice_bytes && call.input.flat &&
         call.output.flat && call.lists[0].empty() && call.lists[1].empty();
}

bool conflict(const Request& earlier, const Request& later) {
  return earlier.output.overlaps(later.input) || earlier.output.overlaps(later.output) ||
         earlier.input.overlaps(later.output);
}

}  // namespace

void Pipeline::admit(const Request& leading, Request* queued) {
  if (!may_overlap(leading)) return;
  for (Request* next = empty() ? queued : followers_.back()->request().next;
       next && followers_.size() < kMaxFollowers; next = next->next) {
    const auto holds_up = [&](const auto& follower) {
      return conflict(follower->request(), *next);
    };
    if (next->call.plan != leading.call.plan || !may_overlap(*next) || conflict(leading, *next) ||
        std::ranges::any_of(followers_, holds_up)) {
      return;
    }
    if (spares_.empty()) spares_.push_back(std::make_unique<PlanExecutor>(settings_));
    spare_bytes_ -= spares_.back()->footprint();
    followers_.push_back(std::move(spares_.back()));
    spares_.pop_back();
    followers_.back()->start(*next);
  }
}

bool Pipeline::advance(PlanExecutor& leader, Request* queued) {
  admit(leader.request(), queued);
  bool moved = false;
  const PlanExecutor* ahead = &leader;
  for (const std::unique_ptr<PlanExecutor>& follower : followers_) {
    moved |= follower->advance_behind(*ahead);
    ahead = follower.get();
  }
  return moved;
}

bool Pipeline::promote(PlanExecutor& leader) {
  if (empty()) return false;
  leader.take_over(*followers_.front());
  spare_bytes_ += followers_.front()->footprint();
  spares_.push_back(std::move(followers_.front()));
  followers_.erase(followers_.begin());
  return true;
}

}  // namespace plait
