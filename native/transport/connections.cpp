#include "transport/connections.h"

#include "transport/fabric/fabric.h"
#include "transport/shm/shm.h"
#include "transport/tcp/tcp.h"

namespace plait {

namespace {

std::vector<Address> addresses(const std::vector<PeerEndpoint>& endpoints) {
  std::vector<Address> found;
  for (const PeerEndpoint& endpoint : endpoints) found.push_back(endpoint.address);
  return found;
}

}  // namespace

Connections::Connections(int rank, std::vector<PeerEndpoint> endpoints, const Key& key,
                         std::vector<Descriptor> listeners, std::shared_ptr<Fabric> fabric)
    : rank(rank),
      connector(rank, key, addresses(endpoints), std::move(listeners)),
      endpoints_(std::move(endpoints)),
      fabric_(std::move(fabric)),
      declines_(own().status().declines) {}

Sender& Connections::sender(int peer, unsigned channel) {
  std::lock_guard lock(mutex_);
  return open_sender(peer, channel);
}

Sender& Connections::open_sender(int peer, unsigned channel) {
  const PeerEndpoint& endpoint = endpoints_.at(peer);
  auto& end = senders_[{peer, channel}];
  if (!end) {
    end = endpoint.segment       ? shm_sender(rank, peer, channel, own(), *endpoint.segment)
          : endpoint.over_fabric ? fabric_->sender(peer, channel, backlog)
                                 : tcp_sender(rank, peer, channel, connector, pipes_, backlog);
  }
  return *end;
}

Receiver& Connections::receiver(int peer, unsigned channel) {
  std::lock_guard lock(mutex_);
  const PeerEndpoint& endpoint = endpoints_.at(peer);
  auto& end = receivers_[{peer, channel}];
  if (!end) {
    end = endpoint.segment ? shm_receiver(open_sender(peer, channel), *endpoint.segment)
          : endpoint.over_fabric
              ? fabric_->receiver(peer, channel)
              : tcp_receiver(rank, peer, channel, connector, own().layout.buffer_bytes);
  }
  return *end;
}

std::optional<std::uint64_t> Connections::issued_by(int peer) const {
  if (!shares_memory(peer)) return std::nullopt;
  return endpoints_[peer].segment->status().issued.load(std::memory_order_relaxed);
}

void Connections::note_departure(int peer) {
  if (endpoints_[peer].over_fabric) fabric_->forget(peer);
}

bool Connections::restage_all() {
  declines_seen_ = declines_.load(std::memory_order_acquire);
  std::lock_guard lock(mutex_);
  bool moved = false;
  for (const auto& [connection, sender] : senders_) {
    if (sender) moved |= sender->restage();  // Null if it could not be opened.
  }
  return moved;
}

bool Connections::flush() {
  bool moved = false;
  for (Sender* sender : backlog) moved |= sender->flush();
  std::erase_if(backlog, [](const Sender* sender) { return sender->flushed(); });
  return moved;
}

}  // namespace plait
