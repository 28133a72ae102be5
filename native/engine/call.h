// What a caller asked for, as far as all ranks must agree on it.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "engine/plan.h"
#include "kernels/reduce.h"

namespace plait {

constexpr std::uint64_t mix(std::uint64_t digest, std::uint64_t value) {
  digest = (digest ^ value) * 0x9e3779b97f4a7c15;
  return digest ^ (digest >> 29);
}

constexpr std::uint64_t digest_of(std::string_view text) {
  std::uint64_t digest = text.size();
  for (unsigned char letter : text) digest = mix(digest, letter);
  return digest;
}

// Names and element types are never freed, so records and other threads can point at them.
struct Name {
  constexpr Name(const char* text) : text(text), digest(digest_of(text)) {}

  const char* text;
  std::uint64_t digest;
};

struct ElementType {
  Name name;
  DataType arithmetic;
  std::size_t bytes;
};

// That of a message which holds a pickled object. No array has it.
inline constexpr ElementType kObjectType{"object", DataType::opaque, 1};

// For every type but the opaque ones.
const ElementType& element_type(DataType);

struct Call {
  static constexpr int kShownAxes = 6;

  std::uint64_t digest = 0;
  const Name* name = nullptr;
  const ElementType* type = nullptr;  // Null where the name says it all.
  const Plan* plan = nullptr;         // Null for a call that was refused.
  std::uint64_t counts = 0;           // A digest of the counts that all ranks share.
  int root = -1;
  std::int8_t op = -1;
  std::uint8_t axes = 0;
  bool follows_gpu = false;        // For a barrier: `counts` is a digest of the GPU's calls so far.
  std::int64_t shape[kShownAxes];  // Negative for a number of rows that differs between ranks.
};

// The call as its maker wrote it, then a tab, then how it runs.
std::string describe(const Call&);

}  // namespace plait
