// The fabric as Python sees it during start-up, before an engine takes it over.
#pragma once

#include <memory>

#include "bindings/python.h"
#include "transport/fabric/fabric.h"

namespace plait {

void define_fabric(nb::module_&);

// From a `_native.Fabric`, or null from None.
std::shared_ptr<Fabric> share_fabric(nb::handle);

}  // namespace plait
