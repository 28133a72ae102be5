// What the senders and receivers of point-to-point messages must agree on.
#pragma once

#include <string>

#include "engine/request.h"

namespace plait::p2p {

inline constexpr std::uint64_t kEagerBytes = 64 * 1024;  // Unless a buffer is shorter.
inline constexpr std::uint64_t kCredit = 256 * 1024;     // For each peer.
// Charged to the credit, beside the payload.
inline constexpr std::uint64_t kMessageOverhead = 128;

// In place of a call's digest, a header has 3 bits of kind, 33 of tag and 28 of element type.
inline constexpr unsigned kTypeBits = 28;
inline constexpr std::uint64_t kTypeMask = (1 << kTypeBits) - 1;

inline std::uint64_t tag_of(const Header& header) {
  return header.digest >> kTypeBits & (2 * kFirstOwnTag - 1);
}

inline std::uint64_t type_code(const ElementType& type) {
  return (type.name.digest << 5 | static_cast<unsigned>(type.arithmetic)) & kTypeMask;
}

// Null for a type without arithmetic, unless that is the `expected` one.
inline const ElementType* type_of(const Header& header, const ElementType* expected = nullptr) {
  if (expected && (header.digest & kTypeMask) == type_code(*expected)) return expected;
  const auto arithmetic = static_cast<DataType>(header.digest & 31);
  return arithmetic < DataType::opaque ? &element_type(arithmetic) : nullptr;
}

inline std::string describe_message(const Header& header) {
  const ElementType* type = type_of(header, &kObjectType);
  if (type == &kObjectType) return "an object";
  if (!type) return std::to_string(header.extent) + " bytes";
  return type->name.text + ("[" + std::to_string(header.extent / type->bytes) + "]");
}

}  // namespace plait::p2p
