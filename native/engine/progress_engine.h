// The progress engine: advances one communicator's requests, and holds the one loop that waits.
//
// A single thread at a time may use it. Engine decides which.
#pragma once

#include <optional>

#include "engine/kernel_status.h"
#include "engine/layout_vote.h"
#include "engine/p2p_engine.h"
#include "engine/pipeline.h"
#include "engine/plan_executor.h"
#include "engine/threaded_executor.h"
#include "engine/watchdog.h"

namespace plait {

// How long a wait spins, and then how long it yields, before it sleeps.
struct SpinPolicy {
  Duration spin, yield;
};

class ProgressEngine {
 public:
  // The progress engine's ties to the threads that make requests.
  class Host : public StatusProvider {
   public:
    virtual void finish(Request&) = 0;
    virtual void cancel(Request&) = 0;  // It fails, and the communicator does not.
    virtual void note_wait(const Wait&) = 0;

   protected:
    ~Host() = default;
  };

  ProgressEngine(Host&, std::unique_ptr<Connections>, ControlSockets&, const Settings&);

  void start(Request&);

  // Does what can be done at once. Returns whether anything moved.
  bool pass(bool all_p2p = false);

  // Waits a little, as befits the time since anything last moved: one round of spinning, one yield,
  // or one sleep that ends by `until`. Returns false if a signal ended it.
  bool wait(const SpinPolicy&, Time now, Time until);

  // The two halves of `wait`, for a thread that serves several engines. The first does all but
  // yield or sleep, and says which is due. The second fills in what to poll, and returns until
  // when: the doorbell is then armed, unless there is more to do at once.
  enum class Pause { none, yield, sleep };
  Pause consider(const SpinPolicy&, Time now);
  Time prepare_sleep(std::vector<pollfd>&);

  // Whether it is too early for anything but spinning.
  bool spinning(const SpinPolicy&, Time now);

  // Stops for good, and tells the peers why.
  void fail(Failure);

  // After a failure: the requests that will never finish.
  std::vector<Request*> abandon();

  bool idle() const { return !running_ && !stuck_ && !audit_ && p2p_.requests().empty(); }
  bool has_collective() const { return running_; }
  const std::optional<Failure>& failure() const { return failure_; }
  const std::optional<Failure>& unmatched() const { return unmatched_; }
  Connections& connections() const { return *connections_; }
  Control& control() { return control_; }  // For any thread.

  // Only while it is idle: see Footprint.
  std::size_t footprint() const {
    return connections_->footprint() + executor_.footprint() + pipeline_.footprint() +
           threaded_.footprint();
  }
  void trim() { connections_->trim(), executor_.trim(), pipeline_.trim(), threaded_.trim(); }

  // The ranks that the running collective is waiting for.
  std::vector<int> stragglers();

 private:
  // What has the running collective.
  enum class Runner : std::uint8_t { executor, vote, threads };

  template <typename Body>
  void guarded(Body);
  void probe(Request&);
  void start_next();
  void start_executor();
  bool advance_collective();
  bool advance_vote();
  bool advance_threads();
  void finish_collective();
  bool advance_followers();
  bool follow_kernel();
  Request* awaited() const;
  void survey();
  WaitState wait_state(bool p2p_is_drained);
  void adopt_peer_failure();
  void hear_of_failure(const Request&);
  void revoke(const Failure& reason);
  void judge(bool p2p_is_drained, Time now);
  void review(Time now);
  bool sleep(Time until);

  // In leaving.cpp.
  void linger(Request&);
  void start_audit(Request&);
  void find_unread_header(std::uint64_t issued);
  void continue_audit(Time now);
  std::optional<Failure> find_unreceived(int peer) const;
  std::optional<Failure> compare_collectives(int peer, std::uint64_t issued) const;
  Tally tally_for(int peer, std::uint64_t issued) const;
  std::optional<Failure> find_unmatched();

  Host& host_;
  const std::unique_ptr<Connections> connections_;
  Control control_;
  Watchdog watchdog_;
  PlanExecutor executor_;
  Pipeline pipeline_;
  LayoutVote vote_;
  ThreadedExecutor threaded_;
  P2pEngine p2p_;
  Queue waiting_;  // Collectives, which end one at a time in the order of issue.
  Request* running_ = nullptr;
  Runner runner_ = Runner::executor;
  Request* stuck_ = nullptr;  // A GPU's collective, which runs beside those.
  Request* audit_ = nullptr;
  bool has_published_ = false;  // The audit has sent its tallies.
  Time audit_deadline_;         // Of the step that it is in.
  std::uint64_t unfinished_from_;
  std::optional<Failure> failure_, unmatched_;
  bool moved_ = true;  // Since `still_since_` was set.
  Time still_since_, next_review_, next_probe_review_, armed_at_;
  std::vector<Endpoint*> blockers_, p2p_receivers_;
  std::vector<pollfd> fds_;
};

template <typename Body>
inline void ProgressEngine::guarded(Body body) {
  try {
    if (!failure_) body();
  } catch (const Disagreement& disagreement) {
    watchdog_.suspect(disagreement);
  } catch (const VoidLoan& loan) {
    watchdog_.suspect(loan);
  } catch (const MessageMismatch& mismatch) {
    fail({.kind = Failure::Kind::mismatch,
          .ranks = {mismatch.sender, connections_->rank},
          .detail = mismatch.detail});
  } catch (const std::exception& error) {
    fail({.kind = Failure::Kind::broken, .ranks = {connections_->rank}, .detail = error.what()});
  }
}

}  // namespace plait
