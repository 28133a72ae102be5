// The part of Invocation for the all-to-alls whose counts are read when they start.

#include "bindings/invocation.h"

namespace plait {

using enum Parameter;
using std::to_string;

void Invocation::all_to_all_dynamic() { take_dynamic_counts(false); }
void Invocation::all_to_all_combine() { take_dynamic_counts(true); }

void Invocation::take_dynamic_counts(bool combines) {
  // Rows have their meaning here even for a communicator that ignores shapes.
  communicator_.open_with_shape(x_, request_.input, arguments_[x], "x");
  communicator_.open_with_shape(out_, request_.output, arguments_[out], "out");
  communicator_.require_writable(out_, request_.output, "out", false);
  require_fit(out_, "out", *x_.type, out_.shape);

  const Shape &padded = (combines ? x_ : out_).shape, &packed = (combines ? out_ : x_).shape;
  const auto axes = padded.axes();
  if (axes.size() != packed.axes().size() + 1 || axes.size() < 2 || axes[0] != size_ ||
      !std::ranges::equal(axes.subspan(2), packed.row())) {
    std::string wanted = "(" + to_string(size_) + ", capacity";
    for (std::int64_t length : packed.row()) wanted += ", " + to_string(length);
    raise(PyExc_ValueError, (combines ? "x" : "out") + (" has shape " + padded.text()) +
                                ", but on " + to_string(size_) + " ranks, and with " +
                                (combines ? "out" : "x") + " of shape " + packed.text() +
                                ", it needs " + wanted + ")");
  }
  if (packed.row_elements() == 0) {
    raise(PyExc_ValueError,
          "rows without elements cannot be counted: x has shape " + x_.shape.text());
  }

  Routing& routing = *(request_.routing = std::make_unique<Routing>(combines, rank_, size_));
  routing.capacity = axes[1];
  routing.row_bytes = packed.row_elements() * x_.type->bytes;
  operation_.integers.reserve(3);
  take_integers(send_counts, routing.send_counts, false);
  take_integers(recv_counts, routing.recv_counts, !combines);
  if (arguments_[indices]) take_integers(indices, routing.indices, false);

  if (combines) request_.kernel = find_kernel(x_.type->arithmetic, Operator::sum);
  request_.blocks.longest = routing.capacity * routing.row_bytes;
  operation_.result = out_.object;
  key_.is_alltoallv = true;
  plan(Collective::all_to_all, x_.type, padded);
}

// A list that is only read stands for an array of what it holds now.
void Invocation::take_integers(Parameter parameter, Integers& integers, bool is_written) {
  const char* role = name_of(parameter);
  nb::object given = nb::borrow(arguments_[parameter]);
  if (!is_written && (PyList_Check(given.ptr()) || PyTuple_Check(given.ptr()))) {
    const bool is_empty = nb::len(given) == 0;
    given =
        checked(is_empty ? PyArray_FROM_OT(given.ptr(), NPY_INT64) : PyArray_FROM_O(given.ptr()));
  }
  View& view = operation_.integers.emplace_back();
  view.open(given, role, integers.array);
  communicator_.place(view);
  const ElementType& type = *(integers.type = view.type);
  if (type.arithmetic < DataType::int8 || type.arithmetic > DataType::uint64) {
    raise(PyExc_TypeError, role + std::string(" must hold integers, not ") + type.name.text);
  }
  const bool is_counts = parameter != indices;
  if (view.shape.axes().size() != 1 || (is_counts && view.shape.rows() != size_)) {
    raise(PyExc_ValueError,
          role + (" has shape " + view.shape.text()) + ", but needs " +
              (is_counts ? "one entry for each of " + to_string(size_) + " ranks" : "one axis"));
  }
  if (!is_written) return;
  communicator_.require_writable(view, integers.array, role, false);
  if (x_.gpu >= 0 && view.gpu < 0) {
    raise(PyExc_TypeError, role + std::string(" is written by the GPU, and so must be on it"));
  }
  const std::uint64_t capacity = request_.routing->capacity;
  if (capacity >> (8 * type.bytes - (type.arithmetic <= DataType::int64) - 1) >> 1) {
    raise(PyExc_ValueError, role + std::string(" has type ") + type.name.text +
                                ", which cannot count to the capacity of " + to_string(capacity));
  }
}

}  // namespace plait
