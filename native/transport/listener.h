// Where a rank's incoming TCP connections arrive.
#pragma once

#include <poll.h>

#include <array>
#include <atomic>
#include <cstdint>
#include <map>
#include <mutex>
#include <vector>

#include "system/process.h"

namespace plait {

// A random number that a rank tells only its peers.
using Key = std::array<char, 16>;

// The first bytes on a connection.
struct Hello {
  Key key;  // The receiver's.
  std::uint32_t rank;
  std::uint32_t channel;
};

// The control thread accepts, so that a peer can connect whatever this rank is doing.
class Listener {
 public:
  Listener(Descriptor socket, Key key) : socket_(std::move(socket)), key_(key) {}

  // For the control thread. `serve` returns whether there is a new connection to take.
  void watch(std::vector<pollfd>&) const;
  bool serve();

  // For a receiver. Empty until the peer has connected. Throws if none can be accepted any more.
  Descriptor take(int peer, unsigned channel);

 private:
  struct Caller {
    Descriptor socket;
    Hello hello{};
    std::size_t received = 0;
  };

  const Descriptor socket_;
  const Key key_;
  std::vector<Caller> callers_;
  std::atomic<int> error_ = 0;
  std::mutex mutex_;
  std::map<std::pair<int, unsigned>, Descriptor> greeted_;
};

}  // namespace plait
