// send, recv, sendrecv and probe.

#include "bindings/methods.h"

namespace plait {

namespace {

using enum Parameter;

const Signature kSend{"send", {x, dst, tag}, {async_op}, {x, dst}};
const Signature kRecv{"recv", {x, src, tag}, {async_op, at_most}, {x}};
const Signature kSendRecv{"sendrecv", {x, dst, out, src, tag}, {async_op}, {x, dst, out}};
const Signature kProbe{"probe", {src, tag}, {}, {}};

void address(Operation& operation, Request::Kind kind, int peer, const Arguments& arguments) {
  Request& request = operation.request;
  request.kind = kind;
  request.peer = operation.named_peer = peer;
  request.tag = arguments.tag();
  request.any_tag = arguments.any_tag();
  request.call.name = &arguments.name;
  request.call.type = kind == Request::Kind::send ? operation.x.type : operation.out.type;
}

void prepare_send(Communicator& communicator, const Arguments& arguments, Operation& operation) {
  if (arguments.any_tag()) [[unlikely]] {
    raise(PyExc_TypeError,
          arguments.name.text + std::string("() needs an integer tag. Only recv() takes tag=None"));
  }
  communicator.open_source(operation, arguments[x]);
  address(operation, Request::Kind::send, arguments.rank(dst, communicator.size, 0), arguments);
  operation.result = nb::none();
}

void prepare_receive(Communicator& communicator, const Arguments& arguments, Operation& operation,
                     Parameter into) {
  communicator.open_destination(operation, arguments[into], name_of(into));
  address(operation, Request::Kind::receive, arguments.rank(src, communicator.size, -1), arguments);
}

void prepare_recv(Communicator& communicator, const Arguments& arguments, Operation& operation) {
  prepare_receive(communicator, arguments, operation, x);
  operation.request.takes_less = arguments[at_most].is(Py_True);
}

bool is_on_gpu(const Operation& send, const Operation& receive) {
  return send.x.gpu >= 0 || receive.out.gpu >= 0;
}

// It comes back as the same call on the host's memory. The two operations may be one.
nb::object through_host(nb::handle self, const Arguments& arguments, const Operation& send,
                        const Operation& receive) {
  const auto array = [](const View& view) -> nb::object {
    if (!view.object) return nb::none();
    return nb::make_tuple(view.object, view.type->name.text, view.gpu);
  };
  const nb::object wanted = arguments.any_tag() ? nb::none() : nb::cast(arguments.tag());
  return call_python(Communicator::of(self).callbacks.gpu_p2p, self, array(send.x),
                     arguments.or_none(dst), array(receive.out), arguments.or_none(src), wanted,
                     arguments.async());
}

template <const Signature& signature, auto prepare>
nb::object one_way(nb::handle self, PyObject* const* values, std::size_t count,
                   PyObject* keywords) {
  Communicator& communicator = Communicator::of(self);
  communicator.engine();
  const Arguments arguments(signature, values, count, keywords);
  if (arguments.async()) {
    std::vector<std::unique_ptr<Operation>> operations;
    Operation& operation = *operations.emplace_back(new Operation);
    prepare(communicator, arguments, operation);
    if (is_on_gpu(operation, operation)) return through_host(self, arguments, operation, operation);
    return communicator.start(self, std::move(operations));
  }
  Operation operation;
  prepare(communicator, arguments, operation);
  if (is_on_gpu(operation, operation)) return through_host(self, arguments, operation, operation);
  return communicator.run(self, operation);
}

void prepare_both(Communicator& communicator, const Arguments& arguments, Operation& send,
                  Operation& receive) {
  prepare_send(communicator, arguments, send);
  prepare_receive(communicator, arguments, receive, out);
  receive.result = receive.out.object;
  if (is_on_gpu(send, receive)) return;
  if (send.request.input.overlaps(receive.request.output)) send.request.copy_input();
}

nb::object sendrecv(nb::handle self, PyObject* const* values, std::size_t count,
                    PyObject* keywords) {
  Communicator& communicator = Communicator::of(self);
  communicator.engine();
  const Arguments arguments(kSendRecv, values, count, keywords);
  if (arguments.async()) {
    std::vector<std::unique_ptr<Operation>> operations;
    Operation& send = *operations.emplace_back(new Operation);
    Operation& receive = *operations.emplace_back(new Operation);
    prepare_both(communicator, arguments, send, receive);
    if (is_on_gpu(send, receive)) return through_host(self, arguments, send, receive);
    return communicator.start(self, std::move(operations));
  }
  Operation send, receive;
  prepare_both(communicator, arguments, send, receive);
  if (is_on_gpu(send, receive)) return through_host(self, arguments, send, receive);
  return communicator.run(self, send, receive);
}

// Returns the source, the tag, the type's name if that is known, and the bytes. Or None.
template <Request::Probe kind>
nb::object probe(nb::handle self, PyObject* const* values, std::size_t count, PyObject* keywords) {
  Communicator& communicator = Communicator::of(self);
  communicator.engine();
  const Arguments arguments(kProbe, values, count, keywords);
  Operation operation;
  operation.out.type = &kObjectType;
  address(operation, Request::Kind::receive, arguments.rank(src, communicator.size, -1), arguments);
  const Request& request = operation.request;
  operation.request.probe = kind;
  communicator.run(self, operation);
  if (!request.found) return nb::none();
  const auto [type, bytes] = *request.found;
  return nb::make_tuple(request.peer, request.tag, type ? nb::cast(type->name.text) : nb::none(),
                        bytes);
}

}  // namespace

std::span<PyMethodDef> p2p_functions() {
  static PyMethodDef functions[] = {
      define<probe<Request::Probe::blocking>>("probe", nullptr),
      define<probe<Request::Probe::immediate>>("probe_now", nullptr),
  };
  return functions;
}

std::span<PyMethodDef> p2p_methods() {
  static PyMethodDef methods[] = {
      define<one_way<kSend, prepare_send>>(
          "send",
          "send($self, x, dst, tag=0, *, async_op=False)\n--\n\n"
          "Send `x` to rank `dst`. This may wait for the matching `recv`."),
      define<one_way<kRecv, prepare_recv>>(
          "recv",
          "recv($self, x, src=None, tag=0, *, async_op=False)\n--\n\n"
          "Receive into `x` from rank `src`, or from any rank, and return the source. "
          "With `tag=None`, any tag matches."),
      define<sendrecv>(
          "sendrecv",
          "sendrecv($self, x, dst, out, src=None, tag=0, *, async_op=False)\n--\n\n"
          "Send `x` to `dst` while receiving into `out` from `src`, and return `out`."),
  };
  return methods;
}

}  // namespace plait
