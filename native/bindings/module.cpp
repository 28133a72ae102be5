// plait._native. Its signatures are in _native.pyi.

#define PLAIT_IMPORTS_NUMPY
#include <fcntl.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings/control.h"
#include "bindings/exit.h"
#include "bindings/fabric.h"
#include "bindings/gpu.h"
#include "bindings/methods.h"
#include "bindings/xla/handler.h"
#include "system/pages.h"
#include "transport/shm/cma.h"

namespace plait {

namespace {

// Python keeps its own descriptor, and closes it however start-up ends.
Descriptor duplicate(nb::handle fd) {
  if (fd.is_none()) return {};
  Descriptor copy(fcntl(nb::cast<int>(fd), F_DUPFD_CLOEXEC, 0));
  if (!copy) throw_errno("keep a file descriptor");
  return copy;
}

// From a peer's record, as plait/bootstrap/transports/endpoints.py makes it.
PeerEndpoint read_endpoint(nb::handle record, const Layout& layout) {
  PeerEndpoint endpoint;
  if (!record.attr("memory").is_none()) {
    endpoint.segment = std::make_unique<Segment>(
        layout, duplicate(record.attr("memory")), duplicate(record.attr("doorbell")),
        nb::cast<pid_t>(record.attr("pid")), nb::cast<bool>(record.attr("pulls")));
  }
  for (nb::handle port : record.attr("ports")) {
    endpoint.address.push_back({nb::cast<std::string>(port[0]), nb::cast<int>(port[1])});
  }
  endpoint.over_fabric = nb::cast<std::string>(record.attr("transport")) == "fabric";
  return endpoint;
}

void construct(Communicator* self, int rank, nb::list records, nb::bytes secret, nb::list listening,
               nb::handle fabric, std::size_t buffer_bytes, std::size_t non_temporal_from,
               double timeout, bool oversubscribed, std::uint16_t epoch,
               std::uint64_t first_sequence, double heartbeat_timeout, std::string name,
               std::string status_socket, nb::handle trace_file, int job_rank) {
  const Layout layout{static_cast<int>(records.size()), buffer_bytes};
  std::vector<PeerEndpoint> endpoints;
  std::vector<Descriptor> control_sockets, listeners;
  for (nb::handle fd : listening) listeners.push_back(duplicate(fd));
  Key key{};
  std::memcpy(key.data(), secret.c_str(), std::min(secret.size(), sizeof key));
  for (nb::handle record : records) {
    endpoints.push_back(read_endpoint(record, layout));
    control_sockets.push_back(duplicate(record.attr("link")));
  }
  std::unique_ptr<Trace> trace;
  if (!trace_file.is_none()) {
    trace = std::make_unique<Trace>(TraceSettings{duplicate(trace_file.attr("descriptor")),
                                                  nb::cast<std::int64_t>(trace_file.attr("origin")),
                                                  job_rank, name});
  }
  const Settings settings{
      .timeout = from_seconds(timeout),
      .oversubscribed = oversubscribed,
      .epoch = epoch,
      .first_sequence = first_sequence,
      .control = {from_seconds(heartbeat_timeout), std::move(name), std::move(status_socket)},
      .non_temporal_from = non_temporal_from};
  auto connections = std::make_unique<Connections>(rank, std::move(endpoints), key,
                                                   std::move(listeners), share_fabric(fabric));
  new (self)
      Communicator(std::move(connections), std::move(control_sockets), settings, std::move(trace));
}

nb::object read_memory(pid_t pid, std::uint64_t address, std::size_t bytes) {
  std::vector<std::byte> found(bytes);
  if (!cma_read(pid, found.data(), address, bytes)) return nb::none();
  return nb::bytes(found.data(), bytes);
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

  module.def("fault_in", [](std::uintptr_t address, std::size_t bytes) {
    without_gil([&] { fault_in(reinterpret_cast<std::byte*>(address), bytes); });
  });
  module.def("cma_is_faster", cma_is_faster);
  module.def("read_memory", read_memory);
  module.def("segment_bytes", [](int ranks, std::size_t buffer_bytes, std::uint64_t inboxes) {
    return Layout{ranks, buffer_bytes}.inbox(inboxes);
  });
  define_exit(module);
  define_fabric(module);
  define_xla(module);

  static PyType_Slot work_slots[] = {{Py_tp_traverse, reinterpret_cast<void*>(Work::traverse)}, {}};
  static PyType_Slot communicator_slots[] = {
      {Py_tp_traverse, reinterpret_cast<void*>(Communicator::traverse)},
      {Py_tp_clear, reinterpret_cast<void*>(Communicator::clear)},
      {}};

  nb::class_<Work>(module, "Work", "An asynchronous call. Its arrays are in use until it is done.",
                   nb::type_slots(work_slots))
      .def("done", &Work::done, "Whether `wait` would return or raise at once.")
      .def("wait", &Work::wait, nb::arg("timeout").none() = nb::none(),
           "Return the call's result. After `timeout` seconds, raise StallError and leave the call "
           "running.")
      .def("_outlast", &Work::outlast)
      .def("_then", &Work::then);

  auto type =
      nb::class_<Communicator>(module, "Communicator", nb::type_slots(communicator_slots))
          .def("__init__", construct, nb::arg("rank"), nb::arg("endpoints"), nb::arg("key"),
               nb::arg("listeners"), nb::arg("fabric").none(), nb::arg("buffer_bytes"),
               nb::arg("non_temporal_from"), nb::arg("timeout"), nb::arg("oversubscribed"),
               nb::arg("epoch"), nb::arg("first_sequence"), nb::arg("heartbeat_timeout"),
               nb::arg("name"), nb::arg("status_socket"), nb::arg("trace").none(),
               nb::arg("job_rank"))
          .def_ro("rank", &Communicator::rank)
          .def_ro("size", &Communicator::size)
          .def_rw("_ignores_shapes", &Communicator::ignores_shapes)
          .def("_set_timeout",
               [](nb::pointer_and_handle<Communicator> self, double seconds) {
                 self.p->engine(self.h).set_timeout(from_seconds(seconds));
               })
          .def("_empty", [](nb::pointer_and_handle<Communicator> self,
                            std::size_t bytes) { return self.p->empty(self.h, bytes); })
          .def("_abort", [](nb::pointer_and_handle<Communicator> self,
                            std::string why) { self.p->abort(self.h, std::move(why)); })
          .def("_revoke",
               [](nb::pointer_and_handle<Communicator> self) {
                 self.p->abort(self.h, "it called shrink()", Request::Kind::revoke);
               })
          .def_prop_ro("_has_pending", &Communicator::has_pending)
          .def_prop_ro("_is_open", &Communicator::is_open)
          .def_prop_ro("_is_pardoned", &Communicator::is_pardoned)
          .def("_pardon", &Communicator::pardon)
          .def("_forget_finished", [](nb::handle self) { Communicator::clear(self.ptr()); })
          .def("_watched_collectives", &Communicator::watched_collectives)
          .def("_leave", &Communicator::leave)
          .def("_linger", &Communicator::linger)
          .def("_audit", [](nb::pointer_and_handle<Communicator> self) { self.p->audit(self.h); })
          .def("_raise_if_failed",
               [](nb::pointer_and_handle<Communicator> self) { self.p->raise_if_failed(self.h); })
          .def("_await_writers", [](nb::pointer_and_handle<Communicator> self,
                                    nb::handle array) { self.p->await_writers(self.h, array); })
          .def("_close", &Communicator::close)
          .def("_refuse", [](nb::pointer_and_handle<Communicator> self, const std::string& name) {
            self.p->engine(self.h).refuse(intern(name));
          });
  define_control(module, type);
  define_gpu(module, type);
  for (const auto methods : {collective_methods(), p2p_methods()}) {
    for (PyMethodDef& method : methods) {
      auto* raw = reinterpret_cast<PyTypeObject*>(type.ptr());
      type.attr(method.ml_name) = checked(PyDescr_NewMethod(raw, &method));
    }
  }
}
