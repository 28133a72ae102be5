#include "bindings/labelled.h"

#include <unordered_map>

namespace plait {

const Name& label_of(const Name& method, bool is_scalar, int op, int root) {
  static auto& known = *new std::unordered_map<std::uint64_t, const Name*>;  // Guarded by the GIL.
  const Name*& label = known[mix(method.digest, (root + 1ull) << 8 | (op + 1) << 1 | is_scalar)];
  if (label) [[likely]] {
    return *label;
  }
  std::string details = is_scalar ? ", scalar" : "";
  if (op >= 0) details += std::string(", ") + kOperatorNames[op];
  if (root >= 0) details += ", root " + std::to_string(root);
  label = &intern(method.text + (details.empty() ? "" : "(" + details.substr(2) + ")"));
  return *label;
}

}  // namespace plait
