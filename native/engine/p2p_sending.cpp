// The half of P2pEngine that writes to its connections.

#include <algorithm>

#include "engine/p2p_engine.h"
#include "engine/p2p_wire.h"

namespace plait {

namespace {

using namespace p2p;

constexpr std::uint64_t kLlBytes = 256;  // Up to here, a payload lies beside its header.

// A staged message is cut into about so many slices, so that both ranks copy at the same time.
constexpr std::uint64_t kStagedSlices = 8, kShortestSlice = 16 * 1024;

// Ranks that exchange messages both copy anyway, and gain from slices only for their caches' sake.
constexpr std::uint64_t kShortestExchangedSlice = 128 * 1024;

}  // namespace

Header P2pEngine::envelope(Kind kind, const Request& send) const {
  Header result = header(kind, send.sequence, send.input.bytes);
  result.digest |= send.tag << kTypeBits | type_code(*send.call.type);
  return result;
}

bool P2pEngine::send_out(int rank) {
  Peer& peer = peers_[rank];
  bool moved = false;
  // A farewell follows the last message, so that a receive which it finds unmatched stays so.
  if (peer.owes_farewell && peer.unsent.empty()) {
    peer.replies.push_back(header(Kind::farewell, 0, *last_collective_));
    peer.owes_farewell = false;
  }
  if (!peer.replies.empty() || !peer.unsent.empty() || !peer.sending_data.empty()) {
    if (!peer.out) peer.out = &connections_.sender(rank, kP2pChannel);
    for (; !peer.unsent.empty() && peer.out->ready(Protocol::simple); moved = true) {
      Request& send = *peer.unsent.pop();
      if (send.input.bytes <= std::min(kEagerBytes, buffer_bytes_) &&
          send.input.bytes + kMessageOverhead <= peer.credit) {
        ++peer.eager_sent;
        peer.credit -= send.input.bytes + kMessageOverhead;
        post(peer, envelope(Kind::eager, send), send, send.input.bytes);
      } else {
        peer.out->post(Protocol::simple, envelope(Kind::rts, send), nullptr);
        peer.awaiting_cts.emplace(send.sequence, &send);
      }
    }
    // After the RTS, which a peer must see before a CTS sets it copying. Or else two ranks that
    // exchange messages would take turns.
    for (; !peer.replies.empty() && peer.out->ready(Protocol::ll); moved = true) {
      peer.out->post(Protocol::ll, peer.replies.front(), nullptr);
      peer.replies.pop_front();
    }
    if (!peer.sending_data.empty() && peer.out->ready(Protocol::simple)) {
      Request& send = *peer.sending_data.pop();
      post_data(rank, send);
      // Long messages take turns, a buffer each.
      if (send.transferred < send.input.bytes) peer.sending_data.push(send);
      moved = true;
    }
  }
  if (!peer.flushing.empty() && peer.out->flushed()) {
    while (!peer.flushing.empty()) {
      Request& send = *peer.flushing.back();
      peer.flushing.pop_back();
      finish(send);
    }
    moved = true;
  }
  for (; !peer.lent.empty() && peer.out->returned(peer.lent.front()->loan); moved = true) {
    finish(*peer.lent.pop());
  }
  return moved;
}

std::uint64_t P2pEngine::staged_slice_bytes(const Peer& peer, const Request& send) {
  return std::max(send.input.bytes / kStagedSlices & -4096,
                  peer.is_expected() ? kShortestExchangedSlice : kShortestSlice);
}

void P2pEngine::post_data(int rank, Request& send) {
  Peer& peer = peers_[rank];
  const Array& input = send.input;
  const bool lends =
      input.flat && rank != connections_.rank && peer.out->lends_in_place(input.shared);
  std::uint64_t length = std::min(buffer_bytes_, input.bytes - send.transferred);
  // Several slices share a buffer, unless this rank has work to do between them: packing the next,
  // or reading one of the peer's, whose lines it can then write while they are in its cache.
  if (!lends && connections_.shares_memory(rank) && (!input.flat || peer.is_expected())) {
    length = std::min(length, staged_slice_bytes(peer, send));
  }
  post(peer, envelope(Kind::data, send), send, length, lends);
}

void P2pEngine::post(Peer& peer, Header header, Request& send, std::uint32_t length, bool lends) {
  const Array& input = send.input;
  header.length = length;
  const std::byte* payload = input.data + send.transferred;
  if (!input.flat) {
    input.gather(send.transferred, length, packed_.at_least(length));
    payload = packed_.data();
  }
  if (lends) {
    const std::uint64_t shared = input.shared ? input.shared + send.transferred : 0;
    // A short last slice is staged, and the loan before it is then the one to wait for.
    const Ticket ticket = peer.out->lend(header, {payload, true, false, shared, 0});
    if (ticket.message) send.loan = ticket;
  } else if (kind_of(header) == Kind::data && input.flat) {
    peer.out->post_held(header, payload, staged_slice_bytes(peer, send));
  } else if (length <= kLlBytes) {
    peer.out->post(Protocol::ll, header, payload);
  } else {
    peer.out->post_sliced(header, payload, staged_slice_bytes(peer, send));
  }
  ++send.moves;
  if ((send.transferred += length) < input.bytes) return;
  send.loan.message ? peer.lent.push(send) : peer.flushing.push_back(&send);
}

}  // namespace plait
