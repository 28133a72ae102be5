#include "bindings/objects/parcel.h"

#include <cstring>

#include "system/pages.h"

namespace plait {

namespace {

// A manifest is this, a word for each buffer with its length and its kind, and perhaps a MAC.
struct Start {
  std::uint64_t stream_bytes;
  std::uint32_t buffers, is_inline;
};

constexpr unsigned kKindBits = 3;

// The bound keeps sums of lengths far from overflow.
std::uint64_t length_of(std::uint64_t claimed) {
  if (claimed >> 44) Parcel::refuse();
  return claimed;
}

std::byte* as_bytes(void* data) { return static_cast<std::byte*>(data); }

}  // namespace

Part Part::of(Kind kind, nb::handle source) {
  PyObject* raw = source.ptr();
  if (PyBytes_CheckExact(raw)) {
    return {kind, static_cast<std::uint64_t>(PyBytes_GET_SIZE(raw)),
            as_bytes(PyBytes_AS_STRING(raw)), nb::borrow(source)};
  }
  if (PyUnicode_CheckExact(raw)) {
    return {kind, static_cast<std::uint64_t>(PyUnicode_GET_LENGTH(raw)),
            as_bytes(PyUnicode_DATA(raw)), nb::borrow(source)};
  }
  nb::object view = checked(PyMemoryView_FromObject(raw));  // It keeps a bytearray's length.
  const Py_buffer& buffer = *PyMemoryView_GET_BUFFER(view.ptr());
  return {kind, static_cast<std::uint64_t>(buffer.len), as_bytes(buffer.buf), std::move(view)};
}

void Part::allocate(const Callbacks& callbacks) {
  switch (kind) {
    case Kind::bytes:
      *this = of(kind, checked(PyBytes_FromStringAndSize(nullptr, bytes)));
      break;
    case Kind::ascii:
      *this = of(kind, checked(PyUnicode_New(bytes, 127)));
      break;
    case Kind::array:
    case Kind::bytearray:
      owner = checked(PyByteArray_FromStringAndSize(nullptr, bytes));
      data = as_bytes(PyByteArray_AS_STRING(owner.ptr()));
      break;
    case Kind::storage: {
      owner = call_python(callbacks.allocate_storage, bytes);
      Array array;
      View().open(owner, "a new tensor", array);
      data = array.data;
    }
  }
  fault_in(data, bytes);
}

void Part::adopt(Buffer filled, const Callbacks& callbacks) {
  if (kind != Kind::array) {
    allocate(callbacks);
    std::memcpy(data, filled.data(), bytes);
    return;
  }
  data = filled.data();
  nb::capsule keeper(new Buffer(std::move(filled)),
                     [](void* raw) noexcept { delete static_cast<Buffer*>(raw); });
  owner = byte_array(data, bytes, std::move(keeper));
}

void Part::copy() {
  Part own = of(kind, checked(PyBytes_FromStringAndSize(nullptr, bytes)));
  fault_in(own.data, bytes);
  std::memcpy(own.data, data, bytes);
  *this = std::move(own);
}

void Parcel::refuse() { throw std::runtime_error("a peer sent a malformed object"); }

Part* Parcel::apart(std::size_t index) {
  if (index == 0) return is_inline ? nullptr : &stream;
  return index <= buffers.size() ? &buffers[index - 1] : nullptr;
}

void Parcel::copy_mutable_parts() {
  for (Part& part : buffers) {
    if (PyMemoryView_Check(part.owner.ptr())) part.copy();
  }
}

std::size_t Parcel::manifest_bytes(bool is_signed) const {
  return sizeof(Start) + sizeof(std::uint64_t) * (buffers.size() + unread_buffers_) +
         (is_signed ? mac_.size() : 0);
}

void Parcel::write(std::span<std::byte> room, bool is_signed) const {
  std::byte* next = room.data();
  const auto put = [&](const void* data, std::size_t bytes) {
    std::memcpy(next, data, bytes);
    next += bytes;
  };
  const Start start{stream.bytes, static_cast<std::uint32_t>(buffers.size()), is_inline};
  put(&start, sizeof start);
  if (manifest_bytes(is_signed) > room.size()) return;
  for (const Part& part : buffers) {
    const std::uint64_t word = part.bytes << kKindBits | static_cast<unsigned>(part.kind);
    put(&word, sizeof word);
  }
  if (is_signed) put(mac_.data(), mac_.size());
  if (is_inline) put(stream.data, stream.bytes);
}

bool Parcel::read(std::span<const std::byte> rest, bool is_signed) {
  const std::size_t room = rest.size();
  const auto take = [&](std::size_t bytes) {
    if (bytes > rest.size()) refuse();
    return std::exchange(rest, rest.subspan(bytes)).data();
  };
  Start start;
  std::memcpy(&start, take(sizeof start), sizeof start);
  stream.bytes = length_of(start.stream_bytes);
  is_inline = start.is_inline;
  buffers.clear();
  unread_buffers_ = start.buffers;
  if (manifest_bytes(is_signed) > room) return false;
  buffers.resize(std::exchange(unread_buffers_, 0));
  for (Part& part : buffers) {
    std::uint64_t word;
    std::memcpy(&word, take(sizeof word), sizeof word);
    part.kind = static_cast<Part::Kind>(word & ((1 << kKindBits) - 1));
    if (part.kind > Part::Kind::array) refuse();
    part.bytes = length_of(word >> kKindBits);
  }
  if (is_signed) std::memcpy(mac_.data(), take(mac_.size()), mac_.size());
  if (is_inline) stream.data = const_cast<std::byte*>(take(stream.bytes));
  return true;
}

void Parcel::allocate(const Callbacks& callbacks, std::span<Buffer> filled) {
  if (unread_buffers_) refuse();
  if (is_inline && !stream.owner) stream.copy();
  for (std::size_t index = is_inline; index < parts(); ++index) {
    Part& part = *apart(index);
    if (part.owner) continue;
    filled.empty() ? part.allocate(callbacks)
                   : part.adopt(std::move(filled[index - is_inline]), callbacks);
  }
}

nb::list Parcel::signed_bytes() const {
  nb::list views;
  std::string kinds;
  const auto add = [&](const Part& part) {
    kinds += static_cast<char>(part.kind);
    views.append(checked(
        PyMemoryView_FromMemory(reinterpret_cast<char*>(part.data), part.bytes, PyBUF_READ)));
  };
  add(stream);
  std::ranges::for_each(buffers, add);
  views.append(nb::bytes(kinds.data(), kinds.size()));
  return views;
}

void Parcel::sign(const Callbacks& callbacks, nb::handle subject) {
  const auto mac = nb::cast<nb::bytes>(call_python(callbacks.sign_object, subject, signed_bytes()));
  if (mac.size() != mac_.size()) throw std::logic_error("a MAC has the wrong length");
  std::memcpy(mac_.data(), mac.data(), mac_.size());
}

void Parcel::check(nb::handle self, int sender, nb::handle subject) const {
  call_python(Communicator::of(self).callbacks.check_object, self, sender, subject, signed_bytes(),
              nb::bytes(mac_.data(), mac_.size()));
}

}  // namespace plait
