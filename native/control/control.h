// A communicator's control plane: a control socket to each peer, which carries frames and closes
// when the peer leaves.
//
// Start-up connects a rank to those on its host and to a few others, enough for a failure to be
// passed on to all. Any other control socket opens when the rank first waits for that peer.
//
// Only a rank that waits sends heartbeats. An idle job is silent, and outlives an outage of the
// network that ends before its next call.
#pragma once

#include <atomic>
#include <limits>
#include <optional>
#include <vector>

#include "control/peer_states.h"
#include "control/settings.h"
#include "control/status_server.h"
#include "transport/connections.h"

namespace plait {

// What a rank knows of its own calls. The control thread asks, so the answers must be prompt.
class StatusProvider {
 public:
  virtual Record record(std::uint64_t subject) = 0;
  virtual RankStatus status() = 0;
  virtual std::vector<std::string> history() = 0;

 protected:
  ~StatusProvider() = default;
};

class Control {
 public:
  Control(Connections&, std::vector<Descriptor> sockets, StatusProvider&, const ControlSettings&);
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
  void report_cause(const FailureCause&);

  // Sends every connected peer its final tally, and answers with that from now on.
  void publish(std::vector<Tally>);

  // Every peer gets all of a rank's control messages in order, even if its socket opens later.
  void post(const ControlMessage&);
  std::vector<std::pair<int, ControlMessage>> take_messages();

  // Brings the caller's copy up to date. The doorbell rings whenever there is reason to.
  void refresh(PeerStates&);
  PeerStates peer_states();
  std::vector<RankStatus> statuses();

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

  struct Heartbeat {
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
  RankStatus own_status();
  std::vector<RankStatus> all_statuses();
  std::string answer_client(char question);

  Connections& connections_;
  StatusProvider& provider_;
  const std::string name_;
  const Duration heartbeat_interval_;
  std::atomic<std::uint64_t> failed_from_ = std::numeric_limits<std::uint64_t>::max();
  // The rest is under the thread's mutex.
  std::vector<ControlSocket> sockets_;
  std::vector<Heartbeat> heartbeats_;
  std::vector<RankStatus> statuses_;
  StatusServer status_server_;
  PeerStates states_;
  std::vector<std::pair<int, ControlMessage>> messages_;
  std::vector<Tally> tallies_;              // By peer, once published.
  std::string announced_, cause_, posted_;  // For sockets that open later.
  Time probed_;
  bool changed_ = true;
};

}  // namespace plait
