#include "tests/long/sanitizers/script.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <iomanip>

namespace plait::testing {

namespace {

// Fields are in the order of plait/compiler/plan.py.
class Reader {
 public:
  explicit Reader(const char* path) : file_(path) {}

  void operator()(auto&... fields) { (read(fields), ...); }
  bool at_end() { return file_ && (file_ >> std::ws).eof(); }

 private:
  template <typename T>
    requires std::is_scalar_v<T>
  void read(T& value) {
    std::uint64_t number;
    check(static_cast<bool>(file_ >> number), "the script has a number here");
    value = static_cast<T>(number);
  }

  void read(std::string& text) { file_ >> std::quoted(text); }

  template <typename T>
  void read(std::vector<T>& items) {
    std::size_t count;
    read(count);
    items.resize(count);
    for (T& item : items) read(item);
  }

  void read(std::pair<std::uint32_t, std::uint32_t>& pair) {
    std::size_t two;
    (*this)(two, pair.first, pair.second);
  }

  template <typename T>
  void read(std::optional<T>& value) {
    if (!skip_none()) read(value.emplace(T{}));
  }

  void read(Operand& operand) {
    (*this)(operand.where, operand.index, operand.channel, operand.quantized);
  }
  void read(Dependency& other) { (*this)(other.lane, other.step, other.lag); }

  void read(Step& step) {
    (*this)(step.action, step.side, step.block, step.part, step.divisor, step.loan);
    (*this)(step.sources, step.targets, step.after, step.stable, step.quantizes, step.chunks);
  }

  void read(Plan& plan) {
    int rank;
    (*this)(plan.name, rank, plan.digest, plan.protocol, plan.parts, plan.slice_bytes);
    (*this)(plan.input_blocks, plan.output_blocks, plan.scratch_chunks, plan.loans);
    (*this)(plan.reduces, plan.rounds_once, plan.reads_output, plan.is_alltoallv);
    (*this)(plan.overlay, plan.lanes);
    if (!skip_none()) read(*(plan.closing_barrier = std::make_unique<Plan>()));
    (*this)(plan.precision, plan.widens);
    if (!skip_none()) read(*(plan.opening = std::make_unique<Plan>()));
    (*this)(plan.cell_bytes, plan.is_elementwise, plan.threads);
    for (const std::vector<Step>& lane : plan.lanes) {
      for (const Step& step : lane) {
        const std::uint32_t operands = step.sources.size() + step.targets.size();
        plan.widest_step = std::max(plan.widest_step, operands);
      }
    }
  }

  void read(Exercise& each) { (*this)(each.plan, each.inputs, each.outputs, each.contributors); }

  bool skip_none() { return (file_ >> std::ws).peek() == '-' && file_.ignore(); }

  std::ifstream file_;
};

}  // namespace

Script read_script(const char* path) {
  Script script;
  Reader read(path);
  read(script.buffer_bytes, script.hosts, script.exercises);
  check(read.at_end(), "the script ends here");
  return script;
}

void check(bool holds, const std::string& claim, std::source_location where) {
  if (holds) return;
  std::fprintf(stderr, "%s:%u: false: %s\n", where.file_name(), where.line(), claim.c_str());
  std::abort();
}

}  // namespace plait::testing
