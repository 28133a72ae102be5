// The plans that Python has chosen, kept by range of lengths.
#pragma once

#include <memory>
#include <unordered_map>
#include <vector>

#include "bindings/python.h"
#include "engine/engine.h"

namespace plait {

inline const char* name_of(Collective collective) {
  return kCollectiveNames[static_cast<int>(collective)];
}

// All that the choice of a plan depends on, but for the length.
struct PlanKey {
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

// The fields of `PlanKey` in plait/planner/spec.py.
nb::tuple arguments_of(const PlanKey&, nb::handle algorithm);

class Communicator;

class Plans {
 public:
  // On a miss, asks Python.
  const Plan& find(Communicator& communicator, const PlanKey& key, std::uint64_t block_bytes) {
    const std::uint64_t packed =
        std::uint64_t{key.algorithm ? number_of(key.algorithm) : 0} << 32 | key.root << 12 |
        key.element_bytes / 2 << 10 | static_cast<unsigned>(key.precision) << 8 |
        static_cast<unsigned>(key.collective) << 4 | static_cast<unsigned>(key.rounding) << 2 |
        key.in_rank_order << 1 | key.is_alltoallv;
    if (packed != last_packed_ || !last_) [[unlikely]] {
      last_ = &table(communicator, key, packed);
      last_packed_ = packed;
    }
    Range* range = last_->data();
    while (block_bytes > range->up_to) ++range;
    if (!range->plan) [[unlikely]] {
      load(communicator, *range);
    }
    return *range->plan;
  }

  nb::handle algorithms() const { return algorithms_; }  // For the collector.

 private:
  struct Range {
    std::uint64_t up_to;
    nb::object record;  // Python's, which communicators of one shape share.
    // From the range's first call on, so that a plan which never runs takes no memory or peers.
    std::unique_ptr<const Plan> plan;
  };

  std::uint32_t number_of(nb::handle algorithm);
  static void load(Communicator&, Range&);
  std::vector<Range>& table(Communicator&, const PlanKey&, std::uint64_t packed);

  std::unordered_map<std::uint64_t, std::vector<Range>> tables_;
  nb::dict algorithms_;
  std::uint64_t last_packed_ = 0;
  std::vector<Range>* last_ = nullptr;
};

}  // namespace plait
