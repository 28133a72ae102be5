// The fabric's envelopes, from a port that needs no libfabric.

#include <list>

#include "tests/long/fuzz/input.h"
#include "transport/fabric/flow.h"

namespace plait::testing {

namespace {

constexpr int kRanks = 3;
constexpr std::size_t kPacketBytes = sizeof(Envelope) + 256;

// It frees each packet that it is given back, so that a later use is reported.
class Port final : public FabricPort {
 public:
  std::string name() const override { return {}; }
  std::uint64_t resolve(const std::string&) override { return 0; }
  Sleep prepare_sleep() override { return Sleep::briefly; }
  std::size_t packet_bytes() const override { return kPacketBytes; }
  int descriptor() const override { return -1; }

  Packet& take() override {
    auto& [packet, memory] = packets_.emplace_back();
    packet.data = memory.at_least(kPacketBytes);
    std::memset(packet.data, 0, kPacketBytes);
    return packet;
  }

  void give_back(Packet& packet) override {
    const auto is_it = [&](const auto& each) { return &each.first == &packet; };
    check(packets_.remove_if(is_it) == 1, "a packet is given back once");
  }

  Verdict send(Packet& packet, std::uint64_t) override {
    if (verdict == Verdict::accepted) coming.push_back({&packet, true, false});
    return verdict;
  }

  std::span<const Completion> progress() override { return come_ = std::exchange(coming, {}); }

  Verdict verdict = Verdict::accepted;
  std::vector<Completion> coming;

 private:
  std::list<std::pair<Packet, Buffer>> packets_;
  std::vector<Completion> come_;
};

void deliver(Input& input, Port& port, const Flow& flow) {
  Packet& packet = port.take();
  Envelope& envelope = envelope_of(packet);
  if (input.below(2)) {
    packet.length = input.piece().copy(reinterpret_cast<char*>(packet.data), kPacketBytes);
  } else {
    envelope = {};
    envelope.rank = input.below(kRanks);
    envelope.channel = input.below(2);
    if (!input.below(2)) envelope.kind = static_cast<PacketKind>(input.below(7));
    envelope.number = input.below(32);
    envelope.released = input.below(32);
    envelope.context = input.below(3);
    if (!input.below(8)) envelope.channel = kHelloChannel;
    packet.length = sizeof envelope + (envelope.header.length = input.below(256));
    if (envelope.kind != PacketKind::message) {
      const std::size_t usual[] = {offsetof(Envelope, header), sizeof envelope,
                                   sizeof envelope + sizeof(Invitation)};
      packet.length = usual[input.below(3)];
      envelope.header.length *= 2;
    }
  }
  if (input.below(4) && envelope.rank < kRanks)
    envelope.proof = flow.peer(envelope.rank).proof_from;
  port.coming.push_back({&packet, false, false});
}

}  // namespace

void fuzz_packets(Input& input, World&) {
  Flow flow(std::make_unique<Port>(), 0, kRanks, kKey);
  Port& port = static_cast<Port&>(flow.port());
  std::atomic<std::uint64_t> armed = 0;
  const Descriptor no_eventfd;
  Doorbell doorbell(armed, no_eventfd);
  for (int turn = 0; input && turn < 128; ++turn) {
    const unsigned choice = input.below(16);
    const int peer = 1 + choice % 2;
    Duplex& duplex = *flow.open({peer, 0, {0, kFirstContext}, {peer, kFirstContext}, doorbell});
    if (choice < 6) {
      deliver(input, port, flow);
    } else if (choice < 10) {
      const Packet* packet = duplex.next();
      if (!packet) continue;
      const Envelope& envelope = envelope_of(*packet);
      check(envelope.proof == flow.peer(duplex.peer).proof_from, "a message is from its peer");
      check(envelope.number == duplex.released, "messages come in order");
      const std::size_t length = sizeof envelope + envelope.header.length;
      if (envelope.kind == PacketKind::rts) {
        check(length <= kPacketBytes, "a requested payload fits its packet");
        flow.answer(duplex, PacketKind::decline);
        continue;
      }
      check(length == packet->length, "a payload is all there");
      flow.release(duplex);
    } else if (choice < 13) {
      if (duplex.has_room()) flow.send(duplex, port.take(), {});
    } else if (choice == 13) {
      flow.send_hello(duplex.peer);
    } else if (choice == 14) {
      port.verdict = static_cast<FabricPort::Verdict>(input.below(3));
    } else {
      flow.forget(duplex.peer);
    }
    flow.progress();
    flow.count_stalls(1s);
    const bool outstanding = flow.retrying() || !port.coming.empty();
    check(flow.has_outstanding() == outstanding, "every completion is counted");
    check(outstanding || !flow.is_cut(duplex.peer, 0s), "a peer that has all is not cut");
    check(duplex.sent - duplex.acknowledged <= kWindow,
          "nothing is acknowledged before it is sent");
  }
}

}  // namespace plait::testing
