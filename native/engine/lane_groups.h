// Finds the lanes of a plan that different threads may run at once.
#pragma once

#include "engine/plan.h"
#include "transport/connections.h"

namespace plait {

// For a connected plan: its `groups`.
std::vector<std::vector<std::uint32_t>> group_lanes(const Plan&, const Connections&);

}  // namespace plait
