// The collectives on Python objects.

#include "bindings/objects/exchange.h"
#include "bindings/objects/pending.h"
#include "bindings/objects/pickling.h"
#include "bindings/turn.h"

namespace plait {

namespace {

using enum Parameter;

const Signature kBroadcast{"broadcast_object", {obj, root}, {async_op, algorithm}, {}};
const Signature kGather{"gather_object", {obj, root}, {async_op, algorithm}, {}};
const Signature kAllGather{"all_gather_object", {obj}, {async_op, algorithm}, {}};
const Signature kScatter{"scatter_object", {objs, root}, {async_op, algorithm}, {}};

void pickle_each(Communicator& communicator, const Arguments& arguments,
                 std::vector<Parcel>& parcels) {
  const nb::handle given = arguments.or_none(objs);
  if (!nb::isinstance<nb::iterable>(given)) {
    raise(
        PyExc_TypeError,
        "on the root, objs must be a sequence of one object for each rank, not " + kind_of(given));
  }
  const nb::tuple objects(given);  // Pickling runs Python code, which could change a list.
  if (std::cmp_not_equal(objects.size(), communicator.size)) {
    raise(PyExc_ValueError, "objs has " + std::to_string(objects.size()) + " entries for " +
                                std::to_string(communicator.size) + " ranks");
  }
  parcels.reserve(objects.size());
  for (nb::handle object : objects) {
    pickle(communicator.callbacks, arguments.name, object, parcels.emplace_back());
  }
}

// `turn` is taken once the exchange answers for its own calls' numbers.
void run(nb::handle self, const Name& method, Exchange& exchange, Turn& turn) {
  exchange.sign();
  const Occupancy occupancy(self, method);
  turn.take();
  for (const auto& operation : exchange.begin()) Communicator::of(self).run(self, *operation);
}

nb::object start(nb::handle self, const Name& method, std::unique_ptr<Exchange> exchange,
                 Turn& turn, nb::handle given) {
  for (Parcel& parcel : exchange->sent) parcel.copy_mutable_parts();
  exchange->sign();
  const Occupancy occupancy(self, method);
  turn.take();
  Exchange::Operations operations = exchange->begin();
  const bool has_ended = operations.empty();
  if (has_ended) operations.emplace_back(new Operation)->request.state = Request::State::done;
  conclude_later(*operations.back(), std::move(exchange), given);
  if (!has_ended) return Communicator::of(self).start(self, std::move(operations));
  return nb::cast(new Work(self, std::move(operations)), nb::rv_policy::take_ownership);
}

template <const Signature& signature, Collective collective>
nb::object on_objects(nb::handle self, PyObject* const* values, std::size_t count,
                      PyObject* keywords) {
  using enum Collective;
  Communicator& communicator = Communicator::of(self);
  Turn turn(communicator.engine(), signature.name);
  const Arguments arguments(signature, values, count, keywords);
  constexpr bool gathers = collective == gather || collective == all_gather;
  if (gathers) arguments.require(obj);
  const int root_rank = collective == all_gather ? -1 : arguments.rank(root, communicator.size, 0);
  const bool sends = gathers || root_rank == communicator.rank, async = arguments.async();
  const nb::handle chosen = arguments[algorithm];

  Exchange exchange(self, signature.name, collective, root_rank, chosen);
  if (sends && collective == scatter) {
    pickle_each(communicator, arguments, exchange.sent);
  } else if (sends) {
    pickle(communicator.callbacks, signature.name, arguments.or_none(obj),
           exchange.sent.emplace_back());
  }
  const bool keeps = sends && collective == broadcast;
  // Only a built-in algorithm is known to leave the root's memory alone.
  if (keeps && chosen && !PyUnicode_Check(chosen.ptr())) {
    exchange.sent[0].stream.copy();
    std::ranges::for_each(exchange.sent[0].buffers, &Part::copy);
  }
  const nb::handle given = keeps ? arguments.or_none(obj) : nb::handle(Py_None);
  if (async) {
    return start(self, signature.name, std::make_unique<Exchange>(std::move(exchange)), turn,
                 given);
  }
  run(self, signature.name, exchange, turn);
  return exchange.conclude(given);
}

// Takes a call's name and `bytes`, and returns a list of every rank's. Nothing is unpickled.
nb::object exchange_bytes(nb::handle self, PyObject* const* values, std::size_t count, PyObject*) {
  if (count != 2) raise(PyExc_TypeError, "exchange_bytes() takes a name and bytes");
  const Name& name = intern(nb::str(values[0]).c_str());
  Turn turn(Communicator::of(self).engine(), name);
  Exchange exchange(self, name, Collective::all_gather, -1, {});
  exchange.sent.emplace_back().stream = Part::of(Part::Kind::bytes, nb::bytes(values[1]));
  run(self, name, exchange, turn);
  nb::list all;
  for (const Parcel& parcel : exchange.received()) all.append(parcel.stream.owner);
  return all;
}

}  // namespace

std::span<PyMethodDef> object_collective_methods() {
  static PyMethodDef methods[] = {
      define<on_objects<kBroadcast, Collective::broadcast>>(
          "broadcast_object",
          "broadcast_object($self, obj=None, root=0, *, async_op=False, algorithm=None)\n--\n\n"
          "Return the root's `obj` on every rank."),
      define<on_objects<kGather, Collective::gather>>(
          "gather_object",
          "gather_object($self, obj, root=0, *, async_op=False, algorithm=None)\n--\n\n"
          "Return a list of every rank's `obj` on the root, and None elsewhere."),
      define<on_objects<kAllGather, Collective::all_gather>>(
          "all_gather_object",
          "all_gather_object($self, obj, *, async_op=False, algorithm=None)\n--\n\n"
          "Return a list of every rank's `obj`."),
      define<on_objects<kScatter, Collective::scatter>>(
          "scatter_object",
          "scatter_object($self, objs=None, root=0, *, async_op=False, algorithm=None)\n--\n\n"
          "Return the root's `objs[rank]` on each rank."),
  };
  return methods;
}

std::span<PyMethodDef> object_functions() {
  static PyMethodDef functions[] = {define<exchange_bytes>("exchange_bytes", nullptr)};
  return functions;
}

}  // namespace plait
