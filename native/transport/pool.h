// The connections from this process to the others of one start-up.
//
// The communicator of that start-up shares them with every later one among the same processes. So a
// new communicator needs no handshake and no descriptor: only a context.
#pragma once

#include <memory>
#include <vector>

#include "transport/shm/arena.h"
#include "transport/shm/heap.h"
#include "transport/tcp/data_sockets.h"

namespace plait {

class Fabric;

// How this process reaches one other.
struct PeerEndpoint {
  std::unique_ptr<Segment> segment;  // Null for a peer on another host.
  Address address;
  // For data, if there is no segment. The control socket is TCP all the same.
  NetworkTransport network = NetworkTransport::tcp;
};

// Any thread may use it.
class ConnectionPool {
 public:
  ConnectionPool(int process, std::vector<PeerEndpoint>, const Key&,
                 std::vector<Descriptor> listeners, std::shared_ptr<Fabric>);
  ~ConnectionPool();

  int size() const { return endpoints.size(); }
  Segment& own() const { return *endpoints[process].segment; }

  // For the control thread: that process will take no more messages.
  void note_departure(int process);

  const int process;  // This one's rank in the pool.
  const std::vector<PeerEndpoint> endpoints;
  const std::shared_ptr<Fabric> fabric;  // Null if no peer needs it.
  OpenContexts contexts;
  Sleepers sleepers;
  Arena arena;
  const std::shared_ptr<HeapSpace> heap_space;
  TcpConnector connector;
  DataSockets sockets;

  // A connection may have been lost. The communicators that exist go on, but a start-up does better
  // to make a new pool.
  std::atomic<bool> is_suspect = false;
};

// A communicator's place in a pool, from before its peers learn of it.
class Context {
 public:
  explicit Context(ConnectionPool& pool) : Context(pool, pool.arena.take_record(pool.process)) {}
  ~Context() { close(); }

  // It takes no more messages, and its loans are void.
  void stop();

  // It has let go of its peers' memory too. Its record is used again only if Arena::retire follows,
  // since nobody else can tell who may still be reading it.
  void close();

  ConnectionPool& pool;
  Status& status;
  Doorbell doorbell;
  const ContextId id;

 private:
  Context(ConnectionPool&, std::uint64_t record);
};

}  // namespace plait
