// Connections through a FIFO in the sender's segment.
#pragma once

#include <memory>

#include "transport/shm/staging.h"

namespace plait {

// The two ends for one peer and channel share their Staging.
std::unique_ptr<Sender> shm_sender(Staging&, Arena&, Footprint&);
std::unique_ptr<Receiver> shm_receiver(Staging&, Footprint&);

}  // namespace plait
