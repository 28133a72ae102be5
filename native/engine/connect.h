// Ties a plan's operands to the ends of connections.
#pragma once

#include "engine/plan.h"
#include "transport/wiring.h"

namespace plait {

void connect(Plan&, Wiring&);

}  // namespace plait
