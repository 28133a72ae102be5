// Keeps an asynchronous call's parcels until its result has been made of them.
#pragma once

#include "bindings/methods.h"

namespace plait {

// Makes `call->conclude(given)` the operation's result. The collector can see `given`.
//
// The converter owns the call. Freeing it can run Python code and let other threads wait for the
// same work, so that must not happen until the operation has its result and no converter.
template <typename Call>
void conclude_later(Operation& operation, std::unique_ptr<Call> call, nb::handle given) {
  static PyMethodDef definition{
      "conclude",
      [](PyObject* pair, PyObject*) {
        auto* call = static_cast<Call*>(PyCapsule_GetPointer(PyTuple_GET_ITEM(pair, 0), nullptr));
        return returned_to_python([&] { return call->conclude(PyTuple_GET_ITEM(pair, 1)); });
      },
      METH_O, nullptr};
  const nb::capsule owner(call.release(),
                          [](void* raw) noexcept { delete static_cast<Call*>(raw); });
  operation.result = nb::none();
  operation.convert = checked(PyCFunction_New(&definition, nb::make_tuple(owner, given).ptr()));
}

}  // namespace plait
