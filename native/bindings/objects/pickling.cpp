#include "bindings/objects/pickling.h"

#include <cstring>
#include <optional>

#include "bindings/methods.h"

namespace plait {

namespace {

using Kind = Part::Kind;

// A shorter buffer is copied into the stream and out again sooner than it could travel apart.
constexpr std::size_t kMinApartBytes = 16 * 1024;

// A pickler's tables never shrink, and clearing long ones would slow shorter pickles. So it is
// replaced after a long stream, or after one that is several times shorter than its longest.
constexpr std::size_t kMaxReusedBytes = 16 * 1024, kShortBytes = 256, kShorterBy = 4;

constexpr int kProtocol = 5;

// These references are never given up.
nb::handle pickler_type, file_type, pickling_error, loads, buffers_keyword, registered_reducers;

nb::object call_pickle(const Callbacks& callbacks, nb::handle function, PyObject* first,
                       PyObject* buffers = nullptr) {
  PyObject *values[] = {function.ptr(), first, buffers}, *result;
  PyObject* keywords = buffers ? buffers_keyword.ptr() : nullptr;
  parked_at_shutdown([&] {
    result = Py_IsInitialized()
                 ? PyObject_Vectorcall(function.ptr(), values + 1, 1, keywords)
                 : PyObject_Vectorcall(callbacks.call_with_imports.ptr(), values, 2, keywords);
  });
  return checked(result);
}

// NumPy's own way names a function and a dtype object, which takes several times as long.
nb::object reduce_array(nb::handle object) {
  auto* array = reinterpret_cast<PyArrayObject*>(object.ptr());
  PyArray_Descr* dtype = PyArray_DESCR(array);
  if (!PyTypeNum_ISNUMBER(dtype->type_num) || !PyArray_ISNBO(dtype->byteorder) ||
      PyDataType_METADATA(dtype) || PyDataType_HASFIELDS(dtype) ||
      !PyArray_IS_C_CONTIGUOUS(array) || !PyArray_SIZE(array)) {
    return nb::not_implemented();
  }
  const nb::object shape =
      checked(PyArray_IntTupleFromIntp(PyArray_NDIM(array), PyArray_DIMS(array)));
  return nb::make_tuple(object.type(),
                        nb::make_tuple(shape, nb::str(&dtype->type, 1),
                                       checked(PyPickleBuffer_FromObject(object.ptr()))));
}

// A `pickle.Pickler` with its file and its hooks. Making one takes longer than a short pickle.
class Pickler {
 public:
  void dump(const Callbacks& callbacks, nb::handle object, Parcel& parcel) {
    if (!dump_) renew();
    callbacks_ = &callbacks;
    parcel_ = &parcel;
    call_pickle(callbacks, dump_, object.ptr());
    if (joined_) parcel.stream = Part::of(Kind::bytes, std::exchange(joined_, {}));
    longest_ = std::max(longest_, parcel.stream.bytes);
    if (longest_ <= std::min(kMaxReusedBytes, kShorterBy * (parcel.stream.bytes + kShortBytes))) {
      checked(PyObject_CallNoArgs(clear_memo_.ptr()));
    } else {
      dump_.reset();
      clear_memo_.reset();
    }
  }

 private:
  template <nb::object (Pickler::*method)(nb::handle)>
  nb::object hook() {
    static PyMethodDef definition{
        "hook",
        [](PyObject* capsule, PyObject* argument) {
          auto* pickler = static_cast<Pickler*>(PyCapsule_GetPointer(capsule, nullptr));
          return returned_to_python([&] { return (pickler->*method)(argument); });
        },
        METH_O, nullptr};
    const nb::object capsule = checked(PyCapsule_New(this, nullptr, nullptr));
    return checked(PyCFunction_New(&definition, capsule.ptr()));
  }

  void renew() {
    static const nb::handle dump = method_name("dump"), clear_memo = method_name("clear_memo"),
                            reducer_override = method_name("reducer_override");
    const nb::object pickler = pickler_type(file_, kProtocol, true, buffer_callback_);
    pickler.attr(reducer_override) = reducer_;
    longest_ = 0;
    dump_ = pickler.attr(dump);
    clear_memo_ = pickler.attr(clear_memo);
  }

  nb::object reduce(nb::handle object) {
    const bool is_array = PyArray_CheckExact(object.ptr());
    if (!is_array &&
        (std::strcmp(Py_TYPE(object.ptr())->tp_name, "Tensor") || !Py_IsInitialized())) {
      return nb::not_implemented();
    }
    if (PyDict_GetItem(registered_reducers.ptr(), object.type().ptr()))
      return nb::not_implemented();
    nb::object reduced =
        is_array ? reduce_array(object) : call_python(callbacks_->reduce_tensor, object);
    if (PyTuple_Check(reduced.ptr())) {
      reduced_buffer_ = reduced[1][is_array ? 2 : 0];
      reduced_kind_ = is_array ? Kind::array : Kind::storage;
    }
    return reduced;
  }

