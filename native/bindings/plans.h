// The plans that Python has chosen, kept by range of lengths.
#pragma once

#include <list>
#include <optional>
#include <unordered_map>
#include <vector>

#include "bindings/python.h"
#include "engine/engine.h"

namespace plait {

enum class Collective : std::uint8_t {
  all_reduce,
  reduce,
  broadcast,
  all_gather,
  gather,
  reduce_scatter,
  scatter,
  all_to_all,
  custom,
};

// What a call asks of partial sums. plait/planner/choice.py has the same.
enum class Rounding : std::uint8_t { any, seldom, once };

// All that the choice of a plan depends on, but for the length.
struct CallSpec {
  Collective collective;
  int root = 0;
  Rounding rounding = Rounding::any;
  bool is_alltoallv = false;
  bool in_rank_order = false;
  nb::handle algorithm = {};
  // Zero for a call that must be exact. Otherwise `precision` is forced, or else PLAIT_PRECISION's.
  unsigned element_bytes = 0;
  Precision precision = Precision::exact;
};

// For `Planning.constraints` in plait/runtime/planning.py.
nb::tuple arguments_of(const CallSpec&, nb::handle algorithm);

class Plans {
 public:
  // On a miss, asks `communicator._plans`.
  const Plan& find(nb::handle communicator, Engine& engine, const CallSpec& spec,
                   std::uint64_t block_bytes) {
    const std::uint64_t key =
        std::uint64_t{spec.algorithm ? number_of(spec.algorithm) : 0} << 32 | spec.root << 12 |
        spec.element_bytes / 2 << 10 | static_cast<unsigned>(spec.precision) << 8 |
        static_cast<unsigned>(spec.collective) << 4 | static_cast<unsigned>(spec.rounding) << 2 |
        spec.in_rank_order << 1 | spec.is_alltoallv;
    if (key != last_key_ || !last_) [[unlikely]] {
      last_ = &table(communicator, engine, spec, key);
      last_key_ = key;
    }
    const Range* range = last_->data();
    while (block_bytes > range->up_to) ++range;
    return *range->plan;
  }

  // Without these, floats and integers share their plans.
  struct FloatSettings {
    bool reproducible, has_precision;
  };

  FloatSettings settings(nb::handle communicator) {
    if (!settings_) [[unlikely]] {
      read_settings(communicator);
    }
    return *settings_;
  }

  nb::handle algorithms() const { return algorithms_; }  // For the collector.

 private:
  struct Range {
    std::uint64_t up_to;
    const Plan* plan;
  };

  void read_settings(nb::handle communicator);
  std::uint32_t number_of(nb::handle algorithm);
  const std::vector<Range>& table(nb::handle communicator, Engine&, const CallSpec&,
                                  std::uint64_t key);

  std::list<Plan> plans_;
  std::unordered_map<std::uint64_t, std::vector<Range>> tables_;
  nb::dict algorithms_;
  std::optional<FloatSettings> settings_;
  std::uint64_t last_key_ = 0;
  const std::vector<Range>* last_ = nullptr;
};

}  // namespace plait
