// How one rank reaches each of its peers, and the connections that it has opened.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "transport/shm/segment.h"
#include "transport/tcp/splicer.h"
#include "transport/tcp/switchboard.h"

namespace plait {

class Fabric;

struct Route {
  std::unique_ptr<Segment> segment;  // Null for a peer on another host.
  Address address;
  bool over_fabric = false;  // For data. The link is TCP all the same.
};

class Wiring {
 public:
  Wiring(int rank, std::vector<Route> routes, const Key&, std::vector<Descriptor> listeners,
         std::shared_ptr<Fabric>);

  // Any thread may ask for an end. Only the engine's driver uses one.
  Sender& sender(int peer, unsigned channel);
  Receiver& receiver(int peer, unsigned channel);

  // Passes on what senders hold. Returns whether any bytes left.
  bool flush();

  // Stages the loans that peers have declined. Returns whether there were any.
  bool restage() {
    return declines_.load(std::memory_order_relaxed) != declines_seen_ && restage_all();
  }

  // For the control thread: that peer will take no more messages.
  void note_departure(int peer);

  Segment& own() const { return *routes_[rank].segment; }
  int size() const { return routes_.size(); }
  bool shares_memory(int peer) const { return routes_[peer].segment != nullptr; }

  // The number of the latest collective of a peer on this host, whatever has become of it.
  std::optional<std::uint64_t> issued_by(int peer) const;

  const int rank;
  Switchboard switchboard;
  Backlog backlog;

 private:
  Sender& open_sender(int peer, unsigned channel);  // Under the mutex.
  bool restage_all();

  const std::vector<Route> routes_;
  const std::shared_ptr<Fabric> fabric_;  // Null if no route needs it.
  const std::atomic<std::uint64_t>& declines_;
  std::uint64_t declines_seen_ = 0;
  Pipes pipes_;
  std::mutex mutex_;
  std::map<std::pair<int, unsigned>, std::unique_ptr<Sender>> senders_;
  std::map<std::pair<int, unsigned>, std::unique_ptr<Receiver>> receivers_;
};

}  // namespace plait
