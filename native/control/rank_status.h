// Where a rank is in its program, for people. plait/runtime/monitor/rank_status.py puts it into
// words.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "system/clock.h"

namespace plait {

struct RankStatus {
  // What the rank says of itself. A pid of zero: it has said nothing yet.
  std::uint32_t pid = 0;
  std::string host;
  std::uint64_t issued = 0, finished = 0;  // The numbers of its latest collectives.
  std::string last;                        // Its latest call, which may be a send or a receive.
  std::string failure;                     // The kind, once it has stopped.
  std::string waiting;                     // The call that stands still, if any.
  std::vector<int> blockers;
  double waited = 0;
  double warned = 0;      // When it took on the warning about this wait, by the wall clock.
  std::string elsewhere;  // A call that stands still in another of its communicators.

  // What the rank that holds this status adds about the rank that it describes.
  double unanswered = 0;  // For how long a probe has been.
  std::uint8_t left = false;
};

// This process's pid and host, and nothing else.
RankStatus own_identity();

// As in "call 7: barrier", from what `describe` gave for the call, or from nothing.
inline std::string numbered(std::uint64_t sequence, const std::string& described) {
  const std::string number = "call " + std::to_string(sequence);
  return described.empty() ? number : number + ": " + described.substr(0, described.find('\t'));
}

}  // namespace plait
