#include "transport/wiring.h"

#include "transport/shm.h"

namespace plait {

Wiring::Wiring(int rank, std::vector<Route> routes, Descriptor listener)
    : rank(rank),
      listener(std::move(listener), routes.at(rank).address.key),
      routes_(std::move(routes)) {}

Sender& Wiring::sender(int peer, unsigned channel) {
  std::lock_guard lock(mutex_);
  const Route& route = routes_.at(peer);
  auto& end = senders_[{peer, channel}];
  if (!end) {
    end = route.segment ? shm_sender(rank, peer, channel, *route.segment)
                        : tcp_sender(rank, peer, channel, route.address, backlog);
  }
  return *end;
}

Receiver& Wiring::receiver(int peer, unsigned channel) {
  std::lock_guard lock(mutex_);
  const Route& route = routes_.at(peer);
  auto& end = receivers_[{peer, channel}];
  if (!end) {
    end = route.segment ? shm_receiver(peer, channel, own(), *route.segment)
                        : tcp_receiver(peer, channel, listener, own().layout.buffer_bytes);
  }
  return *end;
}

bool Wiring::flush() {
  bool moved = false;
  for (Sender* sender : backlog) moved |= sender->flush();
  std::erase_if(backlog, [](const Sender* sender) { return sender->flushed(); });
  return moved;
}

}  // namespace plait
