// A scalar as it travels: a number of Python's or NumPy's, which keeps its type.
#pragma once

#include <span>

#include "bindings/python.h"
#include "kernels/reduce.h"

namespace plait {

class Number {
 public:
  // False for a NumPy number that none of Python's can hold.
  bool assign(nb::handle scalar);

  nb::object scalar() const;  // As it was given.
  nb::object exact() const;   // The same value in a type of Python's.

  bool is_inexact() const { return PyTypeNum_ISFLOAT(type_) || PyTypeNum_ISCOMPLEX(type_); }
  bool is_half() const { return type_ == NPY_HALF; }
  bool has(Operator) const;

  // These two take every rank's number. `common_type` is `numpy.result_type`.
  static nb::object to_array(std::span<const Number>);
  // In the order of ranks, by Python's arithmetic. With `as_array`, floats go through a kernel.
  static nb::object combine(std::span<const Number>, Operator, bool as_array,
                            nb::handle common_type);

 private:
  static constexpr int kValueBytes = 23;  // So that a number travels in its message's header.

  static bool are_alike(std::span<const Number>);
  static nb::object type_of_result(std::span<const Number>, bool divides, nb::handle common_type);
  static nb::object reduce_as_array(std::span<const Number>, Operator, nb::handle type);

  void assign_integer(nb::handle);
  template <typename Value>
  void store(int type, Value);
  template <typename Value>
  Value load() const;

  alignas(8) std::byte value_[kValueBytes] = {};
  // NumPy's number for the type of `value_`. NPY_OBJECT stands for an integer that fills it.
  std::uint8_t type_ : 7 = 0;
  std::uint8_t is_numpy_ : 1 = false;
};

}  // namespace plait
