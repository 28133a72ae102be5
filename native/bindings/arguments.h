// Reads the arguments of a communicator's method straight from the interpreter's stack.
#pragma once

#include <vector>

#include "bindings/python.h"
#include "engine/call.h"

namespace plait {

enum class Parameter : unsigned {
  x,
  out,
  op,
  root,
  counts,
  send_counts,
  recv_counts,
  dst,
  src,
  tag,
  async_op,
  algorithm,
  precision,
  indices,
  obj,
  objs,
  // Private, for a call that Python makes for the user. Ranks must agree on them.
  label,    // All that errors say of it.
  alias,    // Its name in errors, which go on to show its arguments.
  at_most,  // Private too: a receive's array may be longer than the message.
  kCount,
};

struct Signature {
  Name name;
  std::vector<Parameter> positional, keyword_only, required;
};

class Arguments {
 public:
  Arguments(const Signature&, PyObject* const* values, std::size_t count, PyObject* keywords);

  // Null for an argument that is absent or None.
  nb::handle operator[](Parameter parameter) const {
    PyObject* value = values_[static_cast<unsigned>(parameter)];
    return value == Py_None ? nullptr : value;
  }
  nb::handle or_none(Parameter parameter) const {
    return (*this)[parameter] ? (*this)[parameter] : nb::handle(Py_None);
  }

  void require(Parameter) const;  // For an argument that may be None.

  bool async() const { return (*this)[Parameter::async_op] && truth(Parameter::async_op); }
  Operator op() const { return (*this)[Parameter::op] ? read_op() : Operator::sum; }
  Precision precision() const;  // Only if it is given.
  int rank(Parameter, int ranks, int absent) const;
  bool any_tag() const { return values_[static_cast<unsigned>(Parameter::tag)] == Py_None; }
  std::uint32_t tag() const;  // Zero if it is absent or None.

  const Name& name;

 private:
  [[noreturn]] void refuse(const std::string& problem) const;
  [[noreturn]] void refuse_absent(Parameter) const;
  bool truth(Parameter) const;
  Operator read_op() const;

  PyObject* values_[static_cast<unsigned>(Parameter::kCount)] = {};
};

const char* name_of(Parameter);

// One number of rows for each rank.
std::vector<std::int64_t> read_counts(nb::handle, Parameter, int ranks);

}  // namespace plait
