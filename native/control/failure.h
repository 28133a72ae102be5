// Why a communicator stopped. plait/runtime/faults/diagnostics.py turns it into an error.
#pragma once

#include <cstdint>
#include <limits>
#include <string>
#include <vector>

#include "control/rank_status.h"

namespace plait {

struct Failure {
  // Peers are told of those before `closed`.
  enum class Kind : std::uint8_t {
    mismatch,
    lost,
    silent,
    stall,
    aborted,
    broken,
    closed,
    unreceived
  };

  Kind kind;
  // The first collective that some rank will never finish. Each rank that stops may lower it.
  std::uint64_t sequence = std::numeric_limits<std::uint64_t>::max();
  std::uint64_t subject = 0;  // The collective that this is about, if any.
  std::vector<int> ranks = {};
  std::vector<std::string> calls = {};  // By rank, where known.
  std::string detail = {};
  std::vector<RankStatus> statuses = {};  // By rank, for a stall.
};

inline const char* name_of(Failure::Kind kind) {
  constexpr const char* kNames[] = {"mismatch", "lost",   "silent", "stall",
                                    "aborted",  "broken", "closed", "unreceived"};
  return kNames[static_cast<int>(kind)];
}

}  // namespace plait
