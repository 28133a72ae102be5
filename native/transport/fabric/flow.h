// Ordered, bounded connections between members of a job, made of a port's unordered packets.
//
// A connection has a window of messages that its receiver has not released. So what a rank holds
// for its peers is bounded, in its own packets and in the provider's queue of unexpected ones.
#pragma once

#include <array>
#include <deque>
#include <list>
#include <map>
#include <optional>

#include "transport/context.h"
#include "transport/fabric/bulk_port.h"
#include "transport/proof.h"
#include "transport/transport.h"

namespace plait {

// A receiver tells of its releases at least every half window. So a sender can count on room for
// five messages, where the verifier needs two. A power of two, since the counts wrap round.
inline constexpr std::uint32_t kWindow = 8;

// A packet on this channel is a hello, and belongs to no connection.
inline constexpr unsigned kHelloChannel = kP2pChannel + 1;

// bulk.h says how the last four are used.
enum class PacketKind : std::uint16_t { message, releases, rts, cts, decline, invitation };

// The start of a packet. Releases, a CTS and a decline end before `header`.
struct Envelope {
  std::uint64_t proof;  // That a member sent it, and to this rank.
  std::uint32_t rank;
  std::uint16_t channel;
  PacketKind kind;
  std::uint32_t number;    // Of this message on its connection, or of the one answered.
  std::uint32_t released;  // Messages of the opposite connection.
  std::uint64_t context;   // The receiver's.
  alignas(32) Header header;
};
static_assert(sizeof(Envelope) == 64, "the payload starts on a cache line");
static_assert(kHelloChannel <= UINT16_MAX);

inline Envelope& envelope_of(const Packet& packet) {
  return *reinterpret_cast<Envelope*>(packet.data);
}

inline std::byte* payload_of(const Packet& packet) { return packet.data + sizeof(Envelope); }

// One context's two connections with one peer on one channel.
struct Duplex {
  // A message that has been requested, and whose payload may still be read.
  struct Held {
    std::uint32_t number;
    Header header;
    const std::byte* payload;
    Region region;
    bool is_sent = false;
  };

  struct Answer {
    PacketKind kind;
    std::uint32_t number;
  };

  struct Outgoing {
    std::unique_ptr<BulkConnection> connection;
    std::list<Held> held;
    std::optional<Answer> answer;  // The next cannot come before this one has been acted on.
    unsigned to_skip = 0;
    unsigned failures = 0;  // Connections that were not made.

    bool has_failed() const { return !held.empty() && connection->has_failed(); }
  };

  struct Incoming {
    std::optional<Invitation> invitation;
    std::unique_ptr<BulkConnection> connection;
    std::byte* landing = nullptr;  // Where the next message's payload goes, after a CTS.

    bool has_failed() const { return landing && connection->has_failed(); }
  };

  int peer;  // Its rank in the pool.
  unsigned channel;
  // These two are set once the context has an end here. Packets may come before that.
  std::uint64_t their_context = 0;
  Doorbell* doorbell = nullptr;
  std::uint32_t sent = 0, acknowledged = 0;
  std::uint32_t travelling = 0;  // Messages that still depend on this process.
  std::uint32_t released = 0, told = 0;
  std::array<Packet*, kWindow> arrived{};  // By number.
  Outgoing outgoing{};
  Incoming incoming{};

  bool has_room() const { return sent - acknowledged < kWindow && travelling < kWindow; }
  bool was_released(std::uint32_t number) const { return sent - number > sent - acknowledged; }
  Packet* next() const { return arrived[released % kWindow]; }
};

// One thread at a time may use it.
class Flow {
 public:
  struct Peer {
    std::uint64_t address = 0;
    std::uint64_t proof_to = 0, proof_from = 0;
    bool heard = false;   // Its hello has come, and in full.
    bool broken = false;  // A send has failed, or it has sent nonsense.
    bool gone = false;
    std::deque<Packet*> waiting;  // For the provider to accept them, as while it connects.
    std::size_t in_flight = 0;    // Packets that the provider has accepted and not completed.
    bool connected = false;       // A packet has reached it.
    Duration stalled{};           // For how long packets for it have made no progress.
    bool progressed = false;      // Since the last call of `count_stalls`.

    bool has_outstanding() const { return in_flight || !waiting.empty(); }
    void end_stall() { stalled = {}, progressed = true; }
  };

  Flow(std::unique_ptr<FabricPort> port, int rank, int ranks, const Key&);

  FabricPort& port() const { return *port_; }
  const Peer& peer(int rank) const { return peers_.at(rank); }

  // Says which contexts take packets. Until then, and with null, only the first does.
  void serve(const OpenContexts* contexts) { contexts_ = contexts; }

  // After `close`, a duplex gets nothing more, and must not be used to send or release. Its bulk
  // connections are closed, so the arrays that it has used are their owner's again.
  std::shared_ptr<Duplex> open(const Route&);
  void close(std::uint64_t context);

  void meet(int peer, const std::string& name);
  void send_hello(int peer);
  void forget(int peer);

  // The duplex has room. The packet holds the payload, unless it is an RTS.
  void send(Duplex&, Packet&, const Header&, PacketKind = PacketKind::message);
  void release(Duplex&);

  // For the next packet, an RTS. A decline drops it, and `send_again` then fills its place.
  void answer(Duplex&, PacketKind);
  void send_again(Duplex&, Packet&, const Header&, std::uint32_t number);

  void invite(Duplex&, const Invitation&);

  // Returns whether anything has changed.
  bool progress();

  // Whether something needs another try, which no descriptor will announce.
  bool retrying() const { return !held_up_.empty(); }

  // Whether any packet has yet to reach a peer that is still there.
  bool has_outstanding() const { return in_flight_ || retrying(); }

  // To be called now and then while packets are outstanding, with the time since the last call.
  void count_stalls(Duration elapsed);

  // Whether no packet has got through to the peer for so long, though some have been trying.
  bool is_cut(int peer, Duration) const;

 private:
  using Place = std::tuple<std::uint64_t, int, unsigned>;  // A context, a peer and a channel.

  bool has_closed(std::uint64_t context) const;
  const std::shared_ptr<Duplex>& duplex(const Place&);
  void set_broken(Peer&);
  void dispatch(Duplex&, Packet&, PacketKind, std::uint32_t number);
  void enqueue(int peer, unsigned channel, Packet&, std::size_t length);
  bool drain(Peer&);
  void sent(Packet&, bool failed);
  bool admit(Packet&);
  bool is_sound(const Packet&, const Duplex&) const;

  const std::unique_ptr<FabricPort> port_;
  const int rank_;
  std::vector<Peer> peers_;
  std::vector<int> held_up_;   // The peers with waiting packets.
  std::size_t in_flight_ = 0;  // The sum over all peers.
  const OpenContexts* contexts_ = nullptr;
  std::map<Place, std::shared_ptr<Duplex>> duplexes_;
  std::map<Place, Duplex*> by_their_context_;  // For a packet that has been sent.
};

}  // namespace plait
