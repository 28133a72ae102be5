// The arithmetic of a step: combine several sources element by element, store to several targets.
#pragma once

#include <cstddef>
#include <cstdint>

#include "constants.h"

namespace plait {

enum class DataType : std::uint8_t {
  boolean,
  int8,
  int16,
  int32,
  int64,
  uint8,
  uint16,
  uint32,
  uint64,
  float8_e4m3fn,
  float8_e4m3fnuz,
  float8_e5m2,
  float8_e5m2fnuz,
  bfloat16,
  float16,
  float32,
  float64,
  longdouble,
  complex32,
  complex64,
  complex128,
  clongdouble,
  opaque,  // Moves, but has no arithmetic.
};

// Pointers need no alignment. A target may be exactly one of the sources; no other overlap occurs.
struct Operands {
  const std::byte* const* sources;  // At least two, combined from left to right.
  std::size_t source_count;
  std::byte* const* targets;  // At least one.
  std::size_t target_count;
  std::size_t bytes;      // Of each operand: a multiple of the element size, possibly zero.
  std::uint32_t divisor;  // `avg` divides the sum by this before it rounds. Others ignore it.
};

using Kernel = void (*)(const Operands&);

// The kernel for the best instruction set of this CPU, or null where the type lacks the operator.
// After the first call this is a table look-up.
Kernel find_kernel(DataType type, Operator op);

// The instruction set that `find_kernel` serves: "avx512", "avx2", "neon" or "baseline".
const char* instruction_set();

}  // namespace plait
