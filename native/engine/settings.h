// What a communicator's engine is told when it starts.
#pragma once

#include <cstddef>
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
  std::size_t stream_from = SIZE_MAX;  // An output this long is written round the cache.
};

}  // namespace plait
