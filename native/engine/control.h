// A communicator's links: sockets to peers, which carry frames and close when a peer leaves.
//
// Start-up links a rank to those on its host and to a few others, enough for news of a failure to
// spread. Any other link opens when the rank first waits for that peer.
//
// One thread serves the links of all communicators in the process. It never takes the GIL, so a
// rank answers for itself however busy or stuck its program is.
#pragma once

#include <atomic>
#include <functional>
#include <limits>
#include <optional>
#include <vector>

#include "engine/frames.h"
#include "transport/wiring.h"

namespace plait {

// What the links have brought so far.
struct News {
  std::vector<bool> linked;                    // By rank: there is or was a link, or will be.
  std::vector<std::optional<Time>> left;       // By rank: from when it counts as gone.
  std::vector<std::optional<Report>> reports;  // By rank, the latest.
  std::optional<Failure> failure;              // The one that stops the earliest collective.
};

class Control {
 public:
  // `report` runs on the control thread.
  Control(Wiring&, std::vector<Descriptor> sockets, std::function<Report(std::uint64_t)> report);
  ~Control();

  // Opens the link to a peer, if there is none yet.
  void reach(int peer);

  // Asks every linked peer for a report.
  void probe(std::uint64_t subject);
  void forget_reports();

  void announce(const Failure&);

  // Brings the caller's copy up to date. The doorbell rings whenever there is reason to.
  void refresh(News&);

  // Collectives from this number on cannot succeed.
  std::uint64_t failed_from() const { return failed_from_.load(std::memory_order_relaxed); }

  bool has_failure() const { return failed_from() != std::numeric_limits<std::uint64_t>::max(); }

 private:
  class Thread;

  struct Link {
    Descriptor socket;
    std::string received, unsent;
    Line* line = nullptr;  // Until the switchboard has opened it.
  };

  void watch(std::vector<pollfd>&) const;
  void serve();
  bool serve(int peer);
  bool take_line(int peer);
  void spread(const Failure&);
  void send(Link&, const std::string& bytes);

  Wiring& wiring_;
  const std::function<Report(std::uint64_t)> report_;
  std::atomic<std::uint64_t> failed_from_ = std::numeric_limits<std::uint64_t>::max();
  // The rest is under the thread's mutex.
  std::vector<Link> links_;
  News news_;
  std::string announced_;  // For links that open later.
  bool changed_ = true;
};

}  // namespace plait
