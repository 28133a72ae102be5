#include "transport/connections.h"

#include "transport/fabric/fabric.h"
#include "transport/shm/shm.h"
#include "transport/tcp/tcp.h"

namespace plait {

Connections::Connections(std::unique_ptr<Context> context, int rank, std::vector<Member> ranks,
                         std::size_t buffer_bytes)
    : rank(rank),
      members(std::move(ranks)),
      buffer_bytes(buffer_bytes),
      pool(context->pool),
      status(context->status),
      doorbell(context->doorbell),
      heap(std::make_shared<Heap>(pool.heap_space, rank)),
      context_(std::move(context)),
      declines_seen_(status.declines.load(std::memory_order_relaxed)) {
  for (int peer = 0; peer < size(); ++peer) {
    if (!pool.endpoints.at(members[peer].process).segment) continue;
    segment_of(peer)->count_users(1);
    local_ranks_.push_back(local(peer));
  }
  if (buffer_bytes > (local_ranks_.size() > 1 ? kLongestLoan : kLongestTcpMessage)) {
    throw std::logic_error("a staging buffer is longer than a message may be");
  }
}

Connections::~Connections() {
  stop();
  close();
  pool.arena.retire(context_->id, std::move(local_ranks_));
}

Sender& Connections::sender(int peer, unsigned channel) {
  std::lock_guard lock(mutex_);
  if (const auto found = senders_.find({peer, channel}); found != senders_.end()) {
    return *found->second;
  }
  return *senders_.emplace(Place{peer, channel}, make_sender(peer, channel)).first->second;
}

Receiver& Connections::receiver(int peer, unsigned channel) {
  std::lock_guard lock(mutex_);
  if (const auto found = receivers_.find({peer, channel}); found != receivers_.end()) {
    return *found->second;
  }
  return *receivers_.emplace(Place{peer, channel}, make_receiver(peer, channel)).first->second;
}

Route Connections::route(int peer, unsigned channel) const {
  return {peer, channel, members[rank], members[peer], doorbell};
}

Footprint& Connections::footprint_of(unsigned channel) {
  if (channel != kP2pChannel && channel >= channels_) channels_ = channel + 1;
  return footprints_[channel];
}

Staging& Connections::staging(int peer, unsigned channel) {
  return stagings_
      .try_emplace({peer, channel}, local(rank), local(peer), rank, peer, channel, buffer_bytes)
      .first->second;
}

std::unique_ptr<Sender> Connections::make_sender(int peer, unsigned channel) {
  const PeerEndpoint& endpoint = pool.endpoints[members.at(peer).process];
  Footprint& footprint = footprint_of(channel);
  if (endpoint.segment) return shm_sender(staging(peer, channel), pool.arena, footprint);
  switch (endpoint.network) {
    case NetworkTransport::fabric:
      return pool.fabric->sender(route(peer, channel), backlog);
    case NetworkTransport::tcp:
      return tcp_sender(route(peer, channel), pool.sockets, backlog, footprint);
  }
  throw std::logic_error("a transport without a sender");
}

std::unique_ptr<Receiver> Connections::make_receiver(int peer, unsigned channel) {
  const PeerEndpoint& endpoint = pool.endpoints[members.at(peer).process];
  if (endpoint.segment) return shm_receiver(staging(peer, channel), footprint_of(channel));
  switch (endpoint.network) {
    case NetworkTransport::fabric:
      return pool.fabric->receiver(route(peer, channel));
    case NetworkTransport::tcp:
      return tcp_receiver(route(peer, channel), pool.sockets);
  }
  throw std::logic_error("a transport without a receiver");
}

std::optional<std::uint64_t> Connections::issued_by(int peer) const {
  if (!shares_memory(peer)) return std::nullopt;
  return local(peer).status.issued.load(std::memory_order_relaxed);
}

std::vector<SentCount> Connections::sent_to(int peer) {
  std::lock_guard lock(mutex_);
  std::vector<SentCount> counts;
  for (auto end = senders_.lower_bound({peer, 0}); end != senders_.end(); ++end) {
    if (end->first.first != peer) break;
    if (const std::uint64_t sent = end->second->sent()) counts.push_back({end->first.second, sent});
  }
  return counts;
}

bool Connections::restage_all() {
  declines_seen_ = status.declines.load(std::memory_order_acquire);
  std::lock_guard lock(mutex_);
  bool moved = false;
  for (const auto& [place, sender] : senders_) moved |= sender->restage();
  return moved;
}

bool Connections::flush() {
  bool moved = false;
  for (Sender* sender : backlog) moved |= sender->flush();
  return std::erase_if(backlog, [](const Sender* sender) { return sender->flushed(); }) || moved;
}

void Connections::trim() {
  std::lock_guard lock(mutex_);
  for (const auto& [place, sender] : senders_) sender->trim();
  for (const auto& [place, receiver] : receivers_) receiver->trim();
  for (Footprint& footprint : footprints_) footprint = {};
}

void Connections::stop() {
  std::lock_guard lock(mutex_);
  for (const auto& [place, sender] : senders_) sender->stop();
  for (const auto& [place, receiver] : receivers_) receiver->stop();
  context_->stop();
}

}  // namespace plait
