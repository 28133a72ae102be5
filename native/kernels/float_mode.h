// Shields the kernels from the calling thread's floating-point mode. Frameworks, and libraries
// built with fast-math, make some threads flush subnormals to zero. Without this, a result's bits
// would depend on which rank computed it, and on which of its threads.
#pragma once

#include <cstdint>

#include "kernels/reduce.h"

namespace plait::kernels {
namespace {

// The memory clobbers keep a kernel's loads and stores, and so its arithmetic, between two writes.
#if defined(__x86_64__)
using FloatMode = std::uint32_t;
constexpr FloatMode kDefaultMode = 0x1f80;  // MXCSR: round to nearest, no traps, no flushing.
constexpr FloatMode kStatusFlags = 0x3f;

inline FloatMode float_mode() { return __builtin_ia32_stmxcsr(); }
inline void set_float_mode(FloatMode mode) { asm volatile("ldmxcsr %0" : : "m"(mode) : "memory"); }
#elif defined(__aarch64__)
using FloatMode = std::uint64_t;
constexpr FloatMode kDefaultMode = 0;  // FPCR, with the same meaning.
constexpr FloatMode kStatusFlags = 0;

inline FloatMode float_mode() {
  FloatMode mode;
  asm volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
inline void set_float_mode(FloatMode mode) {
  asm volatile("msr fpcr, %0" : : "r"(mode) : "memory");
}
#else
// Other architectures compute in the caller's mode.
using FloatMode = std::uint32_t;
constexpr FloatMode kDefaultMode = 0;
constexpr FloatMode kStatusFlags = 0;

inline FloatMode float_mode() { return kDefaultMode; }
inline void set_float_mode(FloatMode) {}
#endif

template <class Arguments>
[[gnu::noinline]] void switch_mode_and_run(void (*kernel)(const Arguments&),
                                           const Arguments& arguments) {
  const FloatMode callers = float_mode();
  set_float_mode(kDefaultMode);
  kernel(arguments);
  set_float_mode(callers);
}

// Reading MXCSR takes about 5 ns on AMD EPYC, half of a short call. A trial addition would reveal
// rounding and flushing sooner, but not unmasked traps, and could itself spring one.
template <class Arguments, void (*Run)(const Arguments&)>
void run_in_default_mode(const Arguments& arguments) {
  if ((float_mode() & ~kStatusFlags) == kDefaultMode) return Run(arguments);
  switch_mode_and_run(Run, arguments);
}

template <Kernel Run>
constexpr Kernel in_default_mode = run_in_default_mode<Operands, Run>;

// On x86-64 a long double is computed by the x87, which has a mode of its own.
template <Kernel Run>
void in_default_long_mode(const Operands& operands) {
#if defined(__x86_64__)
  const std::uint16_t standard = 0x37f;  // Round to nearest, 64-bit mantissa, no traps.
  std::uint16_t callers;
  asm volatile("fnstcw %0" : "=m"(callers));
  if (callers == standard) return Run(operands);
  asm volatile("fldcw %0" : : "m"(standard) : "memory");
  Run(operands);
  // A status flag left set would trap as soon as the caller's mode unmasked it.
  asm volatile("fnclex; fldcw %0" : : "m"(callers) : "memory");
#else
  in_default_mode<Run>(operands);
#endif
}

}  // namespace
}  // namespace plait::kernels
