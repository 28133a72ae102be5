// Connections through an inbox in the receiver's segment.
#pragma once

#include <memory>

#include "transport/shm/segment.h"
#include "transport/transport.h"

namespace plait {

std::unique_ptr<Sender> shm_sender(int rank, int peer, unsigned channel, const Segment& own,
                                   Segment& theirs);

// `back` is the `shm_sender` for the same peer and channel, with which it shares staging buffers.
std::unique_ptr<Receiver> shm_receiver(Sender& back, Segment& theirs);

}  // namespace plait
