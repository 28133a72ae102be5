// Moves long payloads from array to array, with no copy.
//
// In place of such a message, its header travels in a request to send (RTS). When the message is
// the receiver's next, the receiver posts a receive on the duplex's bulk connection, and answers
// with a clear to send (CTS). So each send finds its own receive, and a header is checked before
// its payload touches an array.
//
// Nothing waits for a connection or a registration. A sender that lacks one sends a packet. A
// receiver that lacks one declines, and the packet then comes under the number of the RTS.
#pragma once

#include "transport/fabric/flow.h"
#include "transport/fabric/registration_cache.h"

namespace plait {

struct BulkLimits {
  std::size_t min_payload;
  std::size_t max_registered;  // Bytes.
};

// One thread at a time may use it. It must outlive the flow, whose duplexes hold its connections.
class Bulk {
 public:
  Bulk(const Offer& offer, BulkLimits limits)
      : min_payload_(limits.min_payload),
        port_(open_bulk_port(offer)),
        cache_(*port_, limits.max_registered) {}

  // Sends an RTS, or returns false. The payload must stay until it is no longer `held`.
  bool request(Flow&, Duplex&, const Header&, const std::byte* payload);

  // Acts on the receiver's answer, and lets go of what has arrived.
  void advance_sends(Flow&, Duplex&);

  void accept_invitation(Duplex&);

  // For a duplex whose next packet is an RTS. Returns where the payload is, once all of it has
  // come. That is `target` if possible, and else the packet. After a decline the RTS is gone.
  const std::byte* receive(Flow&, Duplex&, std::byte* target);

  // Returns whether anything has changed.
  bool progress();

  BulkPort& port() const { return *port_; }

  // For how long `progress` can wait, as far as the cache is concerned.
  Duration longest_sleep() const;

 private:
  void invite(Flow&, Duplex&);

  const std::size_t min_payload_;
  const std::unique_ptr<BulkPort> port_;
  RegistrationCache cache_;
  Time next_sweep_;
};

}  // namespace plait
