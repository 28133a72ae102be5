// PyTorch negates and conjugates a tensor by setting a bit, of which DLPack says nothing.
#pragma once

#include "bindings/python.h"

namespace plait {

bool is_negated(nb::handle tensor);
bool is_conjugated(nb::handle tensor);

}  // namespace plait
