// Python's handles on a pool of connections.
#pragma once

#include "bindings/python.h"
#include "engine/pool.h"

namespace plait {

// A context for a communicator that is yet to be made. It keeps its pool open.
struct Reservation {
  std::shared_ptr<Pool> pool;
  std::unique_ptr<Context> context;
};

// Leaves Python's object empty.
Reservation take_reservation(nb::handle);

// Python keeps its own descriptor, and closes it however start-up ends.
Descriptor duplicate(nb::handle fd);

void define_pool(nb::module_&);

}  // namespace plait
