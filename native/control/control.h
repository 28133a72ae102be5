// A communicator's control plane: a control socket to each peer, which carries frames and closes
// when the peer leaves.
//
// Start-up connects a rank to those on its host and to a few others, enough for news of a failure
// to spread. Any other control socket opens when the rank first waits for that peer.
//
// Only a rank that waits sends heartbeats. An idle job is silent, and outlives an outage of the
// network that ends before its next call.
#pragma once

#include <atomic>
#include <limits>
#include <optional>
#include <vector>

#include "control/desk.h"
#include "control/news.h"
#include "control/settings.h"
#include "transport/connections.h"

namespace plait {

// What a rank knows of its own calls. The control thread asks, so the answers must be prompt.
class Witness {
 public:
  virtual Record record(std::uint64_t subject) = 0;
  virtual Position position() = 0;
  virtual std::vector<std::string> history() = 0;

 protected:
  ~Witness() = default;
};

class Control {
 public:
  Control(Connections&, std::vector<Descriptor> sockets, Witness&, const ControlSettings&);
  ~Control();

  // Opens the control socket to a peer, if there is none yet.
  void reach(int peer);
  void reach_all();

  // Asks every connected peer for a report.
  void probe(std::uint64_t subject);
  void forget_records();

  // Probes if it is time for a heartbeat, and returns when the next one is due.
  Time beat(std::uint64_t subject);

  void announce(const Failure&);
  void excuse(const Excuse&);

  // Sends every connected peer its final tally, and answers with that from now on.
  void publish(std::vector<Tally>);

  // Every peer gets all of a rank's notes in order, even if its socket opens later.
  void post(const Note&);
  std::vector<std::pair<int, Note>> take_notes();

  // Brings the caller's copy up to date. The doorbell rings whenever there is reason to.
  void refresh(News&);
  News news();
  std::vector<Position> positions();

  // Collectives from this number on cannot succeed.
  std::uint64_t failed_from() const { return failed_from_.load(std::memory_order_relaxed); }

  bool has_failure() const { return failed_from() != std::numeric_limits<std::uint64_t>::max(); }

  const Duration heartbeat_timeout;

 private:
  friend class ControlThread;

  struct ControlSocket {
    Descriptor fd;
    std::string received, unsent;
    PeerSocket* pending = nullptr;  // Until the connector has opened it.
    bool has_erred = false;
  };

  struct Pulse {
    std::optional<Time> asked;  // When the oldest probe that is unanswered was sent.
    Duration missed{};          // The time since, less any in which this rank was not asking.
    bool heard = false;
  };

  // These need the thread's mutex.
  void watch(std::vector<pollfd>&) const;
  void serve();
  bool serve(int peer);
  bool take_socket(int peer);
  bool take(int peer, Frame&);
  void end(int peer, Ending, Time from);
  void connect(int peer);
  void send_probes(std::uint64_t subject);
  void spread(const Failure&);
  void send(ControlSocket&, const std::string& bytes);
  Position own_position();
  std::vector<Position> all_positions();
  std::string answer_visitor(char question);

  Connections& connections_;
  Witness& witness_;
  const std::string name_;
  const Duration heartbeat_interval_;
  std::atomic<std::uint64_t> failed_from_ = std::numeric_limits<std::uint64_t>::max();
  // The rest is under the thread's mutex.
  std::vector<ControlSocket> sockets_;
  std::vector<Pulse> pulses_;
  std::vector<Position> positions_;
  Desk desk_;
  News news_;
  std::vector<std::pair<int, Note>> notes_;
  std::vector<Tally> tallies_;                // By peer, once published.
  std::string announced_, excused_, posted_;  // For sockets that open later.
  Time probed_;
  bool changed_ = true;
};

}  // namespace plait
