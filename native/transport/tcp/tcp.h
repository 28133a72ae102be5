// Connections over TCP. The kernel reads from the caller's array, and writes to it where it can.
#pragma once

#include <memory>

#include "transport/tcp/connector.h"
#include "transport/tcp/splicer.h"
#include "transport/transport.h"

namespace plait {

std::unique_ptr<Sender> tcp_sender(int rank, int peer, unsigned channel, TcpConnector&, Pipes&,
                                   Backlog&);
std::unique_ptr<Receiver> tcp_receiver(int rank, int peer, unsigned channel, TcpConnector&,
                                       std::size_t longest_message);

}  // namespace plait
