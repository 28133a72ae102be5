// All that a communicator's native half asks of Python. plait/runtime/callbacks.py has the methods.
#pragma once

#include <vector>

#include "bindings/python.h"

namespace plait {

class Callbacks {
  nb::handle bind(const char* name) { return bound_.emplace_back(source_.attr(name)); }

  nb::handle source_;  // Only for the constructor.
  std::vector<nb::object> bound_;

 public:
  // Every method is looked up here, so that none can be missing when a failure needs it.
  explicit Callbacks(nb::handle source) : source_(source) {}

  int traverse(visitproc visit, void* arg) const {
    for (const nb::object& method : bound_) Py_VISIT(method.ptr());
    return 0;
  }

  const nb::handle plans = bind("plans");
  const nb::handle allocate = bind("allocate");
  const nb::handle common_type = bind("common_type");
  const nb::handle exchange_counts = bind("exchange_counts");
  const nb::handle call_with_imports = bind("call_with_imports");
  const nb::handle reduce_tensor = bind("reduce_tensor");
  const nb::handle allocate_storage = bind("allocate_storage");
  const nb::handle cell_history = bind("cell_history");
  const nb::handle signs_objects = bind("signs_objects");
  const nb::handle sign_object = bind("sign_object");
  const nb::handle check_object = bind("check_object");
  const nb::handle next_serial = bind("next_serial");
  const nb::handle accept_serial = bind("accept_serial");
  const nb::handle gpu_collective = bind("gpu_collective");
  const nb::handle gpu_p2p = bind("gpu_p2p");
  const nb::handle await_gpu = bind("await_gpu");
  const nb::handle error = bind("error");
  const nb::handle timeout_error = bind("timeout_error");
  const nb::handle fork_error = bind("fork_error");
  const nb::handle warn_of_stall = bind("warn_of_stall");
};

}  // namespace plait
