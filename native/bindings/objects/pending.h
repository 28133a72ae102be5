// Keeps an asynchronous call's parcels until its result has been made of them.
#pragma once

#include "bindings/methods.h"

namespace plait {

// Makes `call->conclude(given)` the operation's result. The collector can see `given`.
template <typename Call>
void conclude_later(Operation& operation, std::unique_ptr<Call> call, nb::handle given) {
  static PyMethodDef definition{
      "conclude",
      [](PyObject*, PyObject* pair) {
        auto* call = static_cast<Call*>(PyCapsule_GetPointer(PyTuple_GET_ITEM(pair, 0), nullptr));
        return returned_to_python([&] { return call->conclude(PyTuple_GET_ITEM(pair, 1)); });
      },
      METH_O, nullptr};
  const nb::capsule owner(call.release(),
                          [](void* raw) noexcept { delete static_cast<Call*>(raw); });
  operation.result = nb::make_tuple(owner, given);
  operation.convert = checked(PyCFunction_New(&definition, nullptr));
}

}  // namespace plait
