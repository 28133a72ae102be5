// What a communicator's engine is told when it starts.
#pragma once

#include <cstdint>
#include <string>

#include "system/clock.h"

namespace plait {

inline constexpr Duration kHeartbeatTimeout = 8s;

struct Settings {
  Duration timeout;
  bool crowded;  // Ranks outnumber cores.
  std::uint16_t epoch;
  std::uint64_t first_sequence;
  Duration heartbeat_timeout = kHeartbeatTimeout;
  std::string name = {};
  std::string desk = {};  // The abstract socket at which `plait status` may ask, if any.
};

}  // namespace plait
