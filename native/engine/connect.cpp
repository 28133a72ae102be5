#include "engine/connect.h"

#include <algorithm>
#include <ranges>
#include <unordered_set>

#include "engine/lane_groups.h"

namespace plait {

namespace {

// Up to here, to look at all costs less than to keep track of those that are ready.
constexpr std::size_t kFewLanes = 64, kFewSockets = 2;

void find_ends(Step& step, Connections& connections) {
  for (Operand& source : step.sources) {
    if (source.where != Where::wire) continue;
    if (step.action == Action::reclaim) {
      source.sender = &connections.sender(source.index, source.channel);
    } else {
      source.receiver = &connections.receiver(source.index, source.channel);
      step.announces |= !source.receiver->has_own_memory;
    }
  }
  for (Operand& target : step.targets) {
    if (target.where == Where::wire) {
      target.sender = &connections.sender(target.index, target.channel);
    } else if (target.where == Where::back) {
      target.receiver = &connections.receiver(target.index, target.channel);
    }
  }
}

// A sender that copies its payload anyway can take it from where the step has already stored it.
void count_stores(Step& step) {
  step.stores = step.targets.size();
  if (step.action != Action::move) return;
  const auto others = std::ranges::stable_partition(step.targets, [](const Operand& target) {
    return !target.sender || target.sender->has_own_memory;
  });
  step.stores = std::max<std::size_t>(step.targets.size() - others.size(), 1);
}

// A plan is made for one kind of network, but a pair of ranks may have another.
void check_stable(Step& step, const Plan& plan) {
  const auto is_safe = [&](const Operand& target) {
    const Sender* sender = target.sender;
    return !sender || sender->has_own_memory || sender->tracks_stable() || plan.closing_barrier;
  };
  if (!std::ranges::all_of(step.targets, is_safe)) step.stable.reset();
}

void mark_bursts(std::vector<Step>& lane) {
  std::unordered_set<const Sender*> soon;  // Used before the lane next waits for a peer.
  std::vector<Step*> moves;
  for (std::size_t index = 0; index < lane.size(); index += lane[index].chunks) {
    moves.push_back(&lane[index]);
  }
  for (Step* step : std::views::reverse(moves)) {
    for (Operand& target : step->targets) {
      if (target.sender) target.more = !soon.insert(target.sender).second;
    }
    const auto is_wire = [](const Operand& source) { return source.where == Where::wire; };
    if (std::ranges::any_of(step->sources, is_wire)) soon.clear();
  }
}

bool pipelines(const Plan& plan) {
  if (plan.loans || plan.closing_barrier || plan.opening || plan.lanes.size() > kFewLanes) {
    return false;
  }
  std::unordered_set<const Endpoint*> used;
  const auto allows_it = [&](const Operand& operand) {
    // Such a sender holds a payload until the peer makes its call, and has no drains.
    if (operand.sender && operand.sender->tracks_stable()) return false;
    const Endpoint* end = operand.endpoint();
    return !end || used.insert(end).second;
  };
  for (const std::vector<Step>& lane : plan.lanes) {
    for (std::size_t index = 0; index < lane.size(); index += lane[index].chunks) {
      if (!std::ranges::all_of(lane[index].sources, allows_it) ||
          !std::ranges::all_of(lane[index].targets, allows_it)) {
        return false;
      }
    }
  }
  return true;
}

}  // namespace

void connect(Plan& plan, Connections& connections) {
  std::unordered_set<const Receiver*> sockets;
  for (std::vector<Step>& lane : plan.lanes) {
    for (Step& step : lane) {
      find_ends(step, connections);
      count_stores(step);
      check_stable(step, plan);
      for (const Operand& source : step.sources) {
        if (source.receiver && !source.receiver->has_own_memory) sockets.insert(source.receiver);
      }
      step.converts = step.quantizes || std::ranges::any_of(step.sources, &Operand::quantized);
    }
    mark_bursts(lane);
  }
  plan.tracks_ready_lanes = plan.lanes.size() > kFewLanes || sockets.size() > kFewSockets;
  plan.pipelines = pipelines(plan);
  plan.groups = group_lanes(plan, connections);
  if (plan.closing_barrier) connect(*plan.closing_barrier, connections);
  if (plan.opening) connect(*plan.opening, connections);
}

}  // namespace plait
