// Connections over TCP. The kernel reads from the caller's array, and writes to it where it can.
#pragma once

#include <memory>

#include "transport/tcp/data_sockets.h"

namespace plait {

std::unique_ptr<Sender> tcp_sender(const Route&, DataSockets&, Backlog&, Footprint&);
std::unique_ptr<Receiver> tcp_receiver(const Route&, DataSockets&);

}  // namespace plait
