// Opens a rank's TCP sockets when they are first needed, and lets in only its peers.
//
// Either of two ranks may dial a line, and both then use the one socket in both directions, so
// that acknowledgements travel with data. If both dial at once, the lower rank's socket stays.
// The control thread does the talking, so a rank answers whatever its program is doing.
#pragma once

#include <poll.h>

#include <atomic>
#include <cstdint>
#include <list>
#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "system/process.h"
#include "transport/proof.h"
#include "transport/transport.h"

namespace plait {

struct Port {
  std::string host;  // Numeric.
  int number;
};

// Where a rank listens: a port on each of its interfaces.
using Address = std::vector<Port>;

// A channel of collectives has the line of its own number. Mail has one for each direction: a
// rank may leave with credit unread, and the kernel would then drop what it has yet to send.
inline constexpr unsigned kMailLines = kMailChannel, kLinkLine = kMailLines + 2;

struct Line {
  enum class State : std::uint8_t { unused, dialling, open, failed };

  // Acquire: the socket is set before the line opens.
  State state() const { return state_.load(std::memory_order_acquire); }

  // See Endpoint::is_cut.
  bool is_cut(Duration) const;

  Descriptor socket;

 private:
  friend class Switchboard;
  std::atomic<State> state_ = State::unused;
};

class Switchboard {
 public:
  Switchboard(int rank, const Key&, std::vector<Address>, std::vector<Descriptor> listeners);

  // For any thread. A line lasts as long as the switchboard.
  Line& line(int peer, unsigned number);
  void dial(int peer, unsigned number);

  // Throws if lines can no longer be opened, for want of descriptors or memory.
  void check() const;

  // For the control thread. `serve` returns whether a line has opened or failed.
  void watch(std::vector<pollfd>&);
  bool serve();

 private:
  // The first bytes each way. Each proof is good for one line of one communicator, and a line opens
  // only once, so a copy of it is of no use.
  struct Greeting {
    std::uint32_t rank, line;
    std::uint64_t proof;
  };

  // A socket that is not yet a line's.
  struct Call {
    Descriptor socket;
    int peer = -1;  // Negative for a call that came in.
    unsigned number = 0;
    unsigned attempts = 0;
    bool greeted = false;
    Greeting heard{};
    std::size_t received = 0;
  };

  enum class Hearing { incomplete, complete, ended };

  Greeting greeting(int from, int to, unsigned number, bool answers) const;
  Hearing hear(Call&) const;
  bool connect(Call&);
  bool accept(const Descriptor& listener);
  bool serve_incoming(Call&);
  bool serve_outgoing(Call&);
  void open(Line&, Call&);

  const int rank_;
  const Key key_;
  const std::vector<Address> addresses_;
  const std::vector<Descriptor> listeners_;
  Descriptor doorbell_;
  std::atomic<int> error_ = 0;
  std::mutex mutex_;
  std::map<std::pair<int, unsigned>, Line> lines_;
  std::list<Call> incoming_, outgoing_;
};

}  // namespace plait
