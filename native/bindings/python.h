// Python's and NumPy's C interfaces, and the few helpers that every file here needs.
#pragma once

#include <nanobind/nanobind.h>
#include <unistd.h>

#include <string>

#define NPY_NO_DEPRECATED_API NPY_1_23_API_VERSION
#define PY_ARRAY_UNIQUE_SYMBOL plait_numpy
#ifndef PLAIT_IMPORTS_NUMPY
#define NO_IMPORT_ARRAY
#endif
#include <numpy/arrayobject.h>
#include <numpy/arrayscalars.h>

namespace plait {

namespace nb = nanobind;

[[noreturn]] inline void raise(PyObject* type, const std::string& message) {
  PyErr_SetString(type, message.c_str());
  throw nb::python_error();
}

inline nb::object checked(PyObject* result) {
  if (!result) throw nb::python_error();
  return nb::steal(result);
}

// A NumPy array of these bytes, which keeps their owner alive.
inline nb::object byte_array(void* data, npy_intp length, nb::capsule owner) {
  nb::object array = checked(PyArray_SimpleNewFromData(1, &length, NPY_UINT8, data));
  PyArray_SetBaseObject(reinterpret_cast<PyArrayObject*>(array.ptr()), owner.release().ptr());
  return array;
}

inline std::string shown(nb::handle object) { return nb::repr(object).c_str(); }
inline std::string kind_of(nb::handle object) { return Py_TYPE(object.ptr())->tp_name; }

// For a C function that may ask for the GIL. During shutdown Python ends a daemon
// thread there by unwinding its stack, which would free objects without the GIL. Such a thread
// stops here instead.
template <typename Body>
void parked_at_shutdown(Body body) {
  struct Parking {
    ~Parking() {
      while (armed) pause();
    }
    bool armed = true;
  } parking;
  body();
  parking.armed = false;
}

inline nb::object apply_python(nb::handle function, const nb::tuple& packed) {
  PyObject* result;
  parked_at_shutdown([&] { result = PyObject_Call(function.ptr(), packed.ptr(), nullptr); });
  return checked(result);
}

template <typename... Arguments>
nb::object call_python(nb::handle function, const Arguments&... arguments) {
  return apply_python(function, nb::make_tuple(arguments...));
}

// For `call_method`. It lasts as long as the process.
inline nb::handle method_name(const char* text) {
  return checked(PyUnicode_InternFromString(text)).release();
}

// Without arguments. It makes no bound method, and so is quick enough for every call.
inline nb::object call_method(nb::handle object, nb::handle name) {
  PyObject* result;
  parked_at_shutdown([&] { result = PyObject_CallMethodNoArgs(object.ptr(), name.ptr()); });
  return checked(result);
}

// `body` must not throw.
template <typename Body>
void without_gil(Body body) {
  PyThreadState* state = PyEval_SaveThread();
  body();
  parked_at_shutdown([&] { PyEval_RestoreThread(state); });
}

}  // namespace plait
