// The engine's entry for programs that XLA has compiled.
#pragma once

#include "bindings/python.h"

namespace plait {

void define_xla(nb::module_&);

}  // namespace plait
