#include "control/report.h"

#include <algorithm>

namespace plait {

namespace {

// As in "ranks 0-2, 5", from ranks in rising order.
std::string name_ranks(const std::vector<int>& ranks) {
  if (ranks.empty()) return "its peers";
  std::string text = ranks.size() == 1 ? "rank " : "ranks ";
  for (std::size_t first = 0, last; first < ranks.size(); first = last + 1) {
    for (last = first; last + 1 < ranks.size() && ranks[last + 1] == ranks[last] + 1;) ++last;
    if (first) text += ", ";
    text += std::to_string(ranks[first]);
    if (last > first) text += "-" + std::to_string(ranks[last]);
  }
  return text;
}

// A line for each call that some ranks made.
std::string rows(const std::vector<std::string>& calls) {
  std::vector<std::pair<std::string, std::vector<int>>> groups;
  for (int rank = 0; rank < std::ssize(calls); ++rank) {
    if (calls[rank].empty()) continue;
    auto group =
        std::ranges::find(groups, calls[rank], [](const auto& each) { return each.first; });
    if (group == groups.end()) group = groups.insert(group, {calls[rank], {}});
    group->second.push_back(rank);
  }
  std::string text;
  for (const auto& [call, ranks] : groups) {
    const std::size_t tab = std::min(call.find('\t'), call.size());
    text += "\n  " + name_ranks(ranks) + "  " + call.substr(0, tab);
    if (tab + 1 < call.size()) text += " by " + call.substr(tab + 1);
  }
  return text;
}

}  // namespace

std::string describe(const Failure& failure, const std::string& communicator) {
  const std::string where = "communicator \"" + communicator + '"', who = name_ranks(failure.ranks);
  const std::string call =
      failure.subject ? "call " + std::to_string(failure.subject) + " of " + where : where;
  const std::string cause = failure.detail.empty() ? "" : ": " + failure.detail;
  switch (failure.kind) {
    case Failure::Kind::lost:
      return who + " left while " + call + " needed it" + cause;
    case Failure::Kind::silent:
      return who + " fell silent while " + call + " needed it" + cause;
    case Failure::Kind::aborted:
      return who + " aborted " + where + cause;
    case Failure::Kind::broken:
      return who + " failed in " + where + cause;
    case Failure::Kind::closed:
      return where + " is closed";
    case Failure::Kind::mismatch:
      if (failure.subject) return "ranks disagree on " + call + cause + rows(failure.calls);
      break;
    case Failure::Kind::stall:
      if (failure.subject) return call + " waited " + failure.detail + " for " + who;
      break;
    case Failure::Kind::unreceived:
      break;
  }
  return failure.detail + ", on " + where;
}

}  // namespace plait
