// What a communicator's control plane is told when it starts.
#pragma once

#include <string>

#include "constants.h"
#include "system/clock.h"

namespace plait {

struct ControlSettings {
  Duration heartbeat_timeout = kHeartbeatTimeout;
  std::string name = {};  // The communicator's.
};

}  // namespace plait
