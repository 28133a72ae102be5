#include "transport/fabric/bulk.h"

#include <algorithm>
#include <cstring>

namespace plait {

namespace {

using State = BulkConnection::State;

// A decline costs a round trip, and what caused it tends to last. So this many long payloads then
// go as packets. For a connection that is not made, the number doubles with each failure: the
// first may only mean that the receiver came late to its call.
constexpr unsigned kAfterDecline = 64, kMostDoublings = 6;

// Freed memory stays pinned for up to about twice this.
constexpr Duration kSweepInterval = 500ms;

BulkPort::Notify ringing(const Duplex& duplex) {
  return [doorbell = duplex.doorbell] { doorbell->ring(); };
}

}  // namespace

bool Bulk::request(Flow& flow, Duplex& duplex, const Header& header, const std::byte* payload) {
  Duplex::Outgoing& out = duplex.outgoing;
  if (header.length < min_payload_) return false;
  if (out.to_skip) return --out.to_skip, false;
  if (!out.connection) invite(flow, duplex);
  const State state = out.connection->state();
  if (state == State::failed && out.held.empty()) {
    out.connection.reset();
    out.to_skip = kAfterDecline << std::min(out.failures++, kMostDoublings);
  }
  if (state == State::connecting || state == State::failed) return false;
  Region region = cache_.find(payload, header.length);
  if (!region) return false;
  out.held.push_back({duplex.sent, header, payload, std::move(region)});
  flow.send(duplex, flow.port().take(), header, PacketKind::rts);
  return true;
}

void Bulk::invite(Flow& flow, Duplex& duplex) {
  Invitation invitation;
  duplex.outgoing.connection = port_->invite(invitation, ringing(duplex));
  flow.invite(duplex, invitation);
}

void Bulk::advance_sends(Flow& flow, Duplex& duplex) {
  Duplex::Outgoing& out = duplex.outgoing;
  for (; !out.held.empty(); out.held.pop_front()) {
    Duplex::Held& first = out.held.front();
    const bool is_idle = out.connection->state() == State::idle;
    if (first.is_sent) {
      // A receiver that has its payload may close its end before the device has acknowledged it.
      if (is_idle || duplex.was_released(first.number)) continue;
      return;
    }
    if (!out.answer || out.answer->number != first.number) return;
    if (out.answer->kind == PacketKind::cts) {
      if (!is_idle) return;
      out.answer.reset();
      first.is_sent = true;
      return out.connection->send(first.payload, first.header.length, std::move(first.region));
    }
    out.answer.reset();
    out.to_skip = kAfterDecline;
    Packet& packet = flow.port().take();
    std::memcpy(payload_of(packet), first.payload, first.header.length);
    flow.send_again(duplex, packet, first.header, first.number);
  }
}

// A sender invites again only once it has given up its connection.
void Bulk::accept_invitation(Duplex& duplex) {
  Duplex::Incoming& in = duplex.incoming;
  if (!in.invitation || in.landing) return;
  in.connection = port_->connect(*std::exchange(in.invitation, {}), ringing(duplex));
}

const std::byte* Bulk::receive(Flow& flow, Duplex& duplex, std::byte* target) {
  Duplex::Incoming& in = duplex.incoming;
  const State state = in.connection ? in.connection->state() : State::failed;
  if (in.landing) return state == State::idle ? in.landing : nullptr;
  if (state == State::connecting) return nullptr;  // The sender's end has connected already.

  const Packet& packet = *duplex.next();
  const std::size_t length = envelope_of(packet).header.length;
  for (std::byte* place : {target, payload_of(packet)}) {
    Region region = place && state == State::idle ? cache_.find(place, length) : nullptr;
    if (!region) continue;
    in.connection->receive(in.landing = place, length, std::move(region));
    flow.answer(duplex, PacketKind::cts);
    return nullptr;
  }
  flow.answer(duplex, PacketKind::decline);
  return nullptr;
}

bool Bulk::progress() {
  if (!cache_.empty()) {
    if (const Time now = Clock::now(); now >= next_sweep_) {
      next_sweep_ = now + kSweepInterval;
      cache_.sweep();
    }
  }
  return port_->progress();
}

Duration Bulk::longest_sleep() const { return cache_.empty() ? Duration::max() : kSweepInterval; }

}  // namespace plait
