// The instruction sets that the kernels are compiled for. The engine does not need this; it lets
// tests and benchmarks reach the sets that `find_kernel` and `find_codec` pass over.
#pragma once

#include <span>

#include "kernels/copy.h"
#include "kernels/quantization.h"
#include "kernels/reduce.h"

namespace plait {

struct InstructionSet {
  const char* name;
  bool usable;  // On this CPU, under this operating system.
  // These are themselves compiled for the set: only if `usable`.
  Kernel (*select_vector)(DataType, Operator);
  const Codec* (*select_codec)(DataType, Precision);
  Copier copy;
};

// Every set in this build, best first. The last is always usable.
std::span<const InstructionSet> instruction_sets();

// The kernel of a usable set, or null where the type lacks the operator.
Kernel find_kernel(const InstructionSet& set, DataType type, Operator op);

}  // namespace plait
