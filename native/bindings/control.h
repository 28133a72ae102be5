// What Python needs of a communicator's control plane: ranks' statuses, failure causes, and the
// control messages of `shrink`.
#pragma once

#include "bindings/communicator.h"

namespace plait {

void define_control(nb::module_&);

// Peers' texts need not be UTF-8.
nb::str lenient(const std::string&);

}  // namespace plait
