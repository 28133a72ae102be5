// The part of Invocation for a single number.
//
// One rank's 0 may meet another's 0.5 or np.float32(0.5), and a sum of integers may not wrap. So
// the numbers are gathered, and every rank combines them in the order of ranks.

#include "bindings/invocation.h"
#include "bindings/labelled.h"
#include "bindings/methods.h"
#include "bindings/number.h"

namespace plait {

namespace {

static_assert(sizeof(Number) == 24);

// A call's memory, which lies in a `bytes` object. The numbers that it gathers come after this.
struct ScalarCall {
  static ScalarCall& of(PyObject* bytes) {
    return *reinterpret_cast<ScalarCall*>(PyBytes_AS_STRING(bytes));
  }
  Number* gathered() { return reinterpret_cast<Number*>(this + 1); }

  Number own;
  Collective collective;
  Operator op;
  bool as_array;
  unsigned count;
};

PyObject* conclude(PyObject* common_type, PyObject* memory) {
  return returned_to_python([&] {
    ScalarCall& call = ScalarCall::of(memory);
    const std::span<const Number> numbers(call.gathered(), call.count);
    switch (call.collective) {
      case Collective::broadcast:
        return call.own.scalar();
      case Collective::all_gather:
      case Collective::gather:
        return Number::to_array(numbers);
      default:
        return Number::combine(numbers, call.op, call.as_array, common_type);
    }
  });
}

PyObject* only_element(PyObject*, PyObject* array) {
  return PyArray_Return(reinterpret_cast<PyArrayObject*>(Py_NewRef(array)));
}

PyMethodDef conclude_method{"conclude", conclude, METH_O, nullptr};
PyMethodDef only_element_method{"only_element", only_element, METH_O, nullptr};

}  // namespace

void Invocation::scalar(Collective collective, void (Invocation::*on_array)()) {
  using enum Parameter;
  if (arguments_[precision] && arguments_.precision() != Precision::exact) {
    raise(PyExc_TypeError,
          "precision= is for arrays of float32, bfloat16 and float16, not scalars");
  }
  const bool reduces = collective == Collective::all_reduce || collective == Collective::reduce;
  const bool broadcasts = collective == Collective::broadcast, gathers = !reduces && !broadcasts;
  if (arguments_[out] && !gathers) {
    raise(PyExc_TypeError,
          arguments_.name.text + std::string(" of a scalar returns a scalar, and takes no out="));
  }
  Number own;
  if (!own.assign(source_) || arguments_[out] || arguments_[counts]) {
    const nb::object array = checked(PyArray_FromAny(
        (gathers ? nb::make_tuple(source_) : source_).ptr(), nullptr, 0, 0, 0, nullptr));
    source_ = array;
    (this->*on_array)();
    if (gathers || operation_.result.is_none()) return;
    operation_.convert = checked(PyCFunction_New(&only_element_method, nullptr));
    return;
  }

  const bool has_root =
      collective != Collective::all_reduce && collective != Collective::all_gather;
  const int root_rank = has_root ? arguments_.rank(root, size_, 0) : -1;
  const Operator chosen = arguments_.op();
  const bool as_array =
      reduces && communicator_.call_settings.reproducible &&
      (chosen == Operator::sum || chosen == Operator::avg || chosen == Operator::prod);
  key_ = {.collective = collective, .root = std::max(root_rank, 0)};
  key_.algorithm = arguments_[algorithm];
  if (reduces) {
    if (!own.has(chosen)) {
      raise(PyExc_TypeError, std::string("op '") + kOperatorNames[static_cast<int>(chosen)] +
                                 "' is not defined for a " +
                                 nb::str(source_.type().attr("__name__")).c_str());
    }
    // A forced algorithm must fit the call, though a gather serves in its place.
    key_.in_rank_order = as_array && own.is_inexact();
    if (key_.in_rank_order && own.is_half()) key_.rounding = Rounding::seldom;
    if (key_.algorithm || key_.in_rank_order) communicator_.plans.find(communicator_, key_, 0);
    key_ = {.collective = has_root ? Collective::gather : Collective::all_gather,
            .root = key_.root};
  }

  const bool receives = broadcasts || !has_root || root_rank == rank_;
  const unsigned count = receives && !broadcasts ? size_ : 0;
  x_.object =
      checked(PyBytes_FromStringAndSize(nullptr, sizeof(ScalarCall) + count * sizeof(Number)));
  ScalarCall& call =
      *new (&ScalarCall::of(x_.object.ptr())) ScalarCall{own, collective, chosen, as_array, count};
  const auto place = [](Array& array, Number* numbers, std::size_t how_many) {
    array.assign_flat(reinterpret_cast<std::byte*>(numbers), how_many * sizeof(Number));
  };
  if (!broadcasts || root_rank == rank_) place(request_.input, &call.own, 1);
  if (broadcasts) place(request_.output, &call.own, 1);
  if (count) place(request_.output, call.gathered(), count);
  request_.blocks.longest = sizeof(Number);
  request_.call.root = root_rank;
  plan_labelled(
      communicator_, request_, key_,
      label_of(arguments_.name, true, reduces ? static_cast<int>(chosen) : -1, root_rank));

  static const nb::handle converter =
      checked(PyCFunction_New(&conclude_method, communicator_.callbacks.common_type.ptr()))
          .release();
  operation_.result = receives ? x_.object : nb::none();
  if (receives) operation_.convert = nb::borrow(converter);
}

}  // namespace plait
