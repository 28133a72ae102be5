// What ranks tell each other about calls and failures, and how it is spelt on a link.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <variant>

#include "engine/request.h"

namespace plait {

// Asks for a Report on the collective of this number.
struct Probe {
  std::uint64_t subject = 0;
};

struct Report {
  std::uint64_t subject = 0;
  std::uint64_t issued = 0;  // The number of the rank's latest call.
  std::uint64_t digest = 0;
  std::string call;  // Empty if the rank has not made that call, or no longer knows it.
};

using Frame = std::variant<Probe, Report, Failure>;

std::string encode(const Frame&);

// Takes the first frame off `bytes`, if all of it is there. Throws on anything that is not a frame
// for a communicator of `ranks` ranks.
std::optional<Frame> decode(std::string& bytes, int ranks);

}  // namespace plait
