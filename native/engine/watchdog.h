// Decides when a wait will never end, and whose fault that is.
#pragma once

#include <functional>
#include <list>
#include <optional>
#include <span>

#include "engine/control.h"
#include "engine/runner.h"

namespace plait {

// What the engine is waiting on, found after the latest `refresh`.
struct Standstill {
  Request* collective;  // Or null.
  const std::list<Request*>& mail;
  std::span<Endpoint* const> blockers;
  std::span<Endpoint* const> mail_receivers;  // Left out unless all have just been found empty.
  std::vector<int> deserters;
};

class Watchdog {
 public:
  Watchdog(Control&, int rank, std::function<Report(std::uint64_t)> own_report);

  // A peer's messages are in its inboxes before it is seen to have left. So what is missing after
  // this call, from a peer that had left by then, will never come.
  void refresh() { control_.refresh(news_); }

  std::optional<Failure> judge(const Standstill&, Time now);

  // When `judge` may next have something to do without any news.
  Time next_alarm() const { return alarm_; }

  // The collective can go no further, and a verdict will follow.
  void suspect(const Disagreement&);
  void suspect(const VoidLoan& loan) { lender_ = loan.peer; }
  bool halted() const { return inquiry_ || lender_ >= 0; }

  // The ranks that a collective is waiting for, as far as is known.
  std::vector<int> laggards(const Standstill&) const;

  const std::optional<Failure>& peer_failure() const { return news_.failure; }

 private:
  // The time between a suspicion and its verdict, in which peers say what they called.
  struct Inquiry {
    Failure verdict;
    Time deadline;
  };

  void reach(int peer);
  void reach_all();
  void probe(std::uint64_t subject, Time now, Duration until_next);
  void open_inquiry(Failure verdict, Time now);
  std::optional<Failure> conclude(const Standstill&, Time now);
  std::optional<Failure> find_loss(const Standstill&, Time now);
  const Report* report_of(int peer) const;
  bool reports_differ() const;
  bool due(Time moment, Time now);
  Time still_since(Request&, Time now);

  Control& control_;
  const int rank_;
  const std::function<Report(std::uint64_t)> own_report_;
  News news_;
  Report own_;  // On the subject of the latest probe.
  Time next_probe_, alarm_;
  std::optional<Inquiry> inquiry_;
  std::optional<Time> broken_since_;
  int lender_ = -1;
};

}  // namespace plait
