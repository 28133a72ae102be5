#include "bindings/invocation.h"

#include <nanobind/stl/vector.h>

#include <numeric>

#include "bindings/gpu.h"

namespace plait {

namespace {

using enum Parameter;
using std::to_string;

std::int64_t total(const std::vector<std::int64_t>& counts) {
  return std::accumulate(counts.begin(), counts.end(), std::int64_t{0});
}

std::uint64_t row_bytes(const View& view) { return view.shape.row_elements() * view.type->bytes; }

bool is_auto(nb::handle value) {
  return PyUnicode_Check(value.ptr()) && PyUnicode_CompareWithASCIIString(value.ptr(), "auto") == 0;
}

void lay_out(Blocks& blocks, unsigned side, const std::vector<std::int64_t>& rows,
             std::uint64_t row_bytes) {
  std::int64_t bytes;
  if (__builtin_mul_overflow(total(rows), row_bytes, &bytes)) {
    raise(PyExc_ValueError, "the counts add up to more than any array holds");
  }
  blocks.extents[side].reserve(rows.size());
  for (std::uint64_t start = 0; std::int64_t count : rows) {
    blocks.extents[side].push_back({start, count * row_bytes});
    start += count * row_bytes;
    blocks.longest = std::max(blocks.longest, count * row_bytes);
  }
}

}  // namespace

void lay_out_shared(Request& request, const std::vector<std::int64_t>& rows,
                    std::uint64_t row_bytes) {
  if (std::ranges::adjacent_find(rows, std::not_equal_to()) == rows.end()) return;
  lay_out(request.blocks, 0, rows, row_bytes);
  lay_out(request.blocks, 1, rows, row_bytes);
  for (std::int64_t count : rows) request.call.counts = mix(request.call.counts, count + 1);
}

Invocation::Invocation(nb::handle self, Communicator& communicator, const Arguments& arguments,
                       Operation& operation)
    : self_(self),
      communicator_(communicator),
      arguments_(arguments),
      operation_(operation),
      request_(operation.request),
      source_(arguments.or_none(x)),
      x_(operation.x),
      out_(operation.out),
      rank_(communicator.rank),
      size_(communicator.size) {}

void Invocation::all_reduce() {
  take_source();
  take_operator(*x_.type);
  take_result_of_same_shape();
  request_.blocks.longest = request_.input.bytes;
  plan(Collective::all_reduce, x_.type, x_.shape);
}

void Invocation::reduce() {
  take_source();
  take_operator(*x_.type);
  if (take_root()) take_result_of_same_shape();
  request_.blocks.longest = request_.input.bytes;
  plan(Collective::reduce, x_.type, x_.shape);
}

void Invocation::broadcast() {
  const bool is_root = take_root();
  if (!arguments_[x] && (is_root || !arguments_[out])) {
    raise(PyExc_TypeError,
          "broadcast needs x, or off the root out=. For a value that only the root has, use "
          "broadcast_object");
  }
  communicator_.open_source(operation_, arguments_[x] ? source_ : arguments_[out]);
  request_.blocks.longest = request_.input.bytes;
  // A built-in algorithm leaves the root's array alone, so that one may be read-only.
  const nb::handle chosen = arguments_[algorithm];
  const bool built_in = !chosen || PyUnicode_Check(chosen.ptr());
  if (is_root && built_in && !arguments_[out]) {
    request_.output.assign(request_.input);
    operation_.result = x_.object;
  } else {
    take_result_of_same_shape();
  }
  if (!is_root) request_.input.assign_flat(nullptr, 0);
  plan(Collective::broadcast, x_.type, x_.shape);
}

void Invocation::all_gather() { join(Collective::all_gather, true); }
void Invocation::gather() { join(Collective::gather, take_root()); }

void Invocation::join(Collective collective, bool receives) {
  take_source();
  const bool listed = receives && is_list(1);
  Counts rows = listed ? take_list(1) : Counts();
  // A list can stand for the counts only if every rank has one.
  if (collective != Collective::all_gather) rows.clear();
  rows = lay_out_around(x_, "x", request_.input, std::move(rows));
  if (listed) {
    require_blocks(1, x_, rows);
  } else if (receives) {
    take_result(x_.shape.with_rows(rows.empty() ? size_ * x_.shape.rows() : total(rows)));
  }
  plan(collective, x_.type, x_.shape, request_.blocks.uneven());
}

void Invocation::reduce_scatter() {
  if (is_list(0)) return reduce_scatter_list();
  take_source();
  take_operator(*x_.type);
  if (arguments_[out]) communicator_.open_destination(operation_, arguments_[out], "out");
  const Counts rows = split_rows(counts, take_counts(arguments_[out] ? &out_ : nullptr));
  request_.blocks.longest = request_.input.bytes / size_;
  lay_out_shared(request_, rows, row_bytes(x_));
  take_result(x_.shape.with_rows(rows.empty() ? even_rows(x_.shape, size_) : rows[rank_]));
  plan(Collective::reduce_scatter, x_.type, x_.shape);
}

void Invocation::scatter() {
  const bool is_root = take_root();
  communicator_.open_destination(operation_, arguments_[out], "out");
  operation_.result = out_.object;
  const Counts rows = lay_out_around(out_, "out", request_.output);
  if (is_root && is_list(0)) {
    take_list(0);
    require_blocks(0, out_, rows);
  } else if (is_root) {
    take_source();
    const std::int64_t all_rows = rows.empty() ? size_ * out_.shape.rows() : total(rows);
    require_fit(x_, "x", *out_.type, out_.shape.with_rows(all_rows));
  }
  plan(Collective::scatter, out_.type, out_.shape, request_.blocks.uneven());
}

void Invocation::all_to_all() {
  if (is_list(0) || is_list(1)) return all_to_all_lists();
  take_source();
  if (!arguments_[send_counts] && !arguments_[recv_counts]) {
    even_rows(x_.shape, size_);
    request_.blocks.longest = request_.input.bytes / size_;
    take_result(x_.shape);
    // PyTorch lets a rank that splits evenly meet one that gives counts.
    key_.is_alltoallv = communicator_.ignores_shapes;
    return plan(Collective::all_to_all, x_.type, x_.shape, key_.is_alltoallv);
  }
  const Counts sent =
      arguments_[send_counts]
          ? split_rows(send_counts, read_counts(arguments_[send_counts], send_counts, size_))
          : Counts(size_, even_rows(x_.shape, size_));
  if (arguments_[out]) communicator_.open_destination(operation_, arguments_[out], "out");
  const nb::object given = arguments_[recv_counts]
                               ? nb::borrow(arguments_[recv_counts])
                               : call_python(communicator_.callbacks.exchange_counts, self_, sent);
  const Counts received = read_counts(given, recv_counts, size_);
  if (sent[rank_] != received[rank_]) {
    raise(PyExc_ValueError, "rank " + to_string(rank_) + " sends itself " + to_string(sent[rank_]) +
                                " rows, but recv_counts expects " + to_string(received[rank_]));
  }
  lay_out(request_.blocks, 0, sent, row_bytes(x_));
  lay_out(request_.blocks, 1, received, row_bytes(x_));
  take_result(x_.shape.with_rows(total(received)));
  key_.is_alltoallv = true;
  plan(Collective::all_to_all, x_.type, x_.shape, true);
}

void Invocation::reduce_scatter_list() {
  Counts rows = take_list(0);
  x_.assign(operation_.lists[0][rank_]);
  take_operator(*x_.type);
  if (arguments_[counts]) rows = take_counts(&x_);
  require_blocks(0, x_, rows);
  request_.blocks.longest = rows[rank_] * row_bytes(x_);
  lay_out_shared(request_, rows, row_bytes(x_));
  take_result(x_.shape);
  plan(Collective::reduce_scatter, x_.type, x_.shape.with_rows(total(rows)));
}

// A rank whose arrays are all of one length cannot know that the others' are.
void Invocation::all_to_all_lists() {
  if (!is_list(0) || !is_list(1) || arguments_[send_counts] || arguments_[recv_counts]) {
    raise(PyExc_TypeError, "all_to_all takes a list as both x and out, and then no counts");
  }
  const Counts sent = take_list(0);
  Counts received = take_list(1);
  received[rank_] = sent[rank_];
  const View& own = operation_.lists[0][rank_];
  require_blocks(0, own, sent);
  require_blocks(1, own, received);
  lay_out(request_.blocks, 0, sent, row_bytes(own));
  lay_out(request_.blocks, 1, received, row_bytes(own));
  key_.is_alltoallv = true;
  plan(Collective::all_to_all, own.type, own.shape, true);
}

// Kernels that only send check nothing, and leave their messages where the engine does not look.
void Invocation::barrier() {
  if (communicator_.has_met_gpu) [[unlikely]] {
    if (!arguments_.async()) call_python(communicator_.callbacks.await_gpu, self_);
    request_.call.follows_gpu = (request_.call.counts = communicator_.gpu_calls);
  }
  plan(Collective::all_reduce, nullptr, x_.shape);
}

void Invocation::custom() {
  key_.collective = Collective::custom;
  key_.algorithm = arguments_[algorithm];
  const Plan& any = communicator_.plans.find(communicator_, key_, 0);
  // The length of a block comes from the input, or on a rank without one from the output.
  const bool from_input = any.input_blocks || (!any.output_blocks && arguments_[x]);
  if (from_input) {
    take_source();
  } else if (arguments_[out]) {
    communicator_.open_destination(operation_, arguments_[out], "out");
  } else {
    raise(PyExc_TypeError, "rank " + to_string(rank_) + " has no input, and so needs out=");
  }
  const View& known = from_input ? x_ : out_;
  const int blocks = std::max(from_input ? any.input_blocks : any.output_blocks, 1u);
  const Shape block = known.shape.with_rows(even_rows(known.shape, blocks));
  request_.blocks.longest = block.rows() * row_bytes(known);
  arguments_.op();  // It refuses a wrong name even where nothing is reduced.
  if (any.reduces) take_operator(*known.type);
  if (!from_input) {
    operation_.result = out_.object;
  } else if (any.output_blocks) {
    take_result(block.with_rows(block.rows() * any.output_blocks));
  }
  plan(Collective::custom, known.type, block);
}

inline bool Invocation::take_root() {
  request_.call.root = key_.root = arguments_.rank(root, size_, 0);
  return key_.root == rank_;
}

inline void Invocation::take_operator(const ElementType& type) {
  const Operator chosen = arguments_.op();
  request_.call.op = static_cast<std::int8_t>(chosen);
  const DataType kind = type.arithmetic;
  if (!(request_.kernel = find_kernel(kind, chosen))) {
    raise(PyExc_TypeError, std::string("op '") + kOperatorNames[request_.call.op] +
                               "' is not defined for arrays of type " + type.name.text);
  }
  // The kernels' minimum and maximum round nothing, order even zeros, and have one NaN.
  if (chosen == Operator::min || chosen == Operator::max) return;
  // A partial result is stored in the array's type, where it may overflow though the whole does
  // not. bfloat16 has the range of float32, and is only rounded. Sums of integers wrap back.
  const bool is_quantized =
      (kind >= DataType::float8_e4m3fn && kind <= DataType::float16) || kind == DataType::complex32;
  const bool is_integer = kind <= DataType::uint64;
  if (kind == DataType::bfloat16) {
    key_.rounding = Rounding::seldom;
  } else if (chosen != Operator::prod && find_widening_codec(kind)) {
    key_.rounding = Rounding::wide;
  } else if (is_quantized || (is_integer && chosen == Operator::avg)) {
    key_.rounding = Rounding::once;
  }
  key_.in_rank_order = communicator_.call_settings.reproducible && !is_integer;
}

// What the setting would pass over in silence, the argument refuses.
void Invocation::take_precision(const ElementType* type) {
  const bool is_float = type && find_codec(type->arithmetic, Precision::fp8);
  const int op = request_.call.op;
  const bool adds =
      op < 0 || op == static_cast<int>(Operator::sum) || op == static_cast<int>(Operator::avg);
  if (arguments_[precision]) {
    if ((key_.precision = arguments_.precision()) == Precision::exact) return;
    if (!is_float) {
      raise(PyExc_TypeError,
            std::string("precision= is for arrays of float32, bfloat16 and float16, not of ") +
                type->name.text);
    }
    if (!adds) {
      raise(PyExc_ValueError,
            std::string("precision= is for op 'sum' and 'avg', not '") + kOperatorNames[op] + "'");
    }
  }
  if (is_float && adds) key_.element_bytes = type->bytes;
}

inline void Invocation::take_source() { communicator_.open_source(operation_, source_); }

inline void Invocation::take_result_of_same_shape() {
  if (arguments_[out]) return take_result(x_.shape);
  communicator_.require_writable(x_, request_.input, "x", true);
  request_.output.assign(request_.input);
  operation_.result = x_.object;
}

void Invocation::take_result(const Shape& shape) {
  if (arguments_[out]) {
    if (!out_.type) communicator_.open_destination(operation_, arguments_[out], "out");
    require_fit(out_, "out", *x_.type, shape);
  } else if (auto* like = reinterpret_cast<PyArrayObject*>(x_.object.ptr()); PyArray_Check(like)) {
    Py_INCREF(PyArray_DESCR(like));
    const auto axes = shape.axes();
    communicator_.open_destination(
        operation_, checked(PyArray_Empty(axes.size(), axes.data(), PyArray_DESCR(like), 0)),
        "out");
  } else {
    const Counts axes(shape.axes().begin(), shape.axes().end());
    const nb::object made =
        call_python(communicator_.callbacks.allocate, x_.object, axes, x_.type->name.text, x_.gpu);
    communicator_.open_destination(operation_, made[0], "out");
    require_fit(out_, "out", *x_.type, shape);
    if (!made[1].is_none()) operation_.convert = made[1];
  }
  operation_.result = out_.object;
}

void Invocation::require_fit(const View& view, const char* role, const ElementType& type,
                             const Shape& expected) const {
  if (view.type != &type) {
    raise(PyExc_TypeError, role + std::string(" has type ") + view.type->name.text +
                               ", but this call needs " + type.name.text +
                               ", the type of its other arrays");
  }
  if (view.shape.fits(expected)) return;
  raise(PyExc_ValueError, role + (" has " + describe(view.shape)) + ", but this call on " +
                              to_string(size_) + " ranks needs " + describe(expected));
}

std::string Invocation::describe(const Shape& shape) const {
  return communicator_.ignores_shapes ? to_string(shape.elements()) + " elements"
                                      : "shape " + shape.text();
}

// Empty if the caller gave none.
Invocation::Counts Invocation::take_counts(const View* own_rows) {
  const nb::handle given = arguments_[counts];
  if (!given) return {};
  if (!is_auto(given)) return read_counts(given, counts, size_);
  if (!own_rows) raise(PyExc_ValueError, "counts='auto' needs out=, whose rows it exchanges");
  const Counts own(size_, own_rows->shape.rows());
  return read_counts(call_python(communicator_.callbacks.exchange_counts, self_, own), counts,
                     size_);
}

Invocation::Counts Invocation::split_rows(Parameter parameter, const Counts& rows) const {
  if (!rows.empty() && total(rows) != x_.shape.rows()) {
    raise(PyExc_ValueError, name_of(parameter) + (" adds up to " + to_string(total(rows))) +
                                " rows, but x has " + describe(x_.shape));
  }
  return rows;
}

std::int64_t Invocation::even_rows(const Shape& shape, int blocks) const {
  if (shape.rows() % blocks) {
    const bool takes_counts =
        key_.collective != Collective::custom && !communicator_.ignores_shapes;
    raise(PyExc_ValueError, "an array of " + describe(shape) + " does not split into " +
                                to_string(blocks) + " equal parts along axis 0" +
                                (takes_counts ? ". Give counts" : ""));
  }
  return shape.rows() / blocks;
}

// For a collective in which `own` is this rank's one block. Returns the counts: the caller's, or
// else the rows of a list.
Invocation::Counts Invocation::lay_out_around(const View& own, const char* role, const Array& array,
                                              Counts listed) {
  if (!listed.empty()) listed[rank_] = own.shape.rows();
  Counts rows = arguments_[counts] ? take_counts(&own) : std::move(listed);
  if (!rows.empty() && rows[rank_] != own.shape.rows()) {
    raise(PyExc_ValueError, "counts gives rank " + to_string(rank_) + " " + to_string(rows[rank_]) +
                                " rows, but its " + role + " has shape " + own.shape.text());
  }
  request_.blocks.longest = array.bytes;
  lay_out_shared(request_, rows, row_bytes(own));
  return rows;
}

void Invocation::plan(Collective collective, const ElementType* type, const Shape& shape,
                      bool rows_differ) {
  key_.collective = collective;
  key_.algorithm = arguments_[algorithm];
  if (arguments_[precision] || communicator_.call_settings.has_precision) [[unlikely]] {
    take_precision(type);
  }
  if (communicator_.has_met_gpu) [[unlikely]] {
    operation_.on_gpu = is_on_gpu(operation_);
  }
  const Plan& plan = operation_.on_gpu
                         ? gpu_plan(key_.precision)
                         : communicator_.plans.find(communicator_, key_, request_.blocks.longest);
  if (plan.precision != Precision::exact) [[unlikely]] {
    request_.codec = find_codec(type->arithmetic, plan.precision);
  } else if (plan.widens) [[unlikely]] {
    request_.codec = find_widening_codec(type->arithmetic);
  }
  Call& call = request_.call;
  if (call.op == static_cast<int>(Operator::avg) && type->arithmetic <= DataType::uint64 &&
      !plan.rounds_once && !operation_.on_gpu) {
    raise(PyExc_ValueError,
          "an average of integers needs an algorithm that adds all inputs in one "
          "step, such as two_shot, and " +
              plan.name + " does not");
  }

  call.name = &arguments_.name;
  call.type = type;
  call.plan = &plan;
  std::uint64_t digest = call.name->digest;
  if (const nb::handle given = arguments_[arguments_[label] ? label : alias]) {
    // A label that is not kept is not shown, but ranks must still agree on it.
    const std::string text = nb::str(given).c_str();
    digest = digest_of(text);
    if (const Name* name = arguments_[label] ? intern_if_room(text) : &intern(text)) {
      call.name = name;
      if (arguments_[label]) call.type = nullptr;
    }
  }
  digest = mix(digest + plan.digest, type ? type->name.digest : 0);
  digest = mix(digest + call.counts, call.root * 256 + call.op);
  const auto add_axis = [&](std::int64_t length) {
    if (call.axes < Call::kShownAxes) call.shape[call.axes] = length;
    ++call.axes;
    digest = mix(digest, length);
  };
  add_axis(rows_differ ? -1 : shape.rows());
  for (std::int64_t length : shape.row()) add_axis(length);
  call.digest = digest;
  if (!operation_.result) operation_.result = nb::none();
}

}  // namespace plait
