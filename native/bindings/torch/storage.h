// Keeps a tensor's memory from being freed. A reference to its storage is not enough: `resize_`
// and `share_memory_` give the storage other memory, and free what it had.
#pragma once

#include "bindings/python.h"

namespace plait {

// The memory that `tensor` has now lasts as long as the result.
nb::object hold_storage(nb::handle tensor);

}  // namespace plait
