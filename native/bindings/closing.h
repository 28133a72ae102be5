// The steps of closing a communicator, for plait/runtime/lifetime.py.
#pragma once

#include "bindings/python.h"

namespace plait {

void define_closing(nb::module_&);

}  // namespace plait
