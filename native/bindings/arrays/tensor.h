// Describes a tensor of a PyTorch before 2.10, which lacks DLPack's exchange API. Its `__dlpack__`
// will not do: that refuses parameters, conjugated views and floats of one byte.
#pragma once

#include "bindings/arrays/dlpack.h"
#include "bindings/arrays/shape.h"
#include "bindings/python.h"

namespace plait {

// Made from the tensor's public methods, which throw nb::python_error if it is not dense.
class TensorDescription {
 public:
  explicit TensorDescription(nb::handle tensor);
  TensorDescription(const TensorDescription&) = delete;

  const dlpack::Tensor& tensor() const { return tensor_; }

 private:
  std::int64_t shape_[Shape::kMaxAxes], strides_[Shape::kMaxAxes];
  dlpack::Tensor tensor_{};
};

}  // namespace plait
