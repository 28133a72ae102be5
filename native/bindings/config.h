// Makes a communicator from plait/runtime/config.py's record.
#pragma once

#include "bindings/communicator.h"

namespace plait {

void construct(Communicator* self, nb::handle config, nb::handle callbacks);

}  // namespace plait
