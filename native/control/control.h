// A communicator's control plane: what its ranks tell each other over their pool's control sockets.
//
// Only a rank that waits sends heartbeats. An idle job is silent, and outlives an outage of the
// network that ends before its next call.
#pragma once

#include <atomic>
#include <limits>
#include <optional>
#include <vector>

#include "control/settings.h"
#include "control/sockets.h"
#include "transport/connections.h"

namespace plait {

// What a rank knows of its own calls. The control thread asks, so the answers must be prompt.
class StatusProvider {
 public:
  virtual Record record(std::uint64_t subject) = 0;
  virtual RankStatus status() = 0;
  virtual bool is_waiting() const = 0;  // A hint that `status` would say so. It takes no lock.
  virtual std::vector<std::string> history() = 0;

 protected:
  ~StatusProvider() = default;
};

class Control {
 public:
  Control(Connections&, ControlSockets&, StatusProvider&, const ControlSettings&);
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
  void publish(std::vector<Tally>, bool wants_answers);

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
  friend class ControlSockets;

  struct Heartbeat {
    std::optional<Time> asked;  // When the oldest probe that is unanswered was sent.
    Duration missed{};          // The time since, less any in which this rank was not asking.
    std::uint64_t reads = 0;    // The socket's count, as of then.
  };

  // All the rest needs the control thread's mutex. These four are for the sockets.
  void review(int process, bool has_opened);
  bool take(int process, std::string& frame);  // False if it is malformed.
  ListingEntry entry() const;
  std::string answer_client(bool probes);

  int rank_of(int process) const;  // Negative if it is no member.
  int process_of(int peer) const { return connections_.members[peer].process; }
  int size() const { return connections_.size(); }
  void note_change();
  bool note_life(int peer);
  bool take(int peer, Frame&);
  void take_goodbye(int peer, Goodbye&);
  void connect(int peer) { sockets_.connect(process_of(peer)); }
  void connect_first_peers();
  void send_probes(std::uint64_t subject);
  void spread(const Failure&);
  void send(int peer, std::span<const std::string> frames);
  void send(int peer, const std::string& frame) { send(peer, {&frame, 1}); }
  void send_to_all(const std::string& frame);
  RankStatus own_status();
  std::vector<RankStatus> all_statuses();

  Connections& connections_;
  ControlSockets& sockets_;
  StatusProvider& provider_;
  const std::string name_;
  const std::uint64_t context_;
  const Duration heartbeat_interval_;
  std::atomic<std::uint64_t> failed_from_ = std::numeric_limits<std::uint64_t>::max();
  std::vector<std::pair<int, int>> ranks_;  // Processes in rising order, each with its rank.
  std::vector<Heartbeat> heartbeats_;
  std::map<int, RankStatus> statuses_;  // Of the peers that have given theirs.
  PeerStates states_;
  std::vector<std::pair<int, ControlMessage>> messages_;
  std::vector<Tally> tallies_;  // By peer, once published.
  // For sockets that open later.
  std::string announced_, cause_;
  std::vector<std::string> posted_;
  Time probed_;
  bool changed_ = true;
};

}  // namespace plait
