// The collectives' signatures, and the path that all their calls take.

#include <functional>

#include "bindings/invocation.h"
#include "bindings/methods.h"
#include "bindings/prepared.h"
#include "bindings/turn.h"

namespace plait {

namespace {

using enum Parameter;

const Signature kAllReduce{
    "all_reduce", {x, op}, {out, async_op, algorithm, precision, label, alias}, {x}};
const Signature kReduce{"reduce", {x, root, op}, {out, async_op, algorithm, label}, {x}};
const Signature kBroadcast{"broadcast", {x, root}, {out, async_op, algorithm, label}, {}};
const Signature kAllGather{
    "all_gather", {x}, {out, counts, async_op, algorithm, precision, label, alias}, {x}};
const Signature kGather{"gather", {x, root}, {out, counts, async_op, algorithm, label}, {x}};
const Signature kReduceScatter{
    "reduce_scatter", {x, op}, {out, counts, async_op, algorithm, precision, label, alias}, {x}};
const Signature kScatter{"scatter", {x, root}, {out, counts, async_op, algorithm, label}, {out}};
const Signature kAllToAll{
    "all_to_all",
    {x},
    {out, send_counts, recv_counts, async_op, algorithm, precision, label, alias},
    {x}};

Signature with_dynamic_counts(const char* name) {
  return {name,
          {x, send_counts},
          {out, recv_counts, indices, async_op, algorithm, precision},
          {x, send_counts, out, recv_counts}};
}
const Signature kDynamic = with_dynamic_counts("all_to_all_dynamic"),
                kCombine = with_dynamic_counts("all_to_all_combine");
const Signature kBarrier{"barrier", {}, {async_op, algorithm}, {}};
const Signature kCustom{"run", {algorithm, x}, {out, op, async_op, label}, {algorithm}};

template <Collective kind, void (Invocation::*on_array)()>
void or_scalar(Invocation& invocation) {
  if (invocation.has_scalar()) [[unlikely]] {
    return invocation.scalar(kind, on_array);
  }
  (invocation.*on_array)();
}

template <const Signature& signature, auto prepare>
nb::object collective(nb::handle self, PyObject* const* values, std::size_t count,
                      PyObject* keywords) {
  Communicator& communicator = Communicator::of(self);
  Turn turn(communicator.engine(), signature.name);
  const Arguments arguments(signature, values, count, keywords);
  if (arguments.async()) {
    std::vector<std::unique_ptr<Operation>> operations;
    Operation& operation = *operations.emplace_back(new Operation);
    Invocation invocation(self, communicator, arguments, operation);
    std::invoke(prepare, invocation);
    if (operation.on_gpu) return turn.take_on_gpu(self, operation, invocation.key(), true);
    nb::object work = communicator.start(self, std::move(operations));
    turn.take();
    return work;
  }
  const Occupancy occupancy(self, signature.name);
  Operation operation;
  Invocation invocation(self, communicator, arguments, operation);
  std::invoke(prepare, invocation);
  if (operation.on_gpu) [[unlikely]] {
    return turn.take_on_gpu(self, operation, invocation.key(), false);
  }
  turn.take();
  return communicator.run(self, operation);
}

// Makes no call, and so takes no turn. The arrays are not touched.
template <const Signature& signature, void (Invocation::*prepare)()>
nb::object prepared(nb::handle self, PyObject* const* values, std::size_t count,
                    PyObject* keywords) {
  Communicator& communicator = Communicator::of(self);
  const Arguments arguments(signature, values, count, keywords);
  Operation operation;
  (Invocation(self, communicator, arguments, operation).*prepare)();
  return nb::cast(new Prepared(self, communicator.engine(), operation.request),
                  nb::rv_policy::take_ownership);
}

}  // namespace

std::span<PyMethodDef> collective_methods() {
  static PyMethodDef methods[] = {
      define<collective<kAllReduce, or_scalar<Collective::all_reduce, &Invocation::all_reduce>>>(
          "all_reduce",
          "all_reduce($self, x, op='sum', *, out=None, async_op=False, algorithm=None, "
          "precision=None)\n--\n\n"
          "Combine every rank's `x`, in place unless `out` is given, and return the result.\n\n"
          "`op` is sum, prod, min, max, avg, band, bor or bxor. A scalar gives a scalar.\n"
          "`precision` is that of the wire: fp8, int8, bf16 or exact."),
      define<collective<kReduce, or_scalar<Collective::reduce, &Invocation::reduce>>>(
          "reduce",
          "reduce($self, x, root=0, op='sum', *, out=None, async_op=False, algorithm=None)\n--\n\n"
          "As `all_reduce`, on the root only. Other ranks keep their arrays and get None."),
      define<collective<kBroadcast, or_scalar<Collective::broadcast, &Invocation::broadcast>>>(
          "broadcast",
          "broadcast($self, x=None, root=0, *, out=None, async_op=False, algorithm=None)\n--\n\n"
          "Give every rank the root's `x`, in place unless `out` is given, and return it."),
      define<collective<kAllGather, or_scalar<Collective::all_gather, &Invocation::all_gather>>>(
          "all_gather",
          "all_gather($self, x, *, out=None, counts=None, async_op=False, algorithm=None, "
          "precision=None)\n--\n\n"
          "Return every rank's `x`, joined along axis 0.\n\n"
          "`counts` gives each rank's rows if they differ; 'auto' exchanges them first."),
      define<collective<kGather, or_scalar<Collective::gather, &Invocation::gather>>>(
          "gather",
          "gather($self, x, root=0, *, out=None, counts=None, async_op=False, algorithm=None)\n"
          "--\n\nAs `all_gather`, on the root only. Other ranks get None."),
      define<collective<kReduceScatter, &Invocation::reduce_scatter>>(
          "reduce_scatter",
          "reduce_scatter($self, x, op='sum', *, out=None, counts=None, async_op=False, "
          "algorithm=None, precision=None)\n--\n\n"
          "Combine every rank's `x`, split that along axis 0, and return this rank's share."),
      define<collective<kScatter, &Invocation::scatter>>(
          "scatter",
          "scatter($self, x=None, root=0, *, out, counts=None, async_op=False, algorithm=None)\n"
          "--\n\nSplit the root's `x` along axis 0, and return this rank's share in `out`."),
      define<collective<kAllToAll, &Invocation::all_to_all>>(
          "all_to_all",
          "all_to_all($self, x, *, out=None, send_counts=None, recv_counts=None, async_op=False, "
          "algorithm=None, precision=None)\n--\n\n"
          "Split `x` along axis 0, hand each rank its share, and return the shares received.\n\n"
          "Given `send_counts` alone, it exchanges the counts first."),
      define<collective<kDynamic, &Invocation::all_to_all_dynamic>>(
          "all_to_all_dynamic",
          "all_to_all_dynamic($self, x, send_counts, *, out, recv_counts, indices=None, "
          "async_op=False, algorithm=None, precision=None)\n--\n\n"
          "Hand each rank in turn the next `send_counts[rank]` rows of `x`, or of `x[indices]`.\n\n"
          "Rank r's rows land at the start of `out[r]`, and their number in `recv_counts[r]`.\n"
          "The counts and indices are read only when earlier collectives have finished."),
      define<collective<kCombine, &Invocation::all_to_all_combine>>(
          "all_to_all_combine",
          "all_to_all_combine($self, x, send_counts, *, out, recv_counts, indices=None, "
          "async_op=False, algorithm=None, precision=None)\n--\n\n"
          "Return the first `send_counts[r]` rows of `x[r]` to rank r, where they came from.\n\n"
          "Give the two counts of `all_to_all_dynamic`, swapped, and its `indices`. Both counts\n"
          "are read. A row of `out` that `indices` names more than once gets the sum, and one that "
          "nothing names is left as it is."),
      define<collective<kBarrier, &Invocation::barrier>>(
          "barrier",
          "barrier($self, *, async_op=False, algorithm=None)\n--\n\n"
          "Return once every rank has made this call."),
  };
  return methods;
}

std::span<PyMethodDef> collective_functions() {
  static PyMethodDef functions[] = {
      define<collective<kCustom, &Invocation::custom>>("run_custom", nullptr),
      define<prepared<kAllReduce, &Invocation::all_reduce>>("prepare_all_reduce", nullptr),
      define<prepared<kAllGather, &Invocation::all_gather>>("prepare_all_gather", nullptr),
      define<prepared<kReduceScatter, &Invocation::reduce_scatter>>("prepare_reduce_scatter",
                                                                    nullptr),
      define<prepared<kAllToAll, &Invocation::all_to_all>>("prepare_all_to_all", nullptr),
  };
  return functions;
}

}  // namespace plait
