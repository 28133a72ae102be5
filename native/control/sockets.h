// A pool's control sockets: one to each peer, which carries the frames of all communicators, and
// closes when that process leaves the pool.
//
// Start-up connects a process to those on its host and to a few others, enough for a failure to be
// passed on to all. Any other control socket opens when a communicator first needs it.
#pragma once

#include <map>
#include <vector>

#include "control/peer_states.h"
#include "control/status_server.h"
#include "transport/pool.h"

namespace plait {

class Control;

// The ranks that differ from this one by a power of four. Through them, news reaches every rank in
// few hops, and round any one that is gone.
std::vector<int> first_control_peers(int rank, int size);

// But for its construction and destruction, all of it needs the control thread's mutex.
class ControlSockets {
 public:
  // What is known of another process.
  struct Peer {
    bool has_socket = false;  // It is open, has been, or is opening.
    Ending ending = Ending::none;
    Time left;
    std::uint64_t reads = 0;  // How often something has come from it.
    RankStatus identity;      // Only its pid and host, once it has said them.
  };

  // `plait status` may ask at the abstract socket of that name, unless it is empty.
  ControlSockets(ConnectionPool&, std::vector<Stream>, const std::string& status_socket);
  ~ControlSockets();

  void attach(std::uint64_t context, Control&);
  // `last_words` answer whoever speaks to the context later, before a belated goodbye.
  void detach(std::uint64_t context, std::vector<std::string> last_words);
  const std::map<std::uint64_t, Control*>& controls() const { return controls_; }

  const Peer& peer(int process) const { return sockets_[process]; }
  bool is_open(int process) const { return static_cast<bool>(sockets_[process].stream); }

  // With bytes unsent on an open socket the peer is frozen, and frames that repeat would pile up.
  bool is_backed_up(int process) const { return sockets_[process].has_unsent(); }

  // This process could not open the socket, so the peer's silence says nothing.
  bool has_shortage(int process) const {
    return sockets_[process].pending && sockets_[process].pending->has_shortage();
  }

  void connect(int process);

  // The frames are dropped unless the socket is open or opening.
  void send(int process, Addressing, std::span<const std::string> frames);
  void send(int process, Addressing to, const std::string& frame) {
    send(process, to, {&frame, 1});
  }

  // For the control thread.
  void watch(std::vector<pollfd>&) const;
  void serve();

 private:
  struct Socket : Peer {
    bool has_unsent() const { return !unsent.empty() || stream.has_unsent(); }

    Stream stream;
    std::string received, unsent;
    PeerSocket* pending = nullptr;  // Until the connector has opened it.
    bool has_erred = false;
    // A socket can open at this end while the peer is already leaving, too late for it to say why.
    // So an end before this moment counts only from then, and others have time to pass that on.
    // A frame from one of its communicators shows that the socket opened in time.
    Time trusted_from{};
  };

  // A frame for a context that has been reserved, and whose communicator is yet to be made.
  struct Early {
    int process;
    std::string frame;
  };

  void introduce(int process);
  void write(Socket&);
  void send_notices();
  void take_socket(int process);
  void read(int process);
  void dispatch(int process, Addressing, std::string frame);
  void end(int process, Ending, Time from);
  void tell_controls(int process, bool has_opened = false);
  std::string answer_client(StatusQuestion);

  ConnectionPool& pool_;
  std::vector<Socket> sockets_;
  std::map<std::uint64_t, Control*> controls_;  // By context.
  std::multimap<std::uint64_t, Early> early_;
  std::map<std::uint64_t, std::vector<std::string>> last_words_;
  StatusServer status_server_;
};

}  // namespace plait
