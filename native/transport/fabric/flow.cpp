#include "transport/fabric/flow.h"

#include <cstring>
#include <utility>

namespace plait {

namespace {

constexpr std::size_t kBareLength = offsetof(Envelope, header);

// A peer accepts connections one at a time, and every rank of the job may be ahead in its queue.
// This is an estimate for making a queue pair and posting its receives, with a wide margin.
constexpr Duration kAcceptTime = 20ms;

std::size_t length_of(const Envelope& envelope) {
  switch (envelope.kind) {
    case PacketKind::message:
      return sizeof envelope + envelope.header.length;
    case PacketKind::rts:
      return sizeof envelope;
    case PacketKind::invitation:
      return sizeof envelope + sizeof(Invitation);
    default:
      return kBareLength;
  }
}

}  // namespace

Flow::Flow(std::unique_ptr<FabricPort> port, int rank, int ranks, const Key& key)
    : port_(std::move(port)), rank_(rank), peers_(ranks) {
  const auto proof = [&](std::uint64_t from, std::uint64_t to) {
    return prove(key, from << 32 | to);
  };
  for (int peer = 0; peer < ranks; ++peer) {
    peers_[peer].proof_to = proof(rank, peer);
    peers_[peer].proof_from = proof(peer, rank);
  }
}

bool Flow::has_closed(std::uint64_t context) const {
  return contexts_ ? contexts_->has_closed(context) : context != kFirstContext.number;
}

const std::shared_ptr<Duplex>& Flow::duplex(const Place& place) {
  std::shared_ptr<Duplex>& found = duplexes_[place];
  if (!found) found = std::make_shared<Duplex>(Duplex{std::get<1>(place), std::get<2>(place)});
  return found;
}

std::shared_ptr<Duplex> Flow::open(const Route& route) {
  const int peer = route.theirs.process;
  const std::uint64_t context = route.own.context.number;
  if (has_closed(context)) return std::make_shared<Duplex>(Duplex{peer, route.channel});
  const std::shared_ptr<Duplex>& found = duplex({context, peer, route.channel});
  found->their_context = route.theirs.context.number;
  found->doorbell = &route.doorbell;
  by_their_context_[{found->their_context, peer, route.channel}] = found.get();
  return found;
}

void Flow::close(std::uint64_t context) {
  const auto first = duplexes_.lower_bound({context, 0, 0});
  const auto last = duplexes_.lower_bound({context + 1, 0, 0});
  for (auto each = first; each != last; ++each) {
    Duplex& duplex = *each->second;
    by_their_context_.erase({duplex.their_context, duplex.peer, duplex.channel});
    duplex.outgoing = {};
    duplex.incoming = {};  // First, since a payload may be landing in one of the packets.
    for (Packet*& packet : duplex.arrived) {
      if (packet) port_->give_back(*std::exchange(packet, nullptr));
    }
  }
  duplexes_.erase(first, last);
}

void Flow::set_broken(Peer& peer) {
  if (!std::exchange(peer.broken, true) && contexts_) contexts_->ring_all();
}

void Flow::meet(int peer, const std::string& name) {
  peers_.at(peer).address = port_->resolve(name);
}

// It is as long as a packet can be. A provider sends long ones by another protocol than short ones,
// and a network with the wrong MTU drops only those.
void Flow::send_hello(int peer) {
  enqueue(peer, kHelloChannel, port_->take(), port_->packet_bytes());
}

void Flow::forget(int rank) {
  Peer& peer = peers_.at(rank);
  peer.gone = true;
  drain(peer);
  std::erase(held_up_, rank);
  in_flight_ -= std::exchange(peer.in_flight, 0);  // They may never complete.
  peer.end_stall();
}

void Flow::send(Duplex& duplex, Packet& packet, const Header& header, PacketKind kind) {
  envelope_of(packet).header = header;
  dispatch(duplex, packet, kind, duplex.sent++);
}

// The sender of a bulk payload is told at once, since it may be waiting for just that.
void Flow::release(Duplex& duplex) {
  port_->give_back(*std::exchange(duplex.arrived[duplex.released++ % kWindow], nullptr));
  if (std::exchange(duplex.incoming.landing, nullptr) ||
      duplex.released - duplex.told >= kWindow / 2) {
    dispatch(duplex, port_->take(), PacketKind::releases, 0);
  }
}

void Flow::answer(Duplex& duplex, PacketKind kind) {
  if (kind == PacketKind::decline) {
    port_->give_back(*std::exchange(duplex.arrived[duplex.released % kWindow], nullptr));
  }
  dispatch(duplex, port_->take(), kind, duplex.released);
}

void Flow::send_again(Duplex& duplex, Packet& packet, const Header& header, std::uint32_t number) {
  envelope_of(packet).header = header;
  dispatch(duplex, packet, PacketKind::message, number);
}

void Flow::invite(Duplex& duplex, const Invitation& invitation) {
  Packet& packet = port_->take();
  std::memcpy(payload_of(packet), &invitation, sizeof invitation);
  dispatch(duplex, packet, PacketKind::invitation, 0);
}

void Flow::dispatch(Duplex& duplex, Packet& packet, PacketKind kind, std::uint32_t number) {
  envelope_of(packet).kind = kind;
  envelope_of(packet).number = number;
  const std::size_t length = length_of(envelope_of(packet));
  duplex.travelling += length > kBareLength;
  envelope_of(packet).context = duplex.their_context;
  envelope_of(packet).released = duplex.told = duplex.released;
  enqueue(duplex.peer, duplex.channel, packet, length);
}

void Flow::enqueue(int rank, unsigned channel, Packet& packet, std::size_t length) {
  Peer& peer = peers_.at(rank);
  Envelope& envelope = envelope_of(packet);
  envelope.proof = peer.proof_to;
  envelope.rank = rank_;
  envelope.channel = channel;
  packet.length = length;
  packet.peer = rank;
  packet.channel = channel;
  if (!peer.has_outstanding()) peer.end_stall();
  peer.waiting.push_back(&packet);
  if (peer.waiting.size() == 1 && !drain(peer)) held_up_.push_back(rank);
}

// Returns whether nothing is left waiting.
bool Flow::drain(Peer& peer) {
  for (; !peer.waiting.empty(); peer.waiting.pop_front()) {
    Packet& packet = *peer.waiting.front();
    const FabricPort::Verdict verdict =
        peer.gone || peer.broken ? FabricPort::Verdict::refused : port_->send(packet, peer.address);
    if (verdict == FabricPort::Verdict::busy) return false;
    if (verdict == FabricPort::Verdict::refused) {
      sent(packet, true);
    } else {
      if (peer.in_flight++ == 0) peer.end_stall();
      ++in_flight_;
    }
  }
  return true;
}

bool Flow::progress() {
  const std::span<const Completion> completions = port_->progress();
  for (const auto& [packet, was_sent, failed] : completions) {
    if (was_sent) {
      Peer& peer = peers_[packet->peer];
      if (!peer.gone) --peer.in_flight, --in_flight_;
      peer.connected |= !failed;
      sent(*packet, failed);
    } else if (!admit(*packet)) {
      port_->give_back(*packet);
    }
  }
  const std::size_t freed = std::erase_if(held_up_, [&](int rank) { return drain(peers_[rank]); });
  return freed || !completions.empty();
}

void Flow::count_stalls(Duration elapsed) {
  for (Peer& peer : peers_) {
    if (std::exchange(peer.progressed, false)) continue;
    // Sends to other peers may fill the provider's queue. Then a refusal says nothing of this one.
    if (peer.in_flight || (!peer.waiting.empty() && !in_flight_)) peer.stalled += elapsed;
  }
}

// Providers need not report this: rxm answers FI_EAGAIN for as long as it cannot connect, and drops
// a long send without a completion if its connection ends. A peer that is merely busy is not cut,
// since its attendant takes packets whatever its program does.
bool Flow::is_cut(int rank, Duration span) const {
  const Peer& peer = peers_.at(rank);
  const Duration allowance = peer.connected ? 0ms : kAcceptTime * std::ssize(peers_);
  return peer.stalled > span + allowance;
}

// A message that failed stays counted as travelling, so that its call cannot end as if all were
// well.
void Flow::sent(Packet& packet, bool failed) {
  peers_[packet.peer].end_stall();
  if (failed) {
    set_broken(peers_[packet.peer]);
  } else if (packet.length > kBareLength && packet.channel != kHelloChannel) {
    const Place place{envelope_of(packet).context, packet.peer, packet.channel};
    if (const auto found = by_their_context_.find(place); found != by_their_context_.end()) {
      --found->second->travelling;
      found->second->doorbell->ring();
    }
  }
  port_->give_back(packet);
}

// Returns whether a connection has kept the packet.
bool Flow::admit(Packet& packet) {
  const Envelope& envelope = envelope_of(packet);
  if (packet.length < kBareLength || envelope.rank >= peers_.size() ||
      envelope.proof != peers_[envelope.rank].proof_from || envelope.channel > kHelloChannel) {
    return false;
  }
  Peer& peer = peers_[envelope.rank];
  if (envelope.channel == kHelloChannel) {
    peer.heard |= packet.length == port_->packet_bytes();
    return false;
  }
  if (has_closed(envelope.context)) return false;
  Duplex& from = *duplex({envelope.context, envelope.rank, envelope.channel});
  if (from.doorbell) from.doorbell->ring();
  // A count outside this range has been overtaken by a later one.
  if (envelope.released - from.acknowledged <= from.sent - from.acknowledged) {
    from.acknowledged = envelope.released;
  }
  if (!is_sound(packet, from)) {
    set_broken(peer);
  } else if (envelope.kind == PacketKind::message || envelope.kind == PacketKind::rts) {
    from.arrived[envelope.number % kWindow] = &packet;
    return true;
  } else if (envelope.kind == PacketKind::invitation) {
    std::memcpy(&from.incoming.invitation.emplace(), payload_of(packet), sizeof(Invitation));
  } else if (envelope.kind != PacketKind::releases) {
    from.outgoing.answer = {envelope.kind, envelope.number};
  }
  return false;
}

bool Flow::is_sound(const Packet& packet, const Duplex& from) const {
  const Envelope& envelope = envelope_of(packet);
  if (envelope.kind > PacketKind::invitation || packet.length != length_of(envelope)) return false;
  if (envelope.kind != PacketKind::message && envelope.kind != PacketKind::rts) return true;
  // The payload of an RTS must fit its packet too.
  return sizeof envelope + envelope.header.length <= port_->packet_bytes() &&
         envelope.number - from.released < kWindow && !from.arrived[envelope.number % kWindow];
}

}  // namespace plait
