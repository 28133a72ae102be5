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
  step.chunks = field("chunks");
  return step;
}

// `Numbers` in plait/compiler/plan.py: one for each step of a sweep, or one for them all.
class Numbers {
 public:
  Numbers(nb::handle record, const char* name) {
    const nb::object value = record.attr(name);
    if (PyLong_Check(value.ptr())) {
      all_ = nb::cast<std::uint32_t>(value);
    } else {
      for (nb::handle number : value) each_.push_back(nb::cast<std::uint32_t>(number));
    }
  }

  bool is_single() const { return each_.empty(); }
  std::uint32_t operator[](std::size_t step) const { return is_single() ? all_ : each_.at(step); }

 private:
  std::uint32_t all_ = 0;
  std::vector<std::uint32_t> each_;
};

// Calls `add` with each step of a sweep, and the operand that it has.
void read_swept_operand(nb::handle record, const std::vector<Step*>& steps, auto add) {
  const Fields field{record};
  const Numbers codes(record, "codes");
  const std::uint32_t channel = field("channel");
  const bool quantized = field("quantized");
  for (std::size_t i = 0; i < steps.size(); ++i) {
    const auto where = static_cast<Where>(codes[i] & ((1 << kWhereBits) - 1));
    add(*steps[i], Operand{where, codes[i] >> kWhereBits, channel, quantized});
  }
}

// As `BoundSweep.at` in plait/compiler/plan.py.
void read_sweep(nb::handle record, std::vector<std::vector<Step>>& lanes) {
  const Fields field{record};
  const Numbers lane(record, "lane"), position(record, "position");
  const Numbers block(record, "block"), part(record, "part");
  Step model{Action::move, field("side"), 0, 0, field("divisor"), 0, {}, {}, {}};
  model.quantizes = field("quantizes");
  std::vector<Step*> steps(nb::cast<std::size_t>(record.attr("steps")));
  for (std::size_t i = 0; i < steps.size(); ++i) {
    Step& step = lanes.at(lane[i]).at(position[i]) = model;
    step.block = block[i];
    step.part = part[i];
    steps[i] = &step;
  }
  for (nb::handle source : record.attr("sources")) {
    read_swept_operand(source, steps, [](Step& step, Operand own) { step.sources.push_back(own); });
  }
  for (nb::handle target : record.attr("targets")) {
    read_swept_operand(target, steps, [](Step& step, Operand own) { step.targets.push_back(own); });
  }
  if (const nb::object stable = record.attr("stable"); !stable.is_none()) {
    read_swept_operand(stable, steps, [](Step& step, Operand own) { step.stable = own; });
  }
  for (nb::handle other : record.attr("after")) {
    const Fields dependency{other};
    const std::uint32_t theirs = dependency("lane"), lag = dependency("lag");
    const Numbers awaited(other, "steps");
    const std::size_t first = dependency("waiter");
    for (std::size_t i = first; i < (awaited.is_single() ? first + 1 : steps.size()); ++i) {
      steps.at(i)->after.push_back({theirs, awaited[i], lag});
    }
  }
}

std::vector<std::vector<Step>> read_lanes(nb::handle record) {
  std::vector<std::vector<Step>> lanes;
  if (nb::hasattr(record, "sweeps")) {
    for (nb::handle length : record.attr("lengths")) {
      lanes.emplace_back(nb::cast<std::size_t>(length));
    }
    for (nb::handle sweep : record.attr("sweeps")) read_sweep(sweep, lanes);
    return lanes;
  }
  for (nb::handle lane : record) {
    std::vector<Step>& steps = lanes.emplace_back();
    for (nb::handle step : lane) steps.push_back(read_step(step));
  }
  return lanes;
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
            read_lanes(record.attr("lanes"))};
  for (const std::vector<Step>& lane : plan.lanes) {
    for (const Step& step : lane) {
      const std::uint32_t operands = step.sources.size() + step.targets.size();
      plan.widest_step = std::max(plan.widest_step, operands);
    }
  }
  if (!record.attr("closing_barrier").is_none()) {
    plan.closing_barrier = std::make_unique<Plan>(read_plan(record.attr("closing_barrier")));
  }
  if (!record.attr("opening").is_none()) {
    plan.opening = std::make_unique<Plan>(read_plan(record.attr("opening")));
    plan.cell_bytes = field("cell_bytes");
  }
  plan.precision = field("precision");
  plan.widens = field("widens");
  plan.is_elementwise = field("is_elementwise");
  plan.threads = field("threads");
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

void Plans::load(Communicator& communicator, Range& range) {
  auto plan = std::make_unique<Plan>(read_plan(range.record));
  communicator.engine().connect(*plan);
  range.plan = std::move(plan);
}

std::vector<Plans::Range>& Plans::table(Communicator& communicator, const PlanKey& key,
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
    ranges.push_back({nb::cast<std::uint64_t>(choice[0]), choice[1], nullptr});
  }
  ranges.at(ranges.size() - 1).up_to = std::numeric_limits<std::uint64_t>::max();
  return tables_.try_emplace(packed, std::move(ranges)).first->second;
}

}  // namespace plait
