#include "bindings/arrays/view.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <map>
#include <optional>
#include <unordered_map>

#include "bindings/arrays/dlpack.h"
#include "bindings/arrays/tensor.h"
#include "bindings/exit.h"

namespace plait {

namespace {

using enum DataType;

const ElementType& opaque_type(const std::string& name, std::size_t bytes) {
  static auto& types = *new std::map<std::pair<std::string, std::size_t>, ElementType>;
  return types.try_emplace({name, bytes}, ElementType{intern(name), opaque, bytes}).first->second;
}

const ElementType& integer_type(bool is_signed, std::size_t bytes) {
  const int first = static_cast<int>(is_signed ? int8 : uint8);
  return element_type(static_cast<DataType>(first + std::countr_zero(bytes)));
}

const ElementType& named_type(PyArray_Descr* dtype, const char* role) {
  const std::string name = nb::str(nb::handle(reinterpret_cast<PyObject*>(dtype))).c_str();
  if (PyDataType_REFCHK(dtype) || dtype->type_num == NPY_VSTRING) {
    raise(PyExc_TypeError, role + (" has type " + name) +
                               ", whose elements are pointers. For Python objects, use "
                               "broadcast_object, gather_object or all_gather_object");
  }
  if (PyTypeNum_ISUSERDEF(dtype->type_num) && PyArray_ISNBO(dtype->byteorder)) {
    for (DataType type :
         {bfloat16, float8_e4m3fn, float8_e4m3fnuz, float8_e5m2, float8_e5m2fnuz, complex32}) {
      if (name == element_type(type).name.text) return element_type(type);
    }
  }
  return opaque_type(name, PyDataType_ELSIZE(dtype));
}

const ElementType& numpy_type(PyArray_Descr* dtype, const char* role) {
  const int number = dtype->type_num;
  if (!PyArray_ISNBO(dtype->byteorder)) return named_type(dtype, role);
  switch (number) {
    case NPY_BOOL:
      return element_type(boolean);
    case NPY_HALF:
      return element_type(float16);
    case NPY_FLOAT:
      return element_type(float32);
    case NPY_DOUBLE:
      return element_type(float64);
    case NPY_LONGDOUBLE:
      return element_type(longdouble);
    case NPY_CFLOAT:
      return element_type(complex64);
    case NPY_CDOUBLE:
      return element_type(complex128);
    case NPY_CLONGDOUBLE:
      return element_type(clongdouble);
  }
  if (PyTypeNum_ISINTEGER(number)) {
    return integer_type(PyTypeNum_ISSIGNED(number), PyDataType_ELSIZE(dtype));
  }
  if (!PyTypeNum_ISUSERDEF(number)) return named_type(dtype, role);
  static auto& registered = *new std::unordered_map<int, const ElementType*>;
  if (!registered.contains(number)) registered.emplace(number, &named_type(dtype, role));
  return *registered[number];
}

const ElementType& dlpack_type(const dlpack::Tensor& tensor, const char* role) {
  const unsigned bits = tensor.bits;
  if (tensor.lanes == 1 && bits >= 8 && std::has_single_bit(bits)) {
    const auto among = [&](std::initializer_list<DataType> types) -> std::optional<DataType> {
      for (DataType type : types) {
        if (element_type(type).bytes * 8 == bits) return type;
      }
      return std::nullopt;
    };
    std::optional<DataType> found;
    switch (tensor.code) {
      case dlpack::kInt:
      case dlpack::kUnsigned:
        if (bits <= 64) return integer_type(tensor.code == dlpack::kInt, bits / 8);
        break;
      case dlpack::kFloat:
        found = among({float32, float16, float64});
        break;
      case dlpack::kComplex:
        found = among({complex64, complex128, complex32});
        break;
      case dlpack::kBfloat:
        found = among({bfloat16});
        break;
      case dlpack::kBool:
        found = among({boolean});
        break;
      // These have no arithmetic, but must go by the names that NumPy has for them.
      case dlpack::kE3m4:
        return opaque_type("float8_e3m4", bits / 8);
      case dlpack::kE4m3:
        return opaque_type("float8_e4m3", bits / 8);
      case dlpack::kE4m3b11fnuz:
        return opaque_type("float8_e4m3b11fnuz", bits / 8);
      case dlpack::kE8m0fnu:
        return opaque_type("float8_e8m0fnu", bits / 8);
      case dlpack::kE4m3fn:
        found = among({float8_e4m3fn});
        break;
      case dlpack::kE4m3fnuz:
        found = among({float8_e4m3fnuz});
        break;
      case dlpack::kE5m2:
        found = among({float8_e5m2});
        break;
      case dlpack::kE5m2fnuz:
        found = among({float8_e5m2fnuz});
        break;
    }
    if (found) return element_type(*found);
  }
  const unsigned total = bits * tensor.lanes;
  if (total % 8) raise(PyExc_TypeError, role + std::string("'s elements are not whole bytes"));
  return opaque_type("dlpack" + std::to_string(tensor.code) + "_" + std::to_string(total),
                     total / 8);
}

// As `records[["a", "c"]]` does, whose elements span field "b" too.
bool hides_fields(PyArrayObject* array) {
  const auto fields = [](PyArrayObject* of) {
    PyArray_Descr* dtype = PyArray_DESCR(of);
    return PyDataType_HASFIELDS(dtype) ? PyTuple_GET_SIZE(PyDataType_NAMES(dtype)) : 0;
  };
  auto* base = reinterpret_cast<PyArrayObject*>(PyArray_BASE(array));
  return fields(array) && base && PyArray_Check(base) && fields(base) > fields(array) &&
         PyArray_ITEMSIZE(base) == PyArray_ITEMSIZE(array);
}

void open_numpy(View& view, PyObject* object, const char* role, Array& array) {
  auto* source = reinterpret_cast<PyArrayObject*>(object);
  if (!PyArray_CheckExact(object) && PyObject_HasAttrString(object, "_mask")) {
    raise(PyExc_TypeError, role + std::string(" is a masked array, whose mask would be ignored"));
  }
  view.type = &numpy_type(PyArray_DESCR(source), role);
  view.writable = PyArray_ISWRITEABLE(source);
  view.hides_fields = view.type->arithmetic == opaque && hides_fields(source);
  view.shape.assign({PyArray_DIMS(source), static_cast<std::size_t>(PyArray_NDIM(source))});
  array.assign(static_cast<std::byte*>(PyArray_DATA(source)), view.type->bytes, view.shape.axes(),
               PyArray_STRIDES(source));
}

// Names the device of an array that says it has one, unless Plait serves that.
void refuse_device(nb::handle object, const char* role) {
  const nb::object device = nb::getattr(object, "device", nb::none());
  const std::string name = device.is_none() ? "cpu" : nb::str(device).c_str();
  if (strcasestr(name.c_str(), "cpu") || name.starts_with("cuda")) return;
  raise(PyExc_TypeError, role + (" is on the device '" + name) +
                             "', but Plait serves only the CPU and NVIDIA's and AMD's GPUs");
}

void open_tensor(View& view, const dlpack::Tensor& tensor, const char* role, Array& array) {
  using namespace dlpack;
  if (tensor.device == kCuda || tensor.device == kRocm) {
    view.gpu = tensor.device_number;
  } else if (tensor.device != kCpu && tensor.device != kPinnedForCuda &&
             tensor.device != kPinnedForRocm) {
    refuse_device(view.object, role);
    raise(PyExc_TypeError, role + std::string(" is in neither the CPU's memory nor a GPU's"));
  }
  if (tensor.axes > Shape::kMaxAxes) {
    raise(PyExc_ValueError, role + std::string(" has more than 64 axes"));
  }
  view.type = &dlpack_type(tensor, role);
  view.shape.assign({tensor.shape, static_cast<std::size_t>(tensor.axes)});
  std::int64_t strides[Shape::kMaxAxes];
  const std::int64_t element = view.type->bytes;
  for (std::int64_t axis = tensor.axes, packed = element; axis--; packed *= tensor.shape[axis]) {
    strides[axis] = tensor.strides ? tensor.strides[axis] * element : packed;
    if (view.gpu >= 0 && strides[axis] < 0) [[unlikely]] {
      raise(PyExc_ValueError, role + std::string(" is on a GPU, and so cannot run backwards"));
    }
  }
  array.assign(static_cast<std::byte*>(tensor.data) + tensor.byte_offset, element,
               view.shape.axes(), strides);
  if (array.bytes && !tensor.data) {
    refuse_device(view.object, role);
    raise(PyExc_TypeError, role + (" is a " + kind_of(view.object)) + " with no memory of its own");
  }
}

// What is known of a type other than NumPy's.
struct Library {
  bool torch = false;
  const dlpack::Exchange* exchange = nullptr;  // PyTorch's, from 2.10.
  bool immutable = false;
  bool awaited = false;  // The result of a functional collective, which wraps the real tensor.
};

Library examine(nb::handle type) {
  Library library;
  library.awaited = nb::hasattr(type, "trigger_wait");
  for (nb::handle base : type.attr("__mro__")) {
    const std::string module = nb::str(base.attr("__module__")).c_str();
    const std::string package = module.substr(0, module.find('.'));
    library.immutable |= package == "jax" || package == "jaxlib" || package == "tensorflow";
    if (module != "torch" || !nb::hasattr(base, "is_neg")) continue;
    library.torch = true;
    const nb::object capsule = nb::getattr(type, "__dlpack_c_exchange_api__", nb::none());
    if (!PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api")) continue;
    auto* api = static_cast<const dlpack::Exchange*>(
        PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
    while (api && api->major != dlpack::kMajorVersion) api = api->older;
    if (api && api->describe) library.exchange = api;
  }
  return library;
}

// Remembers a type without keeping it alive. A program's own class refers to its globals, which
// could then never be finalised, nor its files flushed.
Library library_of(nb::handle object) {
  static auto& known = *new std::unordered_map<PyObject*, Library>;
  const nb::handle type = object.type();
  static const std::pair<PyObject* const, Library>* last = nullptr;
  if (last && last->first == type.ptr()) return last->second;
  if (!known.contains(type.ptr())) {
    const Library library = examine(type);
    const auto forget = [address = type.ptr()](nb::handle reference) {
      known.erase(address);
      last = nullptr;
      reference.dec_ref();
    };
    nb::weakref(type, nb::cpp_function(forget)).release();
    known.emplace(type.ptr(), library);
  }
  last = &*known.find(type.ptr());
  return last->second;
}

[[noreturn]] void refuse(nb::python_error& cause, nb::handle object, const char* role) {
  if (!cause.matches(PyExc_Exception)) throw std::move(cause);
  refuse_device(object, role);
  std::string reason = nb::str(cause.value()).c_str();
  reason = reason.substr(0, reason.find('\n'));
  raise(PyExc_TypeError,
        role + (" is a " + kind_of(object)) + " that is not a dense array in memory: " + reason);
}

// A wrapper subclass has no memory, yet a slice of one has an address: its offset from null. Real
// memory lies as low as that only in the heap of a Python that is not position-independent.
void open_torch_tensor(View& view, dlpack::Tensor tensor, const char* role, Array& array) {
  constexpr std::uintptr_t kMaxOffset = std::uintptr_t{1} << 38;
  const auto address = reinterpret_cast<std::uintptr_t>(tensor.data);
  if (address && address < kMaxOffset) [[unlikely]] {
    static const nb::handle storage_offset = method_name("storage_offset");
    const auto offset = nb::cast<std::uintptr_t>(call_method(view.object, storage_offset));
    if (address == offset * tensor.bits * tensor.lanes / 8) tensor.data = nullptr;
  }
  open_tensor(view, tensor, role, array);
}

[[gnu::noinline]] void open_older_tensor(View& view, const char* role, Array& array) {
  std::optional<TensorDescription> description;
  try {
    description.emplace(view.object);
  } catch (nb::python_error& error) {
    refuse(error, view.object, role);
  }
  open_torch_tensor(view, description->tensor(), role, array);
}

// PyTorch negates and conjugates a tensor by setting a bit, of which DLPack says nothing.
void resolve_signs(const View& view, const char* role, Array& array) {
  static const nb::handle is_neg = method_name("is_neg"), is_conj = method_name("is_conj");
  const DataType type = view.type->arithmetic;
  const bool complex = type >= complex32 && type <= complex128;
  const bool negated = call_pytorch(view.object, is_neg).is(Py_True);
  const bool conjugated = complex && call_pytorch(view.object, is_conj).is(Py_True);
  if (!negated && !conjugated) return;
  if (type < bfloat16 || type == opaque) {
    raise(PyExc_TypeError, role + std::string(" is lazily negated: call resolve_neg() on it"));
  }
  const unsigned whole = view.type->bytes, part = complex ? whole / 2 : whole;
  if (negated) {
    array.flip_signs(part - 1, conjugated ? whole : part);
  } else {
    array.flip_signs(whole - 1, whole);
  }
}

void open_capsule(View& view, const char* role, Array& array) {
  // The capsule is left unconsumed, so that dropping it frees the tensor.
  try {
    const nb::object method = view.object.attr("__dlpack__");
    try {
      view.keeper = method(nb::arg("max_version") = nb::make_tuple(dlpack::kMajorVersion, 0));
    } catch (nb::python_error& error) {
      if (!error.matches(PyExc_TypeError)) throw;
      view.keeper = method();
    }
  } catch (nb::python_error& error) {
    refuse(error, view.object, role);
  }
  PyObject* capsule = view.keeper.ptr();
  if (PyCapsule_IsValid(capsule, "dltensor")) {
    view.writable = true;
    return open_tensor(view,
                       *static_cast<dlpack::Tensor*>(PyCapsule_GetPointer(capsule, "dltensor")),
                       role, array);
  }
  auto* owned =
      static_cast<dlpack::Versioned*>(PyCapsule_GetPointer(capsule, "dltensor_versioned"));
  if (!owned || owned->major != dlpack::kMajorVersion) {
    raise(PyExc_TypeError, role + std::string(".__dlpack__() gave no DLPack 1 tensor"));
  }
  view.writable = !(owned->flags & (dlpack::kReadOnly | dlpack::kCopied));
  open_tensor(view, owned->tensor, role, array);
}

// NumPy reads the buffer's format.
bool open_buffer(View& view, const char* role, Array& array) {
  if (!PyObject_CheckBuffer(view.object.ptr())) return false;
  try {
    const nb::object buffer = checked(PyMemoryView_FromObject(view.object.ptr()));
    view.keeper = checked(PyArray_FromAny(buffer.ptr(), nullptr, 0, 0, 0, nullptr));
  } catch (nb::python_error& error) {
    if (nb::hasattr(view.object, "__dlpack__")) return false;
    refuse(error, view.object, role);
  }
  open_numpy(view, view.keeper.ptr(), role, array);
  return true;
}

// A reference does not stop `resize(refcheck=False)`, but a weak one does. Nor does it stop an mmap
// from closing under `np.ndarray(buffer=...)`, but a view of its buffer does.
nb::object pin_owner(nb::handle array) {
  PyObject* owner = array.ptr();
  while (PyArray_Check(owner)) {
    PyObject* base = PyArray_BASE(reinterpret_cast<PyArrayObject*>(owner));
    if (!base) return checked(PyWeakref_NewRef(owner, nullptr));
    owner = base;
  }
  nb::object view =
      nb::steal(PyObject_CheckBuffer(owner) ? PyMemoryView_FromObject(owner) : nullptr);
  if (!view) PyErr_Clear();
  return view;
}

// Of its first element. Zero if it has no memory, or is no longer a dense tensor.
std::uintptr_t address_of(nb::handle tensor) {
  try {
    const dlpack::Exchange* exchange = library_of(tensor).exchange;
    if (!exchange) return nb::cast<std::uintptr_t>(call_python(tensor.attr("data_ptr")));
    dlpack::Tensor described;
    if (exchange->describe(tensor.ptr(), &described) != 0) throw nb::python_error();
    return reinterpret_cast<std::uintptr_t>(described.data) + described.byte_offset;
  } catch (nb::python_error&) {
    return 0;
  }
}

std::uintptr_t storage_address(nb::handle storage) {
  static const nb::handle data_ptr = method_name("data_ptr");
  try {
    return nb::cast<std::uintptr_t>(call_method(storage, data_ptr));
  } catch (nb::python_error&) {
    return 0;
  }
}

}  // namespace

void View::open(nb::handle source, const char* role, Array& array) {
  object = nb::borrow(source);
  if (PyArray_Check(source.ptr())) return open_numpy(*this, source.ptr(), role, array);
  const Library library = library_of(source);
  if (library.torch) {
    if (library.awaited) return open(call_python(source.attr("trigger_wait")), role, array);
    writable = is_tensor = true;
    if (library.exchange) [[likely]] {
      dlpack::Tensor tensor;
      if (library.exchange->describe(source.ptr(), &tensor) != 0) {
        nb::python_error error;
        refuse(error, source, role);
      }
      open_torch_tensor(*this, tensor, role, array);
    } else {
      open_older_tensor(*this, role, array);
    }
    return resolve_signs(*this, role, array);
  }
  if (!open_buffer(*this, role, array)) {
    if (!nb::hasattr(source, "__dlpack__")) {
      raise(PyExc_TypeError, role + (" must be an array, with DLPack or the buffer protocol, not " +
                                     kind_of(source)));
    }
    open_capsule(*this, role, array);
  }
  writable &= !library.immutable;
}

// A tensor's storage keeps its memory through `set_` and an assignment to `.data`. Nothing public
// keeps it through a resize of the storage itself, so that can only be reported afterwards.
void View::hold_memory() {
  static const nb::handle untyped_storage = method_name("untyped_storage");
  if (is_tensor) {
    keeper = call_method(object, untyped_storage);
    if (!shape.elements()) return;
    storage_address_ = storage_address(keeper);
    if (is_written) tensor_address_ = address_of(object);
  } else if (object && PyArray_Check(object.ptr())) {
    keeper = pin_owner(object);
  }
}

// From here on the tensor is the caller's again, whose changes must not fail a later `wait`.
void View::release_memory() {
  change();
  storage_address_ = tensor_address_ = 0;
  keeper.reset();
}

// Both questions may let another thread run, and release the memory.
View::Change View::change() {
  const std::uintptr_t of_storage = storage_address_, of_tensor = tensor_address_;
  if (of_storage && storage_address(nb::object(keeper)) != of_storage) {
    change_ = Change::resized;
  } else if (of_tensor && address_of(object) != of_tensor) {
    change_ = std::max(change_, Change::replaced);
  }
  return change_;
}

bool is_scalar(nb::handle object) {
  PyObject* raw = object.ptr();
  if (PyArray_CheckExact(raw)) return false;
  // One walk up the bases, where separate type checks would each make their own.
  for (PyTypeObject* type = Py_TYPE(raw); type; type = type->tp_base) {
    if (type == &PyLong_Type || type == &PyFloat_Type || type == &PyComplex_Type ||
        type == &PyGenericArrType_Type || type == &PyUnicodeArrType_Type ||
        type == &PyStringArrType_Type) {
      return true;
    }
  }
  return false;
}

namespace {

auto& names = *new std::map<std::string, std::optional<Name>>;

}  // namespace

const Name* intern_if_room(const std::string& text) {
  constexpr std::size_t kMaxNames = 4096;
  return names.size() < kMaxNames || names.contains(text) ? &intern(text) : nullptr;
}

const Name& intern(const std::string& text) {
  auto& [key, name] = *names.try_emplace(text).first;
  if (!name) name.emplace(key.c_str());
  return *name;
}

}  // namespace plait
