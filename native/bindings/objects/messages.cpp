// send_object and recv_object.
//
// The message that the program's tag matches has the manifest, and a stream that is short. Each
// other part follows as a message with a tag of Plait's own, which no other part shares.

#include <cstring>
#include <mutex>

#include "bindings/objects/pending.h"
#include "bindings/objects/pickling.h"
#include "system/pages.h"

namespace plait {

namespace {

using enum Parameter;

const Signature kSend{"send_object", {obj, dst, tag}, {async_op}, {dst}};
const Signature kRecv{"recv_object", {src, tag}, {async_op}, {}};

// A longer stream goes apart sooner than it could be copied in behind the manifest and out again.
constexpr std::size_t kMaxInlineBytes = 8 * 1024;

// What comes before the manifest.
struct Preface {
  std::uint64_t parts_tag;  // Of part 0, counted from the first of Plait's own.
  std::uint64_t serial;     // Between hosts: how many objects went this way before.
};

std::uint64_t tag_of(const Preface& preface, std::size_t part) {
  return kFirstOwnTag + (preface.parts_tag + part) % kFirstOwnTag;
}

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
  request.call.type = &kObjectType;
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
  Preface preface{next_tag, 0};
  if (!parcel.is_whole()) next_tag += parcel.parts();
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
    if (const Part* part = parcel.apart(index)) send(tag_of(preface, index), *part);
  }
  return async ? communicator.start(self, std::move(operations)) : nb::none();
}

// What is left of a receive once its first message has come.
//
// A thread that waits for it receives the parts into the objects that will keep them. If none does,
// the engine receives them into plain memory, or the sender would wait for the program's `wait`.
class Arrival final : public Sequel {
 public:
  Arrival(nb::handle self, const Request& receive)
      : self_(self), receive_(receive), is_signed_(is_signed(Communicator::of(self))) {}

  bool prepare(Request& filled) override {
    if (filled_.empty()) {
      if (filled.waiters) return false;
      read_head();
    }
    const std::size_t index = parcel_.is_inline + filled_.size();
    const Part* part = parcel_.apart(index);
    if (!part) return false;
    filled.output.assign_flat(filled_.emplace_back().at_least(part->bytes), part->bytes);
    fault_in(filled.output.data, part->bytes);
    filled.tag = tag_of(preface_, index);
    filled.grows = false;
    return true;
  }

  nb::object conclude(nb::handle) {
    Communicator& communicator = Communicator::of(self_);
    // Several threads may wait for one receive.
    std::unique_lock lock(mutex_, std::try_to_lock);
    if (!lock) without_gil([&] { lock.lock(); });
    if (stage_ == Stage::broken) communicator.raise_if_failed();
    if (stage_ == Stage::begun) {
      stage_ = Stage::broken;
      try {
        take_parts(communicator);
      } catch (const std::exception&) {
        // The message is lost, and its sender may be waiting.
        if (communicator.is_open()) communicator.abort("it could not take in an object");
        throw;
      }
      stage_ = Stage::whole;
    }
    if (stage_ != Stage::whole)
      raise(PyExc_RuntimeError, "a receive was waited for within its wait");
    return unpickle(communicator.callbacks, parcel_);
  }

 private:
  enum class Stage { begun, broken, whole };

  void read_head() {
    const std::span<const std::byte> head(receive_.output.data, receive_.output.bytes);
    if (head.size() < sizeof preface_) Parcel::refuse();
    std::memcpy(&preface_, head.data(), sizeof preface_);
    parcel_.read(head.subspan(sizeof preface_), is_signed_);
    tag_ = receive_.tag;
  }

  void take_parts(Communicator& communicator) {
    const int sender = receive_.peer;
    if (filled_.empty()) read_head();
    parcel_.allocate(communicator.callbacks, filled_);
    for (std::size_t index = parcel_.is_inline; filled_.empty() && index < parcel_.parts();
         ++index) {
      const Part& part = *parcel_.apart(index);
      Operation operation;
      address(operation, Request::Kind::receive, sender, tag_of(preface_, index));
      operation.request.output.assign_flat(part.data, part.bytes);
      communicator.run(self_, operation);
    }
    if (!is_signed_) return;
    parcel_.check(self_, sender, subject(sender, communicator.rank, tag_, preface_));
    call_python(communicator.callbacks.accept_serial, self_, sender, preface_.serial);
  }

  const nb::handle self_;
  const Request& receive_;
  const bool is_signed_;
  Preface preface_;
  std::uint64_t tag_;
  Parcel parcel_;
  std::vector<Buffer> filled_;  // The parts that the engine has received by itself.
  Stage stage_ = Stage::begun;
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
    auto arrival = std::make_unique<Arrival>(self, operation.request);
    operation.request.sequel = arrival.get();
    conclude_later(operation, std::move(arrival), Py_None);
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
