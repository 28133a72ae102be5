// The communicator's public methods. They are called with no wrapper in between.
#pragma once

#include <span>
#include <system_error>

#include "bindings/arguments.h"
#include "bindings/communicator.h"

namespace plait {

std::span<PyMethodDef> collective_methods();
std::span<PyMethodDef> p2p_methods();
std::span<PyMethodDef> object_collective_methods();
std::span<PyMethodDef> object_message_methods();

// For Plait's own use, so these are the module's. Their first argument is the communicator.
std::span<PyMethodDef> collective_functions();
std::span<PyMethodDef> p2p_functions();
std::span<PyMethodDef> object_functions();

inline void set_os_error(const std::system_error& error) {
  PyErr_SetObject(PyExc_OSError, nb::make_tuple(error.code().value(), error.what()).ptr());
}

using Method = nb::object (*)(nb::handle self, PyObject* const* values, std::size_t count,
                              PyObject* keywords);

// The result of `body` or its exception, as a function that Python calls gives them.
template <typename Body>
PyObject* returned_to_python(Body body) {
  try {
    return body().release().ptr();
  } catch (nb::python_error& error) {
    error.restore();
  } catch (const std::bad_alloc&) {
    PyErr_NoMemory();
  } catch (const std::system_error& error) {
    set_os_error(error);
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
  return nullptr;
}

template <Method method>
PyObject* entry(PyObject* self, PyObject* const* values, Py_ssize_t count, PyObject* keywords) {
  return returned_to_python([&] {
    if (!nb::inst_ready(self)) raise(PyExc_TypeError, "a communicator comes from plait.init()");
    return method(self, values, count, keywords);
  });
}

template <Method method>
PyMethodDef define(const char* name, const char* documentation) {
  return {name, reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(entry<method>)),
          METH_FASTCALL | METH_KEYWORDS, documentation};
}

}  // namespace plait