  // Returns whether the buffer goes into the stream.
  nb::object take_buffer(nb::handle buffer) {
    const Kind writable =
        std::exchange(reduced_buffer_, {}).is(buffer) ? reduced_kind_ : Kind::bytearray;
    const Py_buffer* view = PyPickleBuffer_GetBuffer(buffer.ptr());
    if (!view) throw nb::python_error();
    if (static_cast<std::size_t>(view->len) < kMinApartBytes) return nb::bool_(true);
    parcel_->buffers.push_back(Part::of(view->readonly ? Kind::bytes : writable, buffer));
    return nb::bool_(false);
  }

  nb::object write(nb::handle data) {
    Part part = Part::of(Kind::bytes, data);
    if (!parcel_->stream.owner) {
      parcel_->stream = std::move(part);
      return nb::none();
    }
    if (!joined_) joined_ = checked(PyByteArray_FromObject(parcel_->stream.owner.ptr()));
    const std::size_t kept = PyByteArray_GET_SIZE(joined_.ptr());
    // The slack stays allocated, so that the pickle's last opcodes move no long payload.
    for (const std::size_t slack : {part.bytes / 64, std::size_t{0}}) {
      if (PyByteArray_Resize(joined_.ptr(), kept + part.bytes + slack)) throw nb::python_error();
    }
    std::memcpy(PyByteArray_AS_STRING(joined_.ptr()) + kept, part.data, part.bytes);
    return nb::none();
  }

  const nb::object file_ = file_type(nb::arg("write") = hook<&Pickler::write>());
  const nb::object buffer_callback_ = hook<&Pickler::take_buffer>();
  const nb::object reducer_ = hook<&Pickler::reduce>();
  nb::object dump_, clear_memo_;
  std::size_t longest_ = 0;

  // During a dump.
  const Callbacks* callbacks_;
  Parcel* parcel_;
  nb::object joined_;          // The stream so far, once it has had a second write.
  nb::object reduced_buffer_;  // Of the array or tensor that has just been reduced.
  Kind reduced_kind_;
};

// For an object that is nothing but a long run of bytes. It travels with an empty stream.
std::optional<Kind> kind_alone(PyObject* object) {
  const auto is_long = [](std::size_t bytes) { return bytes >= kMinApartBytes; };
  if (PyBytes_CheckExact(object) && is_long(Py_SIZE(object))) return Kind::bytes;
  if (PyByteArray_CheckExact(object) && is_long(Py_SIZE(object))) return Kind::bytearray;
  if (PyUnicode_CheckExact(object) && PyUnicode_IS_COMPACT_ASCII(object) &&
      is_long(PyUnicode_GET_LENGTH(object))) {
    return Kind::ascii;
  }
  return {};
}

}  // namespace

void pickle(const Callbacks& callbacks, const Name& method, nb::handle object, Parcel& parcel) {
  if (const std::optional<Kind> kind = kind_alone(object.ptr())) {
    parcel.stream = Part::of(Kind::bytes, nb::bytes(""));
    parcel.buffers.push_back(Part::of(*kind, object));
    return;
  }
  // Guarded by the GIL. A call that begins during a dump makes another, and one that fails is lost.
  static auto& idle = *new std::unique_ptr<Pickler>;
  std::unique_ptr<Pickler> pickler = idle ? std::move(idle) : std::make_unique<Pickler>();
  try {
    pickler->dump(callbacks, object, parcel);
  } catch (nb::python_error& error) {
    if (!error.matches(pickling_error) && !error.matches(PyExc_AttributeError) &&
        !error.matches(PyExc_TypeError)) {
      throw;
    }
    nb::raise_from(error, PyExc_TypeError, "%s cannot pickle its argument: %S", method.text,
                   error.value().ptr());
  }
  idle = std::move(pickler);
}

nb::object unpickle(const Callbacks& callbacks, const Parcel& parcel) {
  PyObject* stream = parcel.stream.owner.ptr();
  if (parcel.buffers.empty()) return call_pickle(callbacks, loads, stream);
  if (!parcel.stream.bytes) return parcel.buffers[0].owner;
  nb::list buffers;
  for (const Part& part : parcel.buffers) buffers.append(part.owner);
  return call_pickle(callbacks, loads, stream, buffers.ptr());
}

void set_up_pickling() {
  const auto find = [](const char* module, const char* name) {
    return nb::object(nb::module_::import_(module).attr(name)).release();
  };
  // Only a subclass's instance can be given a `reducer_override`.
  pickler_type =
      nb::handle(&PyType_Type)("Pickler", nb::make_tuple(find("pickle", "Pickler")), nb::dict())
          .release();
  pickling_error = find("pickle", "PicklingError");
  loads = find("pickle", "loads");
  file_type = find("types", "SimpleNamespace");
  registered_reducers = find("copyreg", "dispatch_table");
  buffers_keyword = nb::make_tuple(method_name("buffers")).release();
}

}  // namespace plait
