// Turns the arguments of a collective into a request, or raises before anything is sent.
#pragma once

#include "bindings/arguments.h"
#include "bindings/communicator.h"

namespace plait {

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
  void barrier();
  void custom();

 private:
  using Counts = std::vector<std::int64_t>;

  bool take_root();
  void take_operator(const ElementType&);
  void take_source();
  void take_result_of_same_shape();
  void take_result(const Shape&);
  void require_fit(const View&, const char* role, const Shape& expected) const;
  Counts take_counts(const View* own_rows);
  Counts split_rows(Parameter, const Counts&) const;
  std::int64_t even_rows(const Shape&, int blocks) const;
  void join(Collective, bool receives);
  void lay_out(unsigned side, const Counts&, std::uint64_t row_bytes);
  Counts lay_out_around(const View& own, const char* role, const Array&);
  void lay_out_shared(const Counts&, std::uint64_t row_bytes);
  void plan(Collective, const ElementType*, const Shape&, bool rows_differ = false);

  const nb::handle self_;
  Communicator& communicator_;
  const Arguments& arguments_;
  Operation& operation_;
  Request& request_;
  View &x_, &out_;
  const int rank_, size_;
  Need need_{};
};

}  // namespace plait
