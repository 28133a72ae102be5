// What plans.py writes: where the ranks are, and the plans that each of them runs.
#pragma once

#include <source_location>
#include <string>
#include <vector>

#include "engine/plan.h"

namespace plait::testing {

// One rank's plan, and its part of the contract.
struct Exercise {
  Plan plan;
  std::vector<int> inputs, outputs;            // The numbers of its blocks.
  std::vector<std::vector<int>> contributors;  // For each output.
};

struct Script {
  int size() const { return hosts.size(); }

  std::size_t buffer_bytes;
  std::vector<int> hosts;
  std::vector<std::vector<Exercise>> exercises;  // By rank.
};

Script read_script(const char* path);

// Ends the process unless the condition holds.
void check(bool holds, const std::string& claim,
           std::source_location = std::source_location::current());

}  // namespace plait::testing
