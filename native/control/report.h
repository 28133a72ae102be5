// A failure in words, for where no Python can run. plait/runtime/faults/diagnostics.py words the
// errors.
#pragma once

#include <string>

#include "control/failure.h"

namespace plait {

std::string describe(const Failure&, const std::string& communicator);

}  // namespace plait
