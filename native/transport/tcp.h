// Connections over TCP: a socket for each direction, which the sender opens for its first message.
#pragma once

#include <memory>
#include <string>

#include "transport/listener.h"
#include "transport/transport.h"

namespace plait {

struct Address {
  std::string host;  // Numeric.
  int port = 0;
  Key key{};
};

std::unique_ptr<Sender> tcp_sender(int rank, int peer, unsigned channel, const Address&, Backlog&);
std::unique_ptr<Receiver> tcp_receiver(int peer, unsigned channel, Listener&,
                                       std::size_t longest_message);

}  // namespace plait
