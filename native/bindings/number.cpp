#include "bindings/number.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <vector>

namespace plait {

namespace {

nb::object dtype_of(int type) {
  return checked(reinterpret_cast<PyObject*>(PyArray_DescrFromType(type)));
}

PyArray_Descr* descriptor(nb::handle dtype) {
  return reinterpret_cast<PyArray_Descr*>(dtype.ptr());
}

// As the scalar type's constructor would, in less time.
nb::object convert(nb::handle dtype, nb::handle value) {
  const nb::object holder = checked(PyArray_SimpleNew(0, nullptr, descriptor(dtype)->type_num));
  auto* array = reinterpret_cast<PyArrayObject*>(holder.ptr());
  if (PyArray_SETITEM(array, PyArray_BYTES(array), value.ptr())) throw nb::python_error();
  return checked(PyArray_ToScalar(PyArray_DATA(array), array));
}

bool is_nan(PyObject* x) { return PyFloat_Check(x) && std::isnan(PyFloat_AS_DOUBLE(x)); }

bool is_negative_zero(PyObject* x) {
  return PyFloat_Check(x) && PyFloat_AS_DOUBLE(x) == 0 && std::signbit(PyFloat_AS_DOUBLE(x));
}

bool is_less(nb::handle a, nb::handle b) {
  return a < b || (is_negative_zero(a.ptr()) && !is_negative_zero(b.ptr()) && a.equal(b));
}

nb::object apply(Operator op, nb::handle a, nb::handle b) {
  using enum Operator;
  switch (op) {
    case prod:
      return a * b;
    case band:
      return a & b;
    case bor:
      return a | b;
    case bxor:
      return a ^ b;
    case min:
    case max:  // As for arrays, NaN wins and -0.0 is less than 0.0.
      if (is_nan(a.ptr()) || is_nan(b.ptr())) return nb::float_(NAN);
      return nb::borrow((op == min ? is_less(b, a) : is_less(a, b)) ? b : a);
    default:
      return a + b;
  }
}

DataType arithmetic_of(int type) {
  switch (type) {
    case NPY_HALF:
      return DataType::float16;
    case NPY_FLOAT:
      return DataType::float32;
    case NPY_DOUBLE:
      return DataType::float64;
    case NPY_CFLOAT:
      return DataType::complex64;
    case NPY_CDOUBLE:
      return DataType::complex128;
  }
  raise(PyExc_TypeError, "the ranks' scalars have no common type of float");
}

}  // namespace

template <typename Value>
void Number::store(int type, Value value) {
  type_ = type;
  std::memcpy(value_, &value, sizeof value);
}

template <typename Value>
Value Number::load() const {
  Value value;
  std::memcpy(&value, value_, sizeof value);
  return value;
}

bool Number::assign(nb::handle scalar) {
  PyObject* raw = scalar.ptr();
  if (PyBool_Check(raw)) {
    store(NPY_BOOL, raw == Py_True);
  } else if (PyLong_Check(raw)) {
    assign_integer(scalar);
  } else if (!PyFloat_CheckExact(raw) && PyArray_IsScalar(raw, Generic)) {
    const nb::object dtype = checked(reinterpret_cast<PyObject*>(PyArray_DescrFromScalar(raw)));
    const int type = descriptor(dtype)->type_num;
    if (PyTypeNum_ISFLEXIBLE(type)) {
      raise(PyExc_TypeError,
            shown(scalar) + " is not a number: for other values, use the object collectives");
    }
    if (!PyTypeNum_ISNUMBER(type) || type == NPY_LONGDOUBLE || type == NPY_CLONGDOUBLE)
      return false;
    type_ = type;
    is_numpy_ = true;
    PyArray_ScalarAsCtype(raw, value_);
  } else if (PyFloat_Check(raw)) {
    store(NPY_DOUBLE, PyFloat_AS_DOUBLE(raw));
  } else {
    store(NPY_CDOUBLE, PyComplex_AsCComplex(raw));
  }
  return true;
}

void Number::assign_integer(nb::handle integer) {
  int overflows;
  const std::int64_t value = PyLong_AsLongLongAndOverflow(integer.ptr(), &overflows);
  if (!overflows) return store(NPY_INT64, value);
  if (nb::cast<std::size_t>(integer.attr("bit_length")()) >= 8 * kValueBytes) {
    raise(PyExc_ValueError,
          "a scalar integer must have fewer than " + std::to_string(8 * kValueBytes) + " bits");
  }
  const nb::bytes digits(integer.attr("to_bytes")(kValueBytes, nb::arg("signed") = true));
  type_ = NPY_OBJECT;
  std::memcpy(value_, digits.data(), kValueBytes);
}

nb::object Number::scalar() const {
  // The bytes may have come over a network, and must not be taken for a pointer.
  if (is_numpy_ && PyTypeNum_ISNUMBER(type_) && type_ != NPY_CLONGDOUBLE) {
    auto* value = const_cast<std::byte*>(value_);
    return checked(PyArray_Scalar(value, descriptor(dtype_of(type_)), nullptr));
  }
  switch (type_) {
    case NPY_BOOL:
      return nb::bool_(load<std::uint8_t>() != 0);
    case NPY_INT64:
      return nb::int_(load<std::int64_t>());
    case NPY_DOUBLE:
      return nb::float_(load<double>());
    case NPY_CDOUBLE:
      return checked(PyComplex_FromCComplex(load<Py_complex>()));
    case NPY_OBJECT:
      return nb::handle(&PyLong_Type)
          .attr("from_bytes")(nb::bytes(value_, kValueBytes), nb::arg("signed") = true);
  }
  throw std::runtime_error("a peer sent a malformed scalar");
}

nb::object Number::exact() const {
  nb::object given = scalar();
  if (!is_numpy_) return given;
  if (PyTypeNum_ISCOMPLEX(type_)) {
    return checked(PyComplex_FromCComplex(PyComplex_AsCComplex(given.ptr())));
  }
  return checked(is_inexact() ? PyNumber_Float(given.ptr()) : PyNumber_Long(given.ptr()));
}

bool Number::has(Operator op) const {
  using enum Operator;
  if (op == band || op == bor || op == bxor) return !is_inexact();
  return (op != min && op != max) || !PyTypeNum_ISCOMPLEX(type_);
}

// Whether all are of one type, which an array can have too.
bool Number::are_alike(std::span<const Number> numbers) {
  const Number& first = numbers[0];
  return PyTypeNum_ISNUMBER(first.type_) && first.type_ != NPY_CLONGDOUBLE &&
         std::ranges::all_of(numbers, [&](const Number& each) {
           return each.type_ == first.type_ && each.is_numpy_ == first.is_numpy_;
         });
}

nb::object Number::to_array(std::span<const Number> numbers) {
  if (!are_alike(numbers)) {
    nb::list scalars;
    for (const Number& number : numbers) scalars.append(number.scalar());
    return checked(PyArray_FROM_O(scalars.ptr()));
  }
  const npy_intp count = numbers.size();
  nb::object result = checked(PyArray_SimpleNew(1, &count, numbers[0].type_));
  auto* array = reinterpret_cast<PyArrayObject*>(result.ptr());
  for (npy_intp i = 0; i < count; ++i) {
    std::memcpy(PyArray_GETPTR1(array, i), numbers[i].value_, PyArray_ITEMSIZE(array));
  }
  return result;
}

nb::object Number::type_of_result(std::span<const Number> numbers, bool divides,
                                  nb::handle common_type) {
  if (are_alike(numbers) && (!divides || numbers[0].is_inexact())) {
    return dtype_of(numbers[0].type_);
  }
  nb::list scalars;
  for (const Number& number : numbers) scalars.append(number.scalar());
  if (divides) scalars.append(0.0);
  return apply_python(common_type, nb::tuple(scalars));
}

nb::object Number::reduce_as_array(std::span<const Number> numbers, Operator op, nb::handle dtype) {
  const int type = descriptor(dtype)->type_num;
  const Kernel kernel = find_kernel(arithmetic_of(type), op);
  std::vector<Number> converted(numbers.begin(), numbers.end());
  std::vector<const std::byte*> sources;
  sources.reserve(numbers.size());
  for (Number& number : converted) {
    if (number.type_ != type) number.assign(convert(dtype, number.scalar()));
    sources.push_back(number.value_);
  }
  std::byte* total = converted[0].value_;
  const std::size_t bytes = PyDataType_ELSIZE(descriptor(dtype));
  kernel({sources.data(), sources.size(), &total, 1, bytes,
          static_cast<std::uint32_t>(numbers.size())});
  converted[0].is_numpy_ = true;
  const auto is_numpy = [](const Number& number) -> bool { return number.is_numpy_; };
  return std::ranges::any_of(numbers, is_numpy) ? converted[0].scalar() : converted[0].exact();
}

nb::object Number::combine(std::span<const Number> numbers, Operator op, bool as_array,
                           nb::handle common_type) {
  const bool divides = op == Operator::avg;
  if (as_array && numbers.size() > 1 && std::ranges::any_of(numbers, &Number::is_inexact)) {
    return reduce_as_array(numbers, op, type_of_result(numbers, false, common_type));
  }
  nb::object result;
  bool has_numpy = false, is_logical = !divides;
  for (const Number& number : numbers) {
    result = result ? apply(op, result, number.exact()) : number.exact();
    has_numpy |= number.is_numpy_;
    is_logical &= number.type_ == NPY_BOOL;
  }
  if (divides) result = result / nb::int_(numbers.size());
  if (has_numpy) return convert(type_of_result(numbers, divides, common_type), result);
  return is_logical ? nb::bool_(result) : result;
}

}  // namespace plait
