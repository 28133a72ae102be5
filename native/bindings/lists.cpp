// The part of Invocation that takes in a list of one array for each rank.

#include <nanobind/stl/vector.h>

#include <array>
#include <deque>

#include "bindings/invocation.h"

namespace plait {

namespace {

const char* side_name(unsigned side) { return side ? "out" : "x"; }

// Every call needs these for errors that it seldom raises, so they are kept. The GIL guards them.
const char* item_name(unsigned side, std::size_t index) {
  static auto& names = *new std::array<std::deque<std::string>, 2>;
  std::deque<std::string>& known = names[side];
  while (known.size() <= index) {
    known.push_back(side_name(side) + ("[" + std::to_string(known.size()) + "]"));
  }
  return known[index].c_str();
}

// Strided arrays whose bounds cross may only interleave, as the columns of a matrix do.
bool surely_overlap(const Array& one, const Array& other) {
  return one.overlaps(other) && (one.data == other.data || (one.flat && other.flat));
}

}  // namespace

// Returns each array's rows.
Invocation::Counts Invocation::take_list(unsigned side) {
  const nb::handle given = arguments_[side ? Parameter::out : Parameter::x];
  // Opening an array may run Python code, which could change a list.
  const nb::object items = checked(PySequence_Tuple(given.ptr()));
  if (const Py_ssize_t count = PyTuple_GET_SIZE(items.ptr()); count != size_) {
    raise(PyExc_ValueError, side_name(side) + (" is a list of " + std::to_string(count)) +
                                ", but needs one array for each of " + std::to_string(size_) +
                                " ranks");
  }
  std::vector<View>& views = operation_.lists[side];
  std::vector<Array>& arrays = request_.lists[side];
  views.resize(size_);
  arrays.resize(size_);
  Counts rows(size_);
  std::uint64_t bytes = 0;
  for (int rank = 0; rank < size_; ++rank) {
    const char* role = item_name(side, rank);
    communicator_.open(views[rank], arrays[rank], PyTuple_GET_ITEM(items.ptr(), rank),
                       role);
    rows[rank] = views[rank].shape.rows();
    bytes += arrays[rank].bytes;
    if (side == 0) continue;
    communicator_.require_writable(views[rank], arrays[rank], role, false);
    for (int earlier = 0; earlier < rank; ++earlier) {
      if (!surely_overlap(arrays[earlier], arrays[rank])) continue;
      // PyTorch lets a list repeat a tensor, which then keeps the last of those ranks' blocks.
      if (communicator_.ignores_shapes && arrays[earlier].same_view(arrays[rank])) {
        View& view = views[earlier];
        const nb::object spare = call_python(communicator_.callbacks.allocate, view.object,
                                             Counts{rows[earlier]}, view.type->name.text, view.gpu);
        communicator_.open(view, arrays[earlier], spare[0], "out");
        continue;
      }
      raise(PyExc_ValueError, item_name(side, earlier) + std::string(" and ") + role +
                                  " share memory, but each rank's block needs its own");
    }
  }
  (side ? request_.output : request_.input).assign_flat(nullptr, bytes);
  if (side) operation_.result = nb::borrow(given);
  return rows;
}

// Without `rows`, each must have as many as `like`.
void Invocation::require_blocks(unsigned side, const View& like, const Counts& rows) const {
  for (int rank = 0; rank < size_; ++rank) {
    require_fit(operation_.lists[side][rank], item_name(side, rank), *like.type,
                like.shape.with_rows(rows.empty() ? like.shape.rows() : rows[rank]));
  }
}

}  // namespace plait
