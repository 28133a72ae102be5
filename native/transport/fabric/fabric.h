// Connections through libfabric: one endpoint for each pool, shared by all its peers and
// communicators.
//
// A provider works only while it is called, even to accept a connection or to acknowledge a
// message. The progress engine calls it whenever it looks at an end. The rest of the time, an
// attendant thread does, so that no sender has to wait for this rank's next call.
#pragma once

#include <atomic>
#include <exception>
#include <mutex>

#include "system/clock.h"
#include "system/process.h"
#include "transport/fabric/bulk.h"

namespace plait {

class Fabric {
 public:
  static std::vector<Offer> offers(std::size_t longest_message);

  // In a forked child, the last owner leaves it untouched.
  static std::shared_ptr<Fabric> open(const Offer&, int rank, int ranks, const Key&,
                                      std::size_t longest_message);

  // For start-up, before any end is made. Throws the reason if long payloads must be copied.
  void open_bulk(const Offer&, BulkLimits);

  // For start-up. A hello shows the peer that this rank can reach it with a whole packet.
  std::string name();
  void meet(int peer, const std::string& name);
  void send_hello(int peer);
  bool has_heard(int peer);

  // The peer has left, or is reached in another way. Any thread may say so.
  void forget(int peer);

  // See Flow.
  void serve(const OpenContexts*);
  void close(std::uint64_t context);

  // The ends must not outlive this.
  std::unique_ptr<Sender> sender(const Route&, Backlog&);
  std::unique_ptr<Receiver> receiver(const Route&);

 private:
  friend class FabricSender;
  friend class FabricReceiver;

  Fabric(std::unique_ptr<FabricPort>, int rank, int ranks, const Key&, std::size_t longest_message);
  ~Fabric();

  // For the progress engine, which holds the mutex for the first two.
  void take_over();
  void drive();
  void watch(std::vector<pollfd>&);

  void attend();
  void progress();
  void publish();
  Duration longest_sleep();
  int bulk_descriptor() const { return bulk_ ? bulk_->port().descriptor() : -1; }
  void set_alarm(Duration);

  const std::size_t longest_message_;
  const Descriptor alarm_;  // A timerfd that ends the progress engine's sleep.
  const Descriptor bell_;   // An eventfd that ends the attendant's.
  // Only a hint for the attendant, which orders nothing: the progress engine has been here of late.
  std::atomic<bool> driven_ = false;

  std::mutex mutex_;            // For the rest, and so for every call of the provider.
  std::unique_ptr<Bulk> bulk_;  // Or null.
  Flow flow_;
  bool changed_ = false;   // An end may have changed since the progress engine last slept.
  bool watched_ = false;   // The progress engine may be asleep.
  bool attended_ = false;  // The attendant is asleep, and counts on its own preparation for that.
  bool stirred_ = true;    // Something has happened since `quiet_since_`.
  bool stopping_ = false;
  Time quiet_since_;
  Time stalls_counted_;
  std::exception_ptr trouble_;  // What the attendant has caught.
  std::thread attendant_;
};

}  // namespace plait
