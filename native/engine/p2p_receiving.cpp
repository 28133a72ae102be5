// The half of P2pEngine that reads its connections, and fills receives.

#include <algorithm>

#include "engine/p2p_engine.h"
#include "engine/p2p_wire.h"
#include "kernels/copy.h"

namespace plait {

namespace {

using namespace p2p;

constexpr unsigned kProbedMessages = 1 << 16;  // From each peer, in one immediate probe.

void note_finding(Request& probe, const Header& message) {
  probe.found = {type_of(message, probe.call.type), message.extent};
}

void fill_whole(Request& request, const std::byte* payload) {
  const Array& output = request.output;
  if (!output.flat) {
    output.scatter(0, output.bytes, payload);
  } else if (output.bytes) {
    copy_bytes(output.data, payload, output.bytes);
  }
  request.transferred = output.bytes;
}

void fill_slice(Request& request, Receiver& in, std::size_t length, std::size_t non_temporal_from) {
  const Array& output = request.output;
  if (length > output.bytes - request.transferred) {
    throw std::runtime_error("rank " + std::to_string(request.peer) + " sent more than it said");
  }
  try {
    if (!output.flat) {
      output.scatter(request.transferred, length, in.payload());
    } else if (output.bytes >= non_temporal_from) {
      in.copy_non_temporal_to(output.data + request.transferred, length);
    } else if (length) {
      in.copy_to(output.data + request.transferred, length);
    }
    in.vouch();
  } catch (const VoidLoan&) {
    return;  // The receive can then never be full, and waits to learn what became of its sender.
  }
  request.transferred += length;
  ++request.moves;
}

std::runtime_error malformed(int sender) {
  return std::runtime_error("rank " + std::to_string(sender) + " sent a malformed message");
}

Request& look_up(std::map<std::uint64_t, Request*>& requests, const Header& header) {
  const auto found = requests.find(header.sequence);
  if (found == requests.end()) throw std::runtime_error("a peer spoke of an unknown message");
  return *found->second;
}

}  // namespace

bool P2pEngine::probe(Request& request) {
  std::optional<UnexpectedMessages::Place> found;
  // The bound keeps a peer that never stops sending other messages from holding this rank here.
  for (unsigned left = kProbedMessages; !(found = unexpected_.find(request)); --left) {
    const bool moved = request.peer < 0 ? advance(true) : serve(request.peer);
    if (!moved || !left) return false;
  }
  request.peer = (*found)->pattern.sender;
  request.tag = (*found)->pattern.tag;
  note_finding(request, (*found)->header);
  return true;
}

Receiver& P2pEngine::incoming(int rank) {
  Receiver*& in = peers_[rank].in;
  if (!in) in = &connections_.receiver(rank, kP2pChannel);
  return *in;
}

bool P2pEngine::take_in(int rank) try {
  Peer& peer = peers_[rank];
  Receiver& in = incoming(rank);
  const Header* header = in.peek();
  if (!header) return place_next(peer);
  if (header->epoch != epoch_) throw std::runtime_error("a message of another communicator came");
  switch (kind_of(*header)) {
    case Kind::credit:
      peer.credit += header->extent;
      break;
    case Kind::refusal:
      peer.has_refused = true;
      break;
    case Kind::farewell:
      peer.last_collective = header->extent;
      break;
    case Kind::cts:
      peer.sending_data.push(look_up(peer.awaiting_cts, *header));
      peer.awaiting_cts.erase(header->sequence);
      break;
    case Kind::data: {
      Request& receive = look_up(peer.filling, *header);
      fill_slice(receive, in, header->length, non_temporal_from_);
      if (receive.transferred < receive.output.bytes) break;
      peer.filling.erase(header->sequence);
      in.release();  // First, since the sender may wait for it and the caller may exit at once.
      finish(receive);
      return true;
    }
    case Kind::eager:
      if (header->extent > kEagerBytes) throw malformed(rank);
      if (header->length == header->extent) [[likely]] {
        arrive(rank, *header, in.payload());
      } else {
        take_eager_slice(rank, in, *header);
      }
      break;
    case Kind::rts:
      arrive(rank, *header, in.payload());
      break;
    default:
      throw malformed(rank);
  }
  in.release();
  return true;
} catch (const LoanDeclined&) {
  return false;  // The slice comes again, staged.
}

// Lets the next slice of a long message land in its array. Returns whether one was waiting.
bool P2pEngine::place_next(Peer& peer) {
  const Header* header = peer.in->unplaced();
  if (!header) return false;
  const Request& receive = look_up(peer.filling, *header);
  const Array& output = receive.output;
  const bool fits = output.flat && header->length <= output.bytes - receive.transferred;
  peer.in->expect(*header, fits ? output.data + receive.transferred : nullptr);
  return true;
}

void P2pEngine::take_eager_slice(int sender, Receiver& in, const Header& slice) {
  Peer& peer = peers_[sender];
  if (!peer.filling_eagerly && peer.unexpected_part.empty()) {
    peer.filling_eagerly = posted_.take({sender, tag_of(slice)});
    if (peer.filling_eagerly) match(*peer.filling_eagerly, sender, slice, nullptr);
  }
  if (Request* receive = peer.filling_eagerly) {
    fill_slice(*receive, in, slice.length, non_temporal_from_);
    if (receive->transferred < receive->output.bytes) return;
    return finish_eager(*std::exchange(peer.filling_eagerly, nullptr));
  }
  std::vector<std::byte>& part = peer.unexpected_part;
  part.insert(part.end(), in.payload(), in.payload() + slice.length);
  if (part.size() > slice.extent) throw malformed(sender);
  if (part.size() < slice.extent) return;
  Header whole = slice;
  whole.length = slice.extent;
  arrive(sender, whole, std::exchange(part, {}).data());
}

void P2pEngine::arrive(int sender, const Header& message, const std::byte* payload) {
  const Pattern pattern{sender, tag_of(message)};
  if (Request* receive = posted_.take(pattern)) return match(*receive, sender, message, payload);
  unexpected_.add({pattern, message, {payload, payload + message.length}});
  if (last_collective_) refuse(sender, message);
  while (Request* probe = probes_.take(pattern)) match(*probe, sender, message, payload);
}

void P2pEngine::fit(Request& receive, int sender, const Header& message) const {
  const ElementType& type = *receive.call.type;
  const std::uint64_t bytes = receive.output.bytes;
  const bool fits =
      receive.grows || (receive.takes_less ? message.extent <= bytes : message.extent == bytes);
  if (!fits || (message.digest & kTypeMask) != type_code(type)) {
    const std::string length = std::to_string(bytes / std::max<std::size_t>(type.bytes, 1));
    throw MessageMismatch{sender, "rank " + std::to_string(sender) + " sent " +
                                      describe_message(message) + " with tag " +
                                      std::to_string(tag_of(message)) + ", but rank " +
                                      std::to_string(connections_.rank) + " expects " +
                                      type.name.text + (receive.grows ? "" : "[" + length + "]")};
  }
  if (receive.grows) {
    receive.output.assign_flat(receive.grown.at_least(message.extent), message.extent);
  } else if (receive.takes_less) {
    receive.output.bytes = message.extent;
  }
}

void P2pEngine::match(Request& receive, int sender, const Header& message,
                      const std::byte* payload) {
  const bool probes = receive.probe != Request::Probe::none;
  probes ? note_finding(receive, message) : fit(receive, sender, message);
  Peer& peer = peers_[sender];
  if (receive.peer < 0) {
    receive.peer = sender;
    --from_anyone_;
    ++peer.requests;
  }
  if (receive.any_tag) receive.tag = tag_of(message);
  if (probes) return finish(receive);
  receive.is_matched = true;
  if (kind_of(message) == Kind::rts) {
    peer.filling.emplace(message.sequence, &receive);
    peer.replies.push_back(header(Kind::cts, message.sequence, 0));
    ++receive.moves;
    return;
  }
  if (message.length < message.extent) return;
  fill_whole(receive, payload);
  finish_eager(receive);
}

void P2pEngine::finish_eager(Request& receive) {
  Peer& peer = peers_[receive.peer];
  ++peer.eager_received;
  if ((peer.owed += receive.output.bytes + kMessageOverhead) >= kCredit / 4) {
    peer.replies.push_back(header(Kind::credit, 0, std::exchange(peer.owed, 0)));
    send_out(receive.peer);  // After this receive, nothing may bring the engine back to this peer.
  }
  finish(receive);
}

}  // namespace plait
