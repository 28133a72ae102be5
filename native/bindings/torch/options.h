// Two fields of PyTorch's AllreduceOptions, without the wrappers that pybind11 would make for them.
#pragma once

#include "bindings/python.h"

namespace plait {

// The operator's number, plus 256 for an asynchronous call. The attributes cost three times as much
// as a small all-reduce. This relies on two layouts that nobody promises: pybind11's object begins
// with a pointer to the C++ one, and the fields lie where PyTorch 2.10 to 2.14 have them. So the
// caller must try it on samples first, and give it objects of no other type.
inline int peek_options(nb::handle options) {
  constexpr std::size_t kOperator = 16, kAsynchronous = 40;
  const auto* fields = *reinterpret_cast<const unsigned char* const*>(options.ptr() + 1);
  return fields[kOperator] + 256 * fields[kAsynchronous];
}

}  // namespace plait
