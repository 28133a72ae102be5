// send_object and recv_object.
//
// The message that the program's tag matches has the manifest, and a stream that is short. Each
// other part follows as a message with a tag of Plait's own, which no other object shares.

#include <cstring>
#include <mutex>

#include "bindings/objects/pending.h"
#include "bindings/objects/pickling.h"

namespace plait {

namespace {

using enum Parameter;

const Signature kSend{"send_object", {obj, dst, tag}, {async_op}, {dst}};
const Signature kRecv{"recv_object", {src, tag}, {async_op}, {}};

// A longer stream goes apart sooner than it could be copied in behind the manifest and out again.
constexpr std::size_t kMaxInlineBytes = 8 * 1024;

// What comes before the manifest.
struct Preface {
  std::uint64_t parts_tag;  // Counted from the first of Plait's own.
  std::uint64_t serial;     // Between hosts: how many objects went this way before.
};

bool is_signed(const Communicator& communicator) {
  return communicator.callbacks.signs_objects.is(Py_True);
}

nb::object subject(int sender, int receiver, std::uint64_t tag, const Preface& preface) {
  return nb::make_tuple(sender, receiver, tag, preface.serial);
}

void address(Operation& operation, Request::Kind kind, int peer, std::uint64_t tag) {
  Request& request = operation.request;
  request.kind = kind;
  request.peer = operation.named_peer = peer;
  request.tag = tag;
  request.call.name = kind == Request::Kind::send ? &kSend.name : &kRecv.name;
  request.call.type = &object_type();
  operation.result = nb::none();
}

void prepare_send(Operation& operation, int peer, std::uint64_t tag, const Part& part) {
  address(operation, Request::Kind::send, peer, tag);
  operation.request.input.assign_flat(part.data, part.bytes);
  operation.x.object = part.owner;
}

nb::object send_object(nb::handle self, PyObject* const* values, std::size_t count,
                       PyObject* keywords) {
  Communicator& communicator = Communicator::of(self);
  communicator.engine();
  const Arguments arguments(kSend, values, count, keywords);
  arguments.require(obj);
  if (arguments.any_tag()) {
    raise(PyExc_TypeError, "send_object() needs an integer tag. Only recv_object() takes tag=None");
  }
  const int peer = arguments.rank(dst, communicator.size, 0);
  const std::uint32_t given_tag = arguments.tag();
  const bool async = arguments.async(), signs = is_signed(communicator);

  Parcel parcel;
  pickle(communicator.callbacks, kSend.name, arguments.or_none(obj), parcel);
  parcel.is_inline = parcel.stream.bytes <= kMaxInlineBytes;
  if (async) parcel.copy_mutable_parts();
  static std::uint32_t next_tag = 0;  // Guarded by the GIL.
  Preface preface{parcel.is_whole() ? 0 : next_tag++, 0};
  if (signs) {
    preface.serial = nb::cast<std::uint64_t>(call_python(communicator.callbacks.next_serial, peer));
    parcel.sign(communicator.callbacks, subject(communicator.rank, peer, given_tag, preface));
  }
  Part head;
  head.bytes =
      sizeof preface + parcel.manifest_bytes(signs) + (parcel.is_inline ? parcel.stream.bytes : 0);
  head.allocate(communicator.callbacks);
  std::memcpy(head.data, &preface, sizeof preface);
  parcel.write(std::span(head.data, head.bytes).subspan(sizeof preface), signs);

  std::vector<std::unique_ptr<Operation>> operations;
  const auto send = [&](std::uint64_t tag, const Part& part) {
    if (async) return prepare_send(*operations.emplace_back(new Operation), peer, tag, part);
    Operation operation;
    prepare_send(operation, peer, tag, part);
    communicator.run(self, operation);
  };
  send(given_tag, head);
  for (std::size_t index = 0; index < parcel.parts(); ++index) {
    if (const Part* part = parcel.apart(index)) send(kFirstOwnTag + preface.parts_tag, *part);
  }
  return async ? communicator.start(self, std::move(operations)) : nb::none();
}

// What is left of a receive once its first message has come.
class Arrival {
 public:
  Arrival(nb::handle self, const Request& head) : self_(self), head_(head) {}

  nb::object conclude(nb::handle) {
    // Several threads may wait for one receive.
    std::unique_lock lock(mutex_, std::try_to_lock);
    if (!lock) without_gil([&] { lock.lock(); });
    if (!has_parts_) take_parts();
    return unpickle(Communicator::of(self_).callbacks, parcel_);
  }

 private:
  void take_parts() {
    Communicator& communicator = Communicator::of(self_);
    const std::span<const std::byte> head(head_.output.data, head_.output.bytes);
    const bool signs = is_signed(communicator);
    Preface preface;
    if (head.size() < sizeof preface) Parcel::refuse();
    std::memcpy(&preface, head.data(), sizeof preface);
    parcel_ = {};
    parcel_.read(head.subspan(sizeof preface), signs);
    try {
      parcel_.allocate(communicator.callbacks);
    } catch (nb::python_error& error) {
      communicator.interrupt(error);  // The message is lost, and its sender may be waiting.
      throw;
    }
    for (std::size_t index = 0; index < parcel_.parts(); ++index) {
      const Part* part = parcel_.apart(index);
      if (!part) continue;
      Operation operation;
      address(operation, Request::Kind::receive, head_.peer,
              kFirstOwnTag + preface.parts_tag % kFirstOwnTag);
      operation.request.output.assign_flat(part->data, part->bytes);
      communicator.run(self_, operation);
    }
    if (signs) {
      parcel_.check(self_, head_.peer, subject(head_.peer, communicator.rank, head_.tag, preface));
      call_python(communicator.callbacks.accept_serial, self_, head_.peer, preface.serial);
    }
    has_parts_ = true;
  }

  const nb::handle self_;
  const Request& head_;
  Parcel parcel_;
  bool has_parts_ = false;
  std::recursive_mutex mutex_;
};

nb::object recv_object(nb::handle self, PyObject* const* values, std::size_t count,
                       PyObject* keywords) {
  Communicator& communicator = Communicator::of(self);
  communicator.engine();
  const Arguments arguments(kRecv, values, count, keywords);
  const auto prepare = [&](Operation& operation) {
    address(operation, Request::Kind::receive, arguments.rank(src, communicator.size, -1),
            arguments.tag());
    operation.request.any_tag = arguments.any_tag();
    operation.request.grows = true;
  };
  if (arguments.async()) {
    std::vector<std::unique_ptr<Operation>> operations;
    Operation& operation = *operations.emplace_back(new Operation);
    prepare(operation);
    conclude_later(operation, std::make_unique<Arrival>(self, operation.request), Py_None);
    return communicator.start(self, std::move(operations));
  }
  Operation operation;
  prepare(operation);
  communicator.run(self, operation);
  return Arrival(self, operation.request).conclude({});
}

}  // namespace

std::span<PyMethodDef> object_message_methods() {
  static PyMethodDef methods[] = {
      define<send_object>(
          "send_object",
          "send_object($self, obj, dst, tag=0, *, async_op=False)\n--\n\n"
          "Send `obj` to rank `dst`. This may wait for the matching `recv_object`."),
      define<recv_object>(
          "recv_object",
          "recv_object($self, src=None, tag=0, *, async_op=False)\n--\n\n"
          "Return an object from rank `src`, or from any rank. With `tag=None`, any tag matches."),
  };
  return methods;
}

}  // namespace plait
