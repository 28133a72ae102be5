// Lets ThreadSanitizer see what ranks do to each other's memory.
//
// It knows memory by its address, so two mappings of one page look unrelated to it, and a read by
// the kernel is none at all. The ranks' library is linked so that those calls come here.
#pragma once

#include <string_view>

#include "tests/long/sanitizers/sites.h"

namespace plait::testing {

// Both must come before any rank starts. They share no lock afterwards.
void map_once(const Script&, const std::vector<Site>&);

// Makes the stores of one kind of flag relaxed: "slot", "consumed" or "nothing".
void weaken(std::string_view flag);

}  // namespace plait::testing
