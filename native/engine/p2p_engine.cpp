#include "engine/p2p_engine.h"

#include <algorithm>

#include "kernels/copy.h"

namespace plait {

namespace {

constexpr std::uint64_t kEagerBytes = 64 * 1024;  // Unless a buffer is shorter.
constexpr std::uint64_t kCredit = 256 * 1024;     // For each peer.
constexpr std::uint64_t kMessageOverhead = 128;   // Charged to the credit, beside the payload.

constexpr std::uint64_t kLlBytes = 1024;       // Up to here, `ll` is the faster protocol.
constexpr unsigned kProbedMessages = 1 << 16;  // From each peer, in one immediate probe.

// A staged message is cut into about so many slices, so that both ranks copy at the same time.
constexpr std::uint64_t kStagedSlices = 8, kShortestSlice = 16 * 1024;

// Ranks that exchange messages both copy anyway, and gain from slices only for their caches' sake.
constexpr std::uint64_t kShortestExchangedSlice = 128 * 1024;

// In place of a call's digest, a header has 3 bits of kind, 33 of tag and 28 of element type.
constexpr unsigned kTypeBits = 28;
constexpr std::uint64_t kTypeMask = (1 << kTypeBits) - 1;

std::uint64_t tag_of(const Header& header) {
  return header.digest >> kTypeBits & (2 * kFirstOwnTag - 1);
}

std::uint64_t type_code(const ElementType& type) {
  return (type.name.digest << 5 | static_cast<unsigned>(type.arithmetic)) & kTypeMask;
}

// Null for a type without arithmetic, unless that is the `expected` one.
const ElementType* type_of(const Header& header, const ElementType* expected = nullptr) {
  if (expected && (header.digest & kTypeMask) == type_code(*expected)) return expected;
  const auto arithmetic = static_cast<DataType>(header.digest & 31);
  return arithmetic < DataType::opaque ? &element_type(arithmetic) : nullptr;
}

std::string describe_message(const Header& header) {
  const ElementType* type = type_of(header, &kObjectType);
  if (type == &kObjectType) return "an object";
  if (!type) return std::to_string(header.extent) + " bytes";
  return type->name.text + ("[" + std::to_string(header.extent / type->bytes) + "]");
}

bool is_unmatched(const Request& request) {
  return request.kind == Request::Kind::receive && !request.is_matched;
}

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

Header P2pEngine::envelope(Kind kind, const Request& send) const {
  Header result = header(kind, send.sequence, send.input.bytes);
  result.digest |= send.tag << kTypeBits | type_code(*send.call.type);
  return result;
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
