// Asks the CPU what it can run, and keeps a table of the best kernels.
#include <algorithm>

#include "kernels/instruction_sets.h"
#include "kernels/reduce.h"
#include "kernels/select.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif

namespace plait {
namespace {

#if defined(__x86_64__)
// `__builtin_cpu_supports` also checks that the operating system saves the wide registers. Older
// versions of clang do not know F16C by name, so that one is read from CPUID.
bool has_avx2() {
  __builtin_cpu_init();
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  return __builtin_cpu_supports("avx2") && __get_cpuid(1, &eax, &ebx, &ecx, &edx) &&
         (ecx & bit_F16C) != 0;
}

bool has_avx512() {
  return has_avx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
         __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq");
}
#endif

const InstructionSet& best_set() {
  return *std::ranges::find_if(instruction_sets(), &InstructionSet::usable);
}

#if defined(__x86_64__)
// On Ice Lake `rep movsb` beats a loop by up to a fifth while the data is in a near cache, and
// loses by up to a third from 128 KiB. On Zen 3 it is erratic: see copy.h.
constexpr std::size_t kLongestString = 96 * 1024;

bool has_fast_strings() {
  constexpr unsigned kFsrm = 1 << 4;
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  return __get_cpuid_count(0, 0, &eax, &ebx, &ecx, &edx) && ebx == signature_INTEL_ebx &&
         __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) && (edx & kFsrm) != 0;
}

void copy_string(std::byte* target, const std::byte* source, std::size_t bytes) {
  asm volatile("rep movsb" : "+D"(target), "+S"(source), "+c"(bytes) : : "memory");
}

void copy_string_if_short(std::byte* target, const std::byte* source, std::size_t bytes) {
  static const Copier loop = best_set().copy;
  (bytes > kLongestString ? loop : copy_string)(target, source, bytes);
}
#endif

constexpr std::size_t kTypes = static_cast<std::size_t>(DataType::opaque) + 1;
constexpr std::size_t kOperators = static_cast<std::size_t>(Operator::bxor) + 1;

struct Table {
  explicit Table(const InstructionSet& set) {
    for (std::size_t type = 0; type < kTypes; ++type) {
      for (std::size_t op = 0; op < kOperators; ++op) {
        kernels[type][op] =
            find_kernel(set, static_cast<DataType>(type), static_cast<Operator>(op));
      }
    }
  }

  Kernel kernels[kTypes][kOperators];
};

}  // namespace

std::span<const InstructionSet> instruction_sets() {
  static const InstructionSet sets[] = {
#if defined(__x86_64__)
      {"avx512", has_avx512(), kernels::select_avx512, kernels::select_avx512,
       kernels::copy_avx512},
      {"avx2", has_avx2(), kernels::select_avx2, kernels::select_avx2, kernels::copy_avx2},
#endif
#if defined(__aarch64__)
      {"neon", true, kernels::select_baseline, kernels::select_baseline, kernels::copy_baseline},
#else
      {"baseline", true, kernels::select_baseline, kernels::select_baseline,
       kernels::copy_baseline},
#endif
  };
  return sets;
}

Kernel find_kernel(const InstructionSet& set, DataType type, Operator op) {
  const Kernel kernel = set.select_vector(type, op);
  return kernel ? kernel : kernels::select_scalar(type, op);
}

Kernel find_kernel(DataType type, Operator op) {
  static const Table table(best_set());
  const auto row = static_cast<std::size_t>(type);
  const auto column = static_cast<std::size_t>(op);
  return row < kTypes && column < kOperators ? table.kernels[row][column] : nullptr;
}

const Codec* find_codec(DataType type, Precision precision) {
  static const auto select = best_set().select_codec;
  return precision == Precision::exact ? nullptr : select(type, precision);
}

const Codec* find_widening_codec(DataType type) {
  static const auto select = best_set().select_codec;
  return select(type, Precision::exact);
}

// From Zen 5 on, `rep movsb` does so at any length and alignment. It fills a staging buffer twice
// as fast as a loop between cores that share a cache, and four times as fast between others.
bool copies_without_fetching() {
#if defined(__x86_64__)
  static const bool does = [] {
    constexpr unsigned kZen5 = 0x1a;
    unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
    return __get_cpuid_count(0, 0, &eax, &ebx, &ecx, &edx) && ebx == signature_AMD_ebx &&
           __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (eax >> 8 & 0xf) + (eax >> 20 & 0xff) >= kZen5;
  }();
  return does;
#else
  return false;
#endif
}

Copier find_copier() {
#if defined(__x86_64__)
  static const Copier copier = copies_without_fetching() ? copy_string
                               : has_fast_strings()      ? copy_string_if_short
                                                         : best_set().copy;
#else
  static const Copier copier = best_set().copy;
#endif
  return copier;
}

const char* instruction_set() { return best_set().name; }

}  // namespace plait
