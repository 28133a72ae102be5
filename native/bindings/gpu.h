// A collective on a GPU's arrays is checked like any other, and then handed to
// plait.gpu.executor.
#pragma once

#include "bindings/communicator.h"

namespace plait {

// Whether the operation's arrays are on a GPU. Raises unless they are all in one place.
bool is_on_gpu(const Operation&);

// `numbered` is set once the call has used up its number, whatever happens afterwards.
nb::object call_on_gpu(nb::handle self, Operation&, const PlanKey&, bool async, bool& numbered);

void define_gpu(nb::module_&);

}  // namespace plait
