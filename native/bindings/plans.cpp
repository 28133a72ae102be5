#include "bindings/plans.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>

#include <limits>

#include "bindings/exit.h"
#include "bindings/fields.h"

namespace plait {

namespace {

Operand read_operand(nb::handle record) {
  const Fields field{record};
  return {field("where"), field("number"), field("channel"), field("quantized")};
}

std::vector<Operand> read_operands(nb::handle records) {
  std::vector<Operand> operands;
  for (nb::handle record : records) operands.push_back(read_operand(record));
  return operands;
}

Step read_step(nb::handle record) {
  const Fields field{record};
  Step step{field("action"),
            field("side"),
            field("block"),
            field("part"),
            field("divisor"),
            field("loan"),
            read_operands(record.attr("sources")),
            read_operands(record.attr("targets")),
            {}};
  for (nb::handle other : record.attr("after")) {
    const Fields dependency{other};
    step.after.push_back({dependency("lane"), dependency("step"), dependency("lag")});
  }
  if (!record.attr("stable").is_none()) step.stable = read_operand(record.attr("stable"));
  step.quantizes = field("quantizes");
  return step;
}

Plan read_plan(nb::handle record) {
  const Fields field{record};
  Plan plan{nb::cast<std::string>(record.attr("name")),
            field("digest"),
            field("protocol"),
            field("parts"),
            field("slice_bytes"),
            field("input_blocks"),
            field("output_blocks"),
            field("scratch_chunks"),
            field("loans"),
            0,
            field("reduces"),
            field("rounds_once"),
            field("reads_output"),
            field("is_alltoallv"),
            nb::cast<decltype(Plan::overlay)>(record.attr("overlay")),
            {}};
  for (nb::handle lane : record.attr("lanes")) {
    std::vector<Step>& steps = plan.lanes.emplace_back();
    for (nb::handle step : lane) {
      const Step& added = steps.emplace_back(read_step(step));
      const std::uint32_t operands = added.sources.size() + added.targets.size();
      plan.widest_step = std::max(plan.widest_step, operands);
    }
  }
  if (!record.attr("closing_barrier").is_none()) {
    plan.closing_barrier = std::make_unique<Plan>(read_plan(record.attr("closing_barrier")));
  }
  plan.precision = field("precision");
  return plan;
}

}  // namespace

nb::tuple arguments_of(const PlanKey& key, nb::handle algorithm) {
  return nb::make_tuple(name_of(key.collective), key.root, static_cast<int>(key.rounding),
                        key.is_alltoallv, algorithm, key.in_rank_order, key.element_bytes,
                        static_cast<int>(key.precision));
}

std::uint32_t Plans::number_of(nb::handle algorithm) {
  if (PyObject* number = PyDict_GetItem(algorithms_.ptr(), algorithm.ptr())) {
    return PyLong_AsLong(number);
  }
  const std::uint32_t number = algorithms_.size() + 1;
  // What cannot be a key is no algorithm either, as the planner will say.
  if (PyDict_SetItem(algorithms_.ptr(), algorithm.ptr(), nb::int_(number).ptr())) PyErr_Clear();
  return number;
}

const std::vector<Plans::Range>& Plans::table(Communicator& communicator, const PlanKey& key,
                                              std::uint64_t packed) {
  if (const auto found = tables_.find(packed); found != tables_.end()) return found->second;
  const nb::tuple arguments =
      arguments_of(key, key.algorithm ? key.algorithm : nb::handle(Py_None));
  nb::object choices;
  try {
    choices = apply_python(communicator.callbacks.plans, arguments);
  } catch (nb::python_error& error) {
    // By now Python may have cleared the planner's modules, and the means to print an error.
    if (!Py_IsInitialized() && !error.matches(PyExc_ValueError)) {
      report_failure(communicator.rank,
                     "Python had ended too far to plan a finaliser's call. Make it from atexit");
    }
    throw;
  }
  std::vector<Range> ranges;
  for (nb::handle choice : choices) {
    Plan& plan = plans_.emplace_back(read_plan(choice[1]));
    communicator.engine().connect(plan);
    ranges.push_back({nb::cast<std::uint64_t>(choice[0]), &plan});
  }
  ranges.at(ranges.size() - 1).up_to = std::numeric_limits<std::uint64_t>::max();
  return tables_.try_emplace(packed, std::move(ranges)).first->second;
}

}  // namespace plait
