// plait._native. Its signatures are in _native.pyi.

#define PLAIT_IMPORTS_NUMPY
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings/closing.h"
#include "bindings/config.h"
#include "bindings/control.h"
#include "bindings/exit.h"
#include "bindings/fabric.h"
#include "bindings/gpu.h"
#include "bindings/methods.h"
#include "bindings/objects/pickling.h"
#include "bindings/pool.h"
#include "bindings/tcp.h"
#include "bindings/xla/handler.h"
#include "system/pages.h"
#include "transport/shm/cma.h"

namespace plait {

namespace {

nb::object read_memory(pid_t pid, std::uint64_t address, std::size_t bytes) {
  std::vector<std::byte> found(bytes);
  if (!cma_read(pid, found.data(), address, bytes)) return nb::none();
  return nb::bytes(found.data(), bytes);
}

// For the calls that Python makes or finishes.
void define_call_support(nb::module_& module) {
  using Of = Communicator&;
  module.def("refuse", [](Of of, const std::string& name) { of.engine().refuse(intern(name)); });
  module.def("count_collectives", [](Of of) { return of.engine().issued(); });
  module.def("abort", [](Of of, std::string why) { of.abort(std::move(why)); });
  module.def("raise_if_failed", &Communicator::raise_if_failed);
  module.def("raise_timeout", &Communicator::raise_timeout);
  module.def("warn_if_due", [](Self self) { self.p->warn_if_due(self.h); });
  module.def("await_writers", [](Self self, nb::handle x) { self.p->await_writers(self.h, x); });
  module.def("set_timeout",
             [](Of of, double seconds) { of.engine().set_timeout(from_seconds(seconds)); });
  module.def("ignore_shapes", [](Of of) { of.ignores_shapes = true; });
  module.def("allocate_shared", &Communicator::empty);
}

void translate(const std::exception_ptr& exception, void*) {
  try {
    std::rethrow_exception(exception);
  } catch (const std::system_error& error) {
    set_os_error(error);
  }
}

}  // namespace

}  // namespace plait

NB_MODULE(_native, module) {
  using namespace plait;
  if (_import_array() < 0) throw nb::python_error();
  nb::set_leak_warnings(false);  // A program may end without closing its communicators.
  nb::register_exception_translator(translate);
  set_up_pickling();

  module.def("fault_in", [](std::uintptr_t address, std::size_t bytes) {
    without_gil([&] { fault_in(reinterpret_cast<std::byte*>(address), bytes); });
  });
  module.def("cma_is_faster", cma_is_faster);
  module.def("read_memory", read_memory);
  define_exit(module);
  define_fabric(module);
  define_pool(module);
  define_tcp(module);
  define_xla(module);

  static PyType_Slot communicator_slots[] = {
      {Py_tp_traverse, reinterpret_cast<void*>(Communicator::traverse)},
      {Py_tp_clear, reinterpret_cast<void*>(Communicator::clear)},
      {}};

  define_work(module);
  auto type = nb::class_<Communicator>(module, "Communicator", nb::type_slots(communicator_slots))
                  .def("__init__", construct)
                  .def_ro("rank", &Communicator::rank)
                  .def_ro("size", &Communicator::size)
                  .def(
                      "abort", [](Communicator& self) { self.abort("it called abort()"); },
                      "End every pending and later call with an error, here and on the peers.");
  const auto define_on = [&](nb::handle owner, std::span<PyMethodDef> methods) {
    for (PyMethodDef& method : methods) {
      auto* raw = reinterpret_cast<PyTypeObject*>(type.ptr());
      owner.attr(method.ml_name) = checked(PyDescr_NewMethod(raw, &method));
    }
  };
  define_on(type, collective_methods());
  define_on(type, p2p_methods());
  define_on(type, object_collective_methods());
  define_on(type, object_message_methods());
  define_on(module, object_functions());
  define_on(module, collective_functions());
  define_on(module, p2p_functions());
  define_call_support(module);
  define_closing(module);
  define_control(module);
  define_gpu(module);
}
