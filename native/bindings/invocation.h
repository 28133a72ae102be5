// Turns the arguments of a collective into a request, or raises before anything is sent.
#pragma once

#include "bindings/arguments.h"
#include "bindings/communicator.h"

namespace plait {

// For blocks of so many rows, which all ranks know. Equal counts are the same call as none.
void lay_out_shared(Request&, const std::vector<std::int64_t>& rows, std::uint64_t row_bytes);

class Invocation {
 public:
  Invocation(nb::handle self, Communicator&, const Arguments&, Operation&);

  void all_reduce();
  void reduce();
  void broadcast();
  void all_gather();
  void gather();
  void reduce_scatter();
  void scatter();
  void all_to_all();
  void all_to_all_dynamic();
  void all_to_all_combine();
  void barrier();
  void custom();

  // For a number in the place of `x`. `on_array` is the same collective's method above.
  bool has_scalar() const { return is_scalar(source_); }
  void scalar(Collective, void (Invocation::*on_array)());

  const PlanKey& key() const { return key_; }

 private:
  using Counts = std::vector<std::int64_t>;

  bool take_root();
  void take_operator(const ElementType&);
  void take_precision(const ElementType*);
  void take_source();
  void take_result_of_same_shape();
  void take_result(const Shape&);
  void require_fit(const View&, const char* role, const ElementType&, const Shape& expected) const;
  std::string describe(const Shape&) const;
  Counts take_counts(const View* own_rows);
  Counts split_rows(Parameter, const Counts&) const;
  std::int64_t even_rows(const Shape&, int blocks) const;
  void join(Collective, bool receives);
  Counts lay_out_around(const View& own, const char* role, const Array&, Counts listed = {});
  void plan(Collective, const ElementType*, const Shape&, bool rows_differ = false);

  // For a list of one array for each rank, in the place of x (side 0) or out (side 1).
  bool is_list(unsigned side) const {
    const nb::handle given = arguments_[side ? Parameter::out : Parameter::x];
    return given && (PyList_Check(given.ptr()) || PyTuple_Check(given.ptr()));
  }
  Counts take_list(unsigned side);
  void require_blocks(unsigned side, const View& like, const Counts& rows) const;
  void reduce_scatter_list();
  void all_to_all_lists();

  void take_dynamic_counts(bool combines);
  void take_integers(Parameter, Integers&, bool is_written);

  const nb::handle self_;
  Communicator& communicator_;
  const Arguments& arguments_;
  Operation& operation_;
  Request& request_;
  nb::handle source_;  // The argument `x`, or None.
  View &x_, &out_;
  const int rank_, size_;
  PlanKey key_{};
};

}  // namespace plait
