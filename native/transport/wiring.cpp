#include "transport/wiring.h"

#include "transport/fabric/fabric.h"
#include "transport/shm/shm.h"
#include "transport/tcp/tcp.h"

namespace plait {

namespace {

std::vector<Address> addresses(const std::vector<Route>& routes) {
  std::vector<Address> found;
  for (const Route& route : routes) found.push_back(route.address);
  return found;
}

}  // namespace

Wiring::Wiring(int rank, std::vector<Route> routes, const Key& key,
               std::vector<Descriptor> listeners, std::shared_ptr<Fabric> fabric)
    : rank(rank),
      switchboard(rank, key, addresses(routes), std::move(listeners)),
      routes_(std::move(routes)),
      fabric_(std::move(fabric)),
      declines_(own().status().declines) {}

Sender& Wiring::sender(int peer, unsigned channel) {
  std::lock_guard lock(mutex_);
  return open_sender(peer, channel);
}

Sender& Wiring::open_sender(int peer, unsigned channel) {
  const Route& route = routes_.at(peer);
  auto& end = senders_[{peer, channel}];
  if (!end) {
    end = route.segment       ? shm_sender(rank, peer, channel, own(), *route.segment)
          : route.over_fabric ? fabric_->sender(peer, channel, backlog)
                              : tcp_sender(rank, peer, channel, switchboard, pipes_, backlog);
  }
  return *end;
}

Receiver& Wiring::receiver(int peer, unsigned channel) {
  std::lock_guard lock(mutex_);
  const Route& route = routes_.at(peer);
  auto& end = receivers_[{peer, channel}];
  if (!end) {
    end = route.segment ? shm_receiver(open_sender(peer, channel), *route.segment)
          : route.over_fabric
              ? fabric_->receiver(peer, channel)
              : tcp_receiver(rank, peer, channel, switchboard, own().layout.buffer_bytes);
  }
  return *end;
}

std::optional<std::uint64_t> Wiring::issued_by(int peer) const {
  if (!shares_memory(peer)) return std::nullopt;
  return routes_[peer].segment->status().issued.load(std::memory_order_relaxed);
}

void Wiring::note_departure(int peer) {
  if (routes_[peer].over_fabric) fabric_->forget(peer);
}

bool Wiring::restage_all() {
  declines_seen_ = declines_.load(std::memory_order_acquire);
  std::lock_guard lock(mutex_);
  bool moved = false;
  for (const auto& [connection, sender] : senders_) {
    if (sender) moved |= sender->restage();  // Null if it could not be opened.
  }
  return moved;
}

bool Wiring::flush() {
  bool moved = false;
  for (Sender* sender : backlog) moved |= sender->flush();
  std::erase_if(backlog, [](const Sender* sender) { return sender->flushed(); });
  return moved;
}

}  // namespace plait
