#include "engine/p2p_engine.h"

#include <algorithm>

#include "engine/p2p_wire.h"

namespace plait {

namespace {

using namespace p2p;

bool is_unmatched(const Request& request) {
  return request.kind == Request::Kind::receive && !request.is_matched;
}

}  // namespace

P2pEngine::P2pEngine(Connections& connections, const Settings& settings, Finish finish)
    : connections_(connections),
      epoch_(settings.epoch),
      // A rank that receives long messages mostly sends as many, which take their share of the
      // cache.
      non_temporal_from_(settings.non_temporal_from / 2),
      finish_(std::move(finish)),
      buffer_bytes_(connections.buffer_bytes),
      peers_(connections.size()) {
  for (Peer& peer : peers_) peer.credit = kCredit;
}

P2pEngine::Kind P2pEngine::kind_of(const Header& header) {
  return static_cast<Kind>(header.digest >> 61);
}

Header P2pEngine::header(Kind kind, std::uint64_t number, std::uint64_t extent) const {
  return {static_cast<std::uint64_t>(kind) << 61, number, extent, 0, epoch_, {}, 0};
}

void P2pEngine::start(Request& request) {
  requests_.add(request);
  ++(request.peer < 0 ? from_anyone_ : peers_[request.peer].requests);
  if (request.kind == Request::Kind::send) {
    request.sequence = ++sends_;
    ++peers_[request.peer].sends;
    peers_[request.peer].unsent.push(request);
    return;
  }
  const bool probes = request.probe != Request::Probe::none;
  const std::optional<UnexpectedMessages::Place> found = unexpected_.find(request);
  if (!found) return (probes ? probes_ : posted_).add(request);
  const UnexpectedMessages::Message& message = **found;
  match(request, message.pattern.sender, message.header, message.payload.data());
  if (!probes) unexpected_.remove(*found);
}

bool P2pEngine::serve(int rank) {
  const bool took = take_in(rank);
  return send_out(rank) || took;
}

bool P2pEngine::advance(bool all_peers) {
  bool moved = false;
  for (int rank = 0; rank < connections_.size(); ++rank) {
    if (all_peers || from_anyone_ || peers_[rank].requests) moved |= serve(rank);
  }
  return moved;
}

void P2pEngine::leave(std::uint64_t issued) {
  last_collective_ = issued;
  for (int rank = 0; rank < connections_.size(); ++rank) {
    peers_[rank].owes_farewell = rank != connections_.rank;
  }
  for (const auto& message : unexpected_) refuse(message.pattern.sender, message.header);
}

bool P2pEngine::is_filling() const {
  return std::ranges::any_of(
      peers_, [](const Peer& peer) { return peer.filling_eagerly || !peer.filling.empty(); });
}

std::optional<std::vector<Request*>> P2pEngine::linger() {
  const auto is_send = [](const Request* request) { return request->kind == Request::Kind::send; };
  const auto is_busy = [&](const Request* request) {
    return is_send(request) && (request->transferred || !request->in_background);
  };
  if (is_filling() || std::ranges::any_of(requests_, is_busy) ||
      std::ranges::none_of(requests_, is_send)) {
    return std::nullopt;
  }
  for (Request* request : requests_) {
    if (is_send(request) && !request->input_copy.data()) request->copy_input();
  }
  std::vector<Request*> receives = posted_.take_all();
  std::ranges::copy(probes_.take_all(), std::back_inserter(receives));
  for (Request* receive : receives) {
    --(receive->peer < 0 ? from_anyone_ : peers_[receive->peer].requests);
    requests_.remove(*receive);
  }
  return receives;
}

std::string P2pEngine::first_unreceived(int peer) const {
  for (const auto& message : unexpected_) {
    if (message.pattern.sender != peer || kind_of(message.header) != Kind::eager) continue;
    return describe_message(message.header) + " with tag " + std::to_string(message.pattern.tag);
  }
  return {};
}

void P2pEngine::refuse(int sender, const Header& message) {
  if (kind_of(message) != Kind::rts) return;
  peers_[sender].replies.push_back(header(Kind::refusal, message.sequence, 0));
}

std::vector<int> P2pEngine::departed_peers(const Request* collective) const {
  std::vector<int> ranks;
  for (int rank = 0; rank < connections_.size(); ++rank) {
    const Peer& peer = peers_[rank];
    const auto waits_for_it = [&](const Request* request) {
      return is_unmatched(*request) && request->peer == rank && request->wanted;
    };
    if (peer.has_refused ||
        (peer.last_collective && ((collective && collective->sequence > *peer.last_collective) ||
                                  std::ranges::any_of(requests_, waits_for_it)))) {
      ranks.push_back(rank);
    }
  }
  return ranks;
}

void P2pEngine::finish(Request& request) {
  --peers_[request.peer].requests;
  peers_[request.peer].sends -= request.kind == Request::Kind::send;
  ++finished_;
  requests_.remove(request);
  if (request.sequel && request.sequel->prepare(request)) [[unlikely]] {
    request.is_matched = request.any_tag = false;
    request.transferred = 0;
    ++request.moves;
    return start(request);
  }
  finish_(request);
}

std::vector<Request*> P2pEngine::abandon() {
  const RequestList requests = std::exchange(requests_, {});
  std::vector<Request*> all;
  std::ranges::copy(requests, std::back_inserter(all));
  return all;
}

void P2pEngine::find_blockers(std::vector<Endpoint*>& blockers) const {
  if (requests_.empty()) return;
  std::vector<std::size_t> unwanted(peers_.size());
  for (const Request* request : requests_) {
    if (is_unmatched(*request) && request->peer >= 0 && !request->wanted) ++unwanted[request->peer];
  }
  for (std::size_t rank = 0; rank < peers_.size(); ++rank) {
    const Peer& peer = peers_[rank];
    if (peer.requests == unwanted[rank]) continue;
    if (!peer.lent.empty()) {
      if (!peer.out->returned(peer.lent.front()->loan)) blockers.push_back(peer.out);
    } else if (peer.unsent.empty() && peer.sending_data.empty() && peer.flushing.empty()) {
      if (peer.in && !peer.in->peek()) blockers.push_back(peer.in);
    } else if (peer.out && !(peer.out->ready(Protocol::simple) && peer.out->flushed())) {
      blockers.push_back(peer.out);
    }
  }
}

void P2pEngine::find_receivers(std::vector<Endpoint*>& ends) {
  for (int rank = 0; rank < connections_.size(); ++rank) ends.push_back(&incoming(rank));
}

}  // namespace plait
