// What a communicator's engine is told when it starts.
#pragma once

#include <cstddef>
#include <cstdint>

#include "control/settings.h"
#include "system/clock.h"

namespace plait {

class Workers;

struct Settings {
  Duration timeout;
  bool oversubscribed;  // Ranks outnumber cores.
  std::uint16_t epoch;
  std::uint64_t first_sequence;
  ControlSettings control = {};
  std::size_t non_temporal_from = SIZE_MAX;  // An output this long gets non-temporal stores.
  Workers* workers = nullptr;                // Its pool's.
};

}  // namespace plait
