// Connections through an inbox in the receiver's segment.
#pragma once

#include <memory>

#include "transport/segment.h"
#include "transport/transport.h"

namespace plait {

std::unique_ptr<Sender> shm_sender(int rank, int peer, unsigned channel, Segment& theirs);
std::unique_ptr<Receiver> shm_receiver(int peer, unsigned channel, Segment& own, Segment& theirs);

}  // namespace plait
