// Lets all that a process listens for share one port.
//
// A caller first sends a token, which names a destination. One thread serves all the process's
// listeners: it reads the token, and queues the socket for the destination's owner to accept. The
// thread never takes the GIL, and waits for no caller.
//
// If no destination has the token, the caller gets kNoReceiver. That shows what a refused
// connection would: the owner has closed or died. A caller that is dropped for any other reason is
// told nothing. A token only routes, so an owner must still authenticate its callers.
#pragma once

#include <array>
#include <atomic>
#include <deque>
#include <optional>

#include "constants.h"
#include "transport/tcp/listeners.h"

namespace plait {

using Token = std::array<char, kNoReceiver.size()>;

class Destination {
 public:
  // See `listen_on`. Callers beyond `backlog` that have yet to be accepted are dropped.
  Destination(const std::vector<std::string>& hosts, const std::vector<int>& ports,
              std::size_t backlog);
  ~Destination();

  // Until this call it only keeps its port. A token may depend on the port's number.
  void expect(const Token&);

  // The next caller's nonblocking socket, from which the token has been read, or else none.
  Descriptor accept();

  // The `errno` for which callers cannot be accepted at present, such as EMFILE, or 0.
  int shortage() const { return shortage_.load(std::memory_order_relaxed); }

  int port() const { return port_; }

  // Readable if there is a caller or a shortage, until `accept` has returned none.
  const Descriptor& doorbell() const { return doorbell_; }

 private:
  friend class ListenerThread;

  const unsigned depth_ = fork_depth;
  const std::size_t backlog_;
  const Descriptor doorbell_ = make_doorbell();
  int port_ = 0;
  std::atomic<int> shortage_ = 0;
  // The rest is under the thread's mutex.
  Listeners listeners_;
  std::optional<Token> token_;
  std::deque<Descriptor> queue_;
};

}  // namespace plait
