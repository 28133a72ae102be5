// What Plait asks of libfabric, in terms that need none of its headers.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

struct fi_info;

namespace plait {

// One provider on one device or interface.
struct Offer {
  std::string provider, device;
  std::string host;  // The numeric IP address that it would listen on, if it has one.
  double speed = 0;  // Bits a second, or zero if the provider does not say.
  std::shared_ptr<fi_info> info;
};

// Those that can carry such a packet, in libfabric's order of preference. The first call loads it,
// and throws if that cannot be done.
std::vector<Offer> find_offers(std::size_t packet_bytes);

// A registered buffer, and the one operation that may be using it.
struct Packet {
  void* context[8];  // The provider's, under FI_CONTEXT and FI_CONTEXT2. It must come first.
  std::byte* data = nullptr;
  void* descriptor = nullptr;
  std::size_t length = 0;
  bool for_sending = false;  // Or else for receiving. It is registered for only one of the two.
  bool posted = false;       // The provider has it.
  int peer = 0;              // These two say whom a send belongs to.
  unsigned channel = 0;
};

struct Completion {
  Packet* packet;  // The caller's, until it is given back.
  bool was_sent;
  bool failed;  // Only sends are reported as failed.
};

// An endpoint that sends packets reliably, in any order, and keeps receives from anyone posted.
// One thread at a time may use it.
class FabricPort {
 public:
  enum class Verdict { accepted, busy, refused };
  enum class Sleep { not_yet, briefly, on_descriptor };  // From the shortest.

  virtual ~FabricPort() = default;

  virtual std::string name() const = 0;
  virtual std::uint64_t resolve(const std::string& name) = 0;

  virtual std::size_t packet_bytes() const = 0;

  // `take` gives a packet for sending. Packets are made on first use, and kept for the next.
  virtual Packet& take() = 0;
  virtual void give_back(Packet&) = 0;

  // It completes once the packet is at the peer, and depends on this process no longer.
  virtual Verdict send(Packet&, std::uint64_t address) = 0;

  // Lets the provider work, which it may do at no other time. The result lasts until the next call.
  virtual std::span<const Completion> progress() = 0;

  // To be asked right before each sleep.
  virtual Sleep prepare_sleep() = 0;
  virtual int descriptor() const = 0;  // Negative if there is none.
};

std::unique_ptr<FabricPort> open_port(const Offer&, int ranks, std::size_t packet_bytes);

}  // namespace plait
