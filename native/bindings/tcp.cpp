#include "bindings/tcp.h"

#include <fcntl.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <cerrno>
#include <cstring>

namespace plait {

namespace {

// Python lets go when it is told to, so that a traceback cannot keep a port open.
template <typename Pointer>
struct Holder {
  auto& get() const {
    if (!held) raise(PyExc_ValueError, "it has been closed");
    return *held;
  }

  Pointer held;
};

using HeldDestination = Holder<std::shared_ptr<Destination>>;
using HeldTls = Holder<std::unique_ptr<Tls>>;

template <typename Array>
Array read_array(nb::handle object) {
  const auto bytes = nb::cast<nb::bytes>(object);
  Array array;
  if (bytes.size() != sizeof array) {
    raise(PyExc_ValueError, "it must have " + std::to_string(sizeof array) + " bytes");
  }
  std::memcpy(array.data(), bytes.c_str(), sizeof array);
  return array;
}

// As Python's own sockets do, with BlockingIOError for EAGAIN.
ssize_t or_raise(ssize_t result) {
  if (result >= 0) return result;
  PyErr_SetFromErrno(PyExc_OSError);
  throw nb::python_error();
}

int accept(HeldDestination& self) {
  Destination& destination = self.get();
  if (const Descriptor socket = destination.accept()) {
    return or_raise(fcntl(socket.get(), F_DUPFD_CLOEXEC, 0));
  }
  const int shortage = destination.shortage();
  errno = shortage ? shortage : EAGAIN;
  return or_raise(-1);
}

ssize_t send(HeldTls& self, int socket, nb::handle data) {
  Tls& tls = self.get();
  Py_buffer view;
  if (PyObject_GetBuffer(data.ptr(), &view, PyBUF_SIMPLE)) throw nb::python_error();
  const std::unique_ptr<Py_buffer, void (*)(Py_buffer*)> release(&view, PyBuffer_Release);
  const iovec whole{view.buf, static_cast<std::size_t>(view.len)};
  return or_raise(tls.send(socket, {&whole, 1}));
}

nb::bytes receive(HeldTls& self, int socket, std::size_t most) {
  Buffer buffer;
  const ssize_t count = or_raise(self.get().recv(socket, buffer.at_least(most), most));
  return nb::bytes(buffer.data(), count);
}

}  // namespace

void define_tcp(nb::module_& module) {
  nb::class_<HeldDestination>(module, "Destination")
      .def("__init__",
           [](HeldDestination* self, const std::vector<std::string>& hosts,
              const std::vector<int>& ports, std::size_t backlog) {
             new (self) HeldDestination{std::make_shared<Destination>(hosts, ports, backlog)};
           })
      .def("port", [](HeldDestination& self) { return self.get().port(); })
      .def("expect",
           [](HeldDestination& self, nb::handle token) { self.get().expect(read_token(token)); })
      .def("fileno", [](HeldDestination& self) { return self.get().doorbell().get(); })
      .def("accept", accept)
      .def("close", [](HeldDestination& self) { self.held.reset(); });

  module.def("require_tls", Tls::require);
  nb::class_<HeldTls>(module, "Tls")
      .def("__init__",
           [](HeldTls* self, nb::handle key, bool is_server) {
             const Tls::Role role = is_server ? Tls::Role::server : Tls::Role::client;
             new (self) HeldTls{std::make_unique<Tls>(read_array<TlsKey>(key), role)};
           })
      .def("handshake", [](HeldTls& self, int socket) { or_raise(self.get().handshake(socket)); })
      .def("send", send)
      .def("recv", receive)
      .def("flush", [](HeldTls& self, int socket) { or_raise(self.get().flush(socket)); })
      .def("has_unsent", [](HeldTls& self) { return self.get().has_unsent(); })
      .def("has_buffered", [](HeldTls& self) { return self.get().has_buffered(); });
}

Token read_token(nb::handle bytes) { return read_array<Token>(bytes); }

TcpSetup read_tcp_setup(nb::handle record) {
  if (record.is_none()) return {};
  TcpSetup setup{nb::cast<HeldDestination&>(record.attr("destination")).held, {}};
  if (const nb::object key = record.attr("tls_key"); !key.is_none()) {
    setup.tls_key = read_array<TlsKey>(key);
  }
  return setup;
}

std::unique_ptr<Tls> take_tls(nb::handle object) {
  if (object.is_none()) return nullptr;
  HeldTls& holder = nb::cast<HeldTls&>(object);
  holder.get();  // A second taker must not be left with clear text.
  return std::move(holder.held);
}

}  // namespace plait
