// Decides when a wait will never end, and whose fault that is.
#pragma once

#include <optional>
#include <span>

#include "control/control.h"
#include "engine/plan_executor.h"

namespace plait {

// What the engine is waiting on, found after the latest `refresh`.
struct WaitState {
  Request* collective;  // Or null.
  const RequestList& p2p;
  std::span<Endpoint* const> blockers;
  std::span<Endpoint* const> p2p_receivers;  // Left out unless all have just been found empty.
  std::vector<int> departed_peers;
  std::uint64_t finished_calls;  // It changes whenever a collective or a message ends.
};

// The request that has stood still for longer than ranks in step ever do. A collective comes first.
struct Wait {
  const Request* request = nullptr;
  Time since = {};
  std::vector<int> blockers = {};
};

class Watchdog {
 public:
  Watchdog(Control&, StatusProvider&, const Connections&);

  // A peer's messages are in its inboxes before it is seen to have left. So what is missing after
  // this call, from a peer that had left by then, will never come.
  void refresh() { control_.refresh(states_); }

  std::optional<Failure> judge(const WaitState&, Time now);

  // As of the latest `judge`.
  const Wait& wait() const { return wait_; }

  // When `judge` may next have something to do even if no peer's state changes.
  Time next_alarm() const { return alarm_; }

  // The collective can go no further, and a verdict will follow.
  void suspect(const Disagreement&);
  void suspect(Failure mismatch) { open_inquiry(std::move(mismatch), Clock::now()); }
  void suspect(const VoidLoan& loan) { lender_ = loan.peer; }
  bool halted() const { return inquiry_ || lender_ >= 0; }

  // The ranks that a collective is waiting for, as far as is known.
  std::vector<int> stragglers(const WaitState&) const;

  // The verdict on the peers that have left or are silent, needed or not, if there are any.
  std::optional<Failure> known_loss() const;

  // For a rank that polls for a message from these peers, and has just found none. It is no fault
  // that they have all left, if they have done so in good order.
  std::optional<Failure> find_death(std::span<Endpoint* const> receivers, Time now);

  const std::optional<Failure>& peer_failure() const { return states_.failure; }
  const PeerState& state_of(int peer) const { return states_.peers[peer]; }

 private:
  // The time between a suspicion and its verdict, in which peers say what they called.
  struct Inquiry {
    Failure verdict;
    Time deadline;
  };

  // In watchdog.cpp: mismatches and stalls.
  Wait find_wait(const WaitState&, Time now);
  bool is_awaited(Request&, bool others_move, Time now);
  std::optional<Failure> find_stalled_p2p(const WaitState&, Time now);
  void keep_asking(const WaitState&, Time now);
  void focus(std::uint64_t subject);
  void probe(Time now);
  void open_inquiry(Failure verdict, Time now);
  std::optional<Failure> conclude(const WaitState&, Time now);
  const Record* record_of(int peer) const;
  bool records_differ() const;

  // In losses.cpp: peers that have left or fallen silent.
  std::optional<Failure> find_departure(const WaitState&, Time now);
  std::optional<Failure> find_silence(const WaitState&) const;
  std::optional<Failure> find_break(const WaitState&, Time now);
  bool is_lost(const Endpoint*, Time now);
  bool is_silent(int peer) const;
  Failure blame(std::vector<int> departed, std::uint64_t subject) const;

  void reach(int peer);
  bool due(Time moment, Time now);
  int size() const { return states_.peers.size(); }

  Control& control_;
  StatusProvider& provider_;
  const Connections& connections_;
  const int rank_;
  PeerStates states_;
  Wait wait_;
  Record own_;                // Of the collective in question.
  std::uint64_t probed_ = 0;  // The subject of the latest probe.
  std::uint64_t finished_calls_ = 0;
  Time next_probe_, alarm_;
  std::optional<Inquiry> inquiry_;
  std::optional<Time> broken_since_;
  int lender_ = -1;
};

// For verdicts.
std::string rank_name(int rank);
std::string in_seconds(Duration);
std::vector<int> distinct(std::vector<int> ranks);

}  // namespace plait
