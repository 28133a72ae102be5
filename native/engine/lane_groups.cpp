#include "engine/lane_groups.h"

#include <algorithm>
#include <map>
#include <numeric>

namespace plait {

namespace {

// Union-find. A set goes by its first lane.
class LaneSets {
 public:
  explicit LaneSets(std::size_t lanes) : parents_(lanes) {
    std::iota(parents_.begin(), parents_.end(), 0);
  }

  std::uint32_t first(std::uint32_t lane) {
    while (parents_[lane] != lane) lane = parents_[lane] = parents_[parents_[lane]];
    return lane;
  }

  void join(std::uint32_t one, std::uint32_t other) {
    one = first(one), other = first(other);
    parents_[std::max(one, other)] = std::min(one, other);
  }

 private:
  std::vector<std::uint32_t> parents_;
};

}  // namespace

std::vector<std::vector<std::uint32_t>> group_lanes(const Plan& plan,
                                                    const Connections& connections) {
  if (plan.threads < 2 || plan.is_alltoallv || plan.closing_barrier || plan.opening) return {};
  const std::size_t lanes = plan.lanes.size();
  LaneSets sets(lanes);
  // The first lane that uses each. Parts count too: two steps may be ordered only by messages
  // through a peer, and a step may send before it has stored.
  std::map<std::uint32_t, std::uint32_t> channels, scratch, parts;
  for (std::uint32_t lane = 0; lane < lanes; ++lane) {
    const auto use = [&](auto& users, std::uint32_t number) {
      sets.join(lane, users.try_emplace(number, lane).first->second);
    };
    for (const Step& step : plan.lanes[lane]) {
      for (const Dependency& other : step.after) sets.join(lane, other.lane);
      if (!step.sources.empty()) use(parts, step.part);
      for (const std::vector<Operand>* operands : {&step.sources, &step.targets}) {
        for (const Operand& operand : *operands) {
          if (operand.where == Where::scratch) use(scratch, operand.index);
          const Endpoint* end = operand.endpoint();
          if (!end) continue;
          if (!connections.shares_memory(end->peer)) return {};
          use(channels, end->channel);
        }
      }
    }
  }
  // A channel's lanes are next to each other, so groups of one number talk to each other.
  std::vector<std::vector<std::uint32_t>> groups(plan.threads);
  for (std::uint32_t lane = 0; lane < lanes; ++lane) {
    groups[sets.first(lane) * groups.size() / lanes].push_back(lane);
  }
  std::erase_if(groups, [](const auto& group) { return group.empty(); });
  if (groups.size() < 2) groups.clear();
  return groups;
}

}  // namespace plait
