// What a communicator's control plane is told when it starts.
#pragma once

#include <string>

#include "system/clock.h"

namespace plait {

inline constexpr Duration kHeartbeatTimeout = 8s;

struct ControlSettings {
  Duration heartbeat_timeout = kHeartbeatTimeout;
  std::string name = {};           // The communicator's.
  std::string status_socket = {};  // The abstract socket at which `plait status` may ask, if any.
};

}  // namespace plait
