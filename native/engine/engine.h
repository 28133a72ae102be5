// One communicator's engine, for use by any number of threads.
//
// Whoever waits drives all requests, and other waiters follow: they sleep until theirs has ended or
// the driving thread steps down. While nobody waits, the pool's progress thread drives.
#pragma once

#include <condition_variable>
#include <mutex>

#include "engine/flight_recorder.h"
#include "engine/handover.h"
#include "engine/pool.h"
#include "engine/progress_engine.h"
#include "engine/trace.h"

namespace plait {

class Engine final : ProgressEngine::Host, ProgressThread::Client, Trimmer::Client {
 public:
  Engine(std::shared_ptr<Pool>, std::unique_ptr<Connections>, const Settings&,
         std::unique_ptr<Trace> = {});
  ~Engine();

  // Opens the connections that a plan uses.
  void connect(Plan&);

  // Issues a request, and works on it for no longer than a spin. Returns whether it has ended.
  // `beside`, unless it is null, is issued just before it, and may or may not end.
  bool run_briefly(Request&, Request* beside = nullptr);

  // Issues a request for the caller to wait on next, or for the progress thread.
  void submit(Request&);
  void submit_to_background(Request&);

  // Must come before `submit_to_background`, which then cannot fail.
  void start_background();

  // For a caller that polls: does what can be done at once, unless another thread is at work.
  // Given a request, it tries some more times while that has not ended.
  void poll(const Request* goal = nullptr);

  // Returns whether the request has ended. A signal may make it return early.
  bool wait(Request&, Time until);

  // Changes when a request ends. The second waits for that, and may return early too.
  std::uint64_t ends() const { return ends_.load(std::memory_order_acquire); }
  void wait_for_end(std::uint64_t ends, Time until);

  // Uses up the number of a collective that will not run.
  void refuse(const Name&);

  // Returns the number of a collective that a GPU will run.
  std::uint64_t note(const Call&);
  std::uint64_t issued();

  // Grows with every collective, send and receive that is issued.
  std::uint64_t calls();

  // For the requests that are issued from now on.
  void set_timeout(Duration);

  // Issues a request that is no call, and waits for it. Returns whether it has succeeded.
  bool carry_out(Request::Kind);

  // From now on calls fail as they are issued, while those that are pending go on.
  void refuse_calls();
  bool refuses_calls() const { return refuses_calls_.load(std::memory_order_relaxed); }

  // Ends every request. Closing also lets go of mappings, and of the pool.
  void abort(Failure, Request::Kind = Request::Kind::stop);
  void close();

  // The first is set once any request has failed, and never changes after.
  const Failure* failure();
  const Failure* unmatched();  // After a failure: a call or message that it has left unmatched.
  std::vector<int> stragglers();

  // See FlightRecorder::claim_warning.
  bool claim_warning();

  // Calls `body` with the control plane, which outlasts a failure. False once closed.
  template <typename Body>
  bool with_control(Body body) {
    std::lock_guard lock(closing_);
    if (progress_) body(progress_->control());
    return progress_ != nullptr;
  }

 private:
  void finish(Request&) override;
  void cancel(Request&) override;
  void note_wait(const Wait&) override;
  Record record(std::uint64_t subject) override;
  RankStatus status() override;
  bool is_waiting() const override { return is_waiting_.load(std::memory_order_relaxed); }
  std::vector<std::string> history() override;
  ProgressThread::Turn take_turn(bool is_alone, std::vector<pollfd>&) override;
  bool try_trim() override;

  // `goal` is the request whose end makes it `done`, if there is just one.
  template <typename Done>
  bool wait_until(const Request* goal, Time until, Done);

  // These need the mutex.
  bool issue(Request&);
  void enqueue(Request&);
  std::uint64_t pass_over(const Call&);
  void step_down();
  bool stop_driving();
  void hand_to_progress_thread();
  void settle();

  // These are for the driving thread only.
  void work_briefly(Request&, Duration spin);
  void take_requests();
  void end(Request&, Request::State);
  template <typename Done>
  void drive(const SpinPolicy&, Time until, Done);

  const SpinPolicy spin_policy_;
  const Duration issue_spin_;
  const int rank_;
  Flag& shown_issued_;  // For peers on this host. It ends with `progress_`.
  // Keeps `progress_` alive. It is not `mutex_`, under which the control thread's cannot be taken.
  std::mutex closing_;
  std::shared_ptr<Pool> pool_;                // Null once closed.
  std::unique_ptr<Trace> trace_;              // Null if there is none. It ends with `progress_`.
  std::unique_ptr<ProgressEngine> progress_;  // Null once closed.
  const Request* goal_ = nullptr;             // The request that the driving thread waits for.

  std::atomic<std::size_t> in_background_ = 0;  // Requests that nobody may ever wait for.

  std::mutex mutex_;
  std::condition_variable followers_wake_;
  Duration timeout_;
  bool driving_ = false;
  // Also after a failure, so that a call tests one flag. Without the mutex it is only a hint.
  std::atomic<bool> refuses_calls_ = false;
  // Written under the mutex, and read by the driving thread without it as a hint to take it.
  std::atomic<unsigned> followers_ = 0;
  std::atomic<bool> has_incoming_ = false;
  std::atomic<std::uint64_t> ends_ = 0;  // Only the driving thread writes it.
  Queue incoming_;
  Handover handover_;
  std::optional<Failure> failure_, unmatched_;
  std::vector<int> stragglers_;
  FlightRecorder recorder_;
  std::uint64_t passed_after_ = 0, passed_to_ = 0;  // The latest run of calls that were not its.
  std::size_t footprint_ = 0;                       // As the trimmer knows it.
  std::atomic<bool> is_waiting_ = false;
};

}  // namespace plait
