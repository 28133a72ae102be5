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
  auto& end = senders_[{peer, channel}];
  if (!end) end = make_sender(peer, channel);
  return *end;
}

Receiver& Connections::receiver(int peer, unsigned channel) {
  std::lock_guard lock(mutex_);
  auto& end = receivers_[{peer, channel}];
  if (!end) end = make_receiver(peer, channel);
  return *end;
}

std::unique_ptr<Sender> Connections::make_sender(int peer, unsigned channel) {
  const PeerEndpoint& endpoint = endpoints_.at(peer);
  if (endpoint.segment) return shm_sender(rank, peer, channel, own(), *endpoint.segment);
  switch (endpoint.network) {
    case NetworkTransport::fabric:
      return fabric_->sender(peer, channel, backlog);
    case NetworkTransport::tcp:
      return tcp_sender(rank, peer, channel, connector, pipes_, backlog);
  }
  throw std::logic_error("a transport without a sender");
}

std::unique_ptr<Receiver> Connections::make_receiver(int peer, unsigned channel) {
  const PeerEndpoint& endpoint = endpoints_.at(peer);
  if (endpoint.segment) return shm_receiver(open_sender(peer, channel), *endpoint.segment);
  switch (endpoint.network) {
    case NetworkTransport::fabric:
      return fabric_->receiver(peer, channel);
    case NetworkTransport::tcp:
      return tcp_receiver(rank, peer, channel, connector, own().layout.buffer_bytes);
  }
  throw std::logic_error("a transport without a receiver");
}

std::optional<std::uint64_t> Connections::issued_by(int peer) const {
  if (!shares_memory(peer)) return std::nullopt;
  return endpoints_[peer].segment->status().issued.load(std::memory_order_relaxed);
}

void Connections::note_departure(int peer) {
  if (endpoints_[peer].network == NetworkTransport::fabric) fabric_->forget(peer);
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
