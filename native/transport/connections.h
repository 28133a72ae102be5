// How one rank reaches each of its peers, and the connections that it has opened.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "transport/shm/segment.h"
#include "transport/tcp/connector.h"
#include "transport/tcp/splicer.h"

namespace plait {

class Fabric;

// How this rank reaches one peer.
struct PeerEndpoint {
  std::unique_ptr<Segment> segment;  // Null for a peer on another host.
  Address address;
  // For data, if there is no segment. The control socket is TCP all the same.
  NetworkTransport network = NetworkTransport::tcp;
};

class Connections {
 public:
  Connections(int rank, std::vector<PeerEndpoint> endpoints, const Key&,
              std::vector<Descriptor> listeners, std::shared_ptr<Fabric>);

  // Any thread may ask for an end. Only the progress engine uses one.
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

  Segment& own() const { return *endpoints_[rank].segment; }
  int size() const { return endpoints_.size(); }
  bool shares_memory(int peer) const { return endpoints_[peer].segment != nullptr; }

  // The number of the latest collective of a peer on this host, whatever has become of it.
  std::optional<std::uint64_t> issued_by(int peer) const;

  const int rank;
  TcpConnector connector;
  Backlog backlog;

 private:
  // These three need the mutex.
  Sender& open_sender(int peer, unsigned channel);
  std::unique_ptr<Sender> make_sender(int peer, unsigned channel);
  std::unique_ptr<Receiver> make_receiver(int peer, unsigned channel);

  bool restage_all();

  const std::vector<PeerEndpoint> endpoints_;
  const std::shared_ptr<Fabric> fabric_;  // Null if no peer needs it.
  const std::atomic<std::uint64_t>& declines_;
  std::uint64_t declines_seen_ = 0;
  Pipes pipes_;
  std::mutex mutex_;
  std::map<std::pair<int, unsigned>, std::unique_ptr<Sender>> senders_;
  std::map<std::pair<int, unsigned>, std::unique_ptr<Receiver>> receivers_;
};

}  // namespace plait
