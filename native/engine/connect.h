// Ties a plan's operands to the ends of connections.
#pragma once

#include "engine/plan.h"
#include "transport/connections.h"

namespace plait {

void connect(Plan&, Connections&);

}  // namespace plait
