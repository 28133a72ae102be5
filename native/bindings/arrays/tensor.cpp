#include "bindings/arrays/tensor.h"

#include <string_view>
#include <utility>

namespace plait {

namespace {

using namespace dlpack;

constexpr std::pair<std::string_view, Code> kFloatsOfOneByte[] = {
    {"float8_e4m3fn", kE4m3fn},     {"float8_e4m3fnuz", kE4m3fnuz}, {"float8_e5m2", kE5m2},
    {"float8_e5m2fnuz", kE5m2fnuz}, {"float8_e8m0fnu", kE8m0fnu},
};

constexpr std::pair<std::string_view, Code> kFamilies[] = {
    {"int", kInt},       {"uint", kUnsigned},   {"float", kFloat},
    {"bfloat", kBfloat}, {"complex", kComplex},
};

// `name` is such as "int32". Those of packed types, such as "uint4", disagree with their `bits`.
Code code_of(const std::string& name, unsigned bits) {
  if (name == "bool") return kBool;
  for (const auto& [known, code] : kFloatsOfOneByte) {
    if (name == known) return code;
  }
  for (const auto& [family, code] : kFamilies) {
    if (name == std::string(family) + std::to_string(bits)) return code;
  }
  raise(PyExc_TypeError, "the type " + name + " is not supported on this version of PyTorch");
}

std::string text_of(nb::handle object) { return nb::str(object).c_str(); }

}  // namespace

TensorDescription::TensorDescription(nb::handle tensor) {
  if (const std::string layout = text_of(tensor.attr("layout")); layout != "torch.strided") {
    raise(PyExc_TypeError, "its layout is " + layout);
  }
  const nb::object device = tensor.attr("device");
  if (const std::string kind = text_of(device.attr("type")); kind == "cuda") {
    tensor_.device = kCuda;  // Or ROCm, which is treated alike.
    tensor_.device_number = nb::cast<std::int32_t>(device.attr("index"));
  } else if (kind == "cpu") {
    tensor_.device = kCpu;
  }

  const unsigned bits = 8 * nb::cast<unsigned>(tensor.attr("itemsize"));
  const std::string type = text_of(tensor.attr("dtype"));
  tensor_.code = code_of(type.substr(type.find('.') + 1), bits);
  tensor_.bits = bits;
  tensor_.lanes = 1;

  const nb::object shape = tensor.attr("shape"), strides = call_python(tensor.attr("stride"));
  tensor_.axes = nb::len(shape);
  tensor_.shape = shape_;
  tensor_.strides = strides_;
  for (int axis = 0; axis < tensor_.axes && axis < Shape::kMaxAxes; ++axis) {
    shape_[axis] = nb::cast<std::int64_t>(shape[axis]);
    strides_[axis] = nb::cast<std::int64_t>(strides[axis]);
  }
  const auto address = nb::cast<std::uintptr_t>(call_python(tensor.attr("data_ptr")));
  tensor_.data = reinterpret_cast<void*>(address);
}

}  // namespace plait
