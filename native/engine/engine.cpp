#include "engine/engine.h"

#include "engine/connect.h"
#include "system/limits.h"

namespace plait {

namespace {

// Waking a sleeper takes tens of microseconds, which ranks in step must not pay for small skews.
constexpr SpinPolicy kWithOwnCore{20us, 2ms}, kOversubscribed{0us, 500us};

// The progress thread shares a core with the caller's computation.
constexpr SpinPolicy kInBackground{0us, 20us};

constexpr std::size_t kHistory = 64;  // Calls that `plait status` can show.

// A GPU may be this many calls behind its host, whose driver then makes a launch wait.
constexpr std::size_t kQueuedKernels = 4096;

// Passes between two looks at the clock, which costs more than a pass that finds nothing.
constexpr unsigned kPassesPerLook = 32;

// The progress thread looks at least this often, to notice that a receive has come to be wanted.
constexpr Duration kLongestBackgroundSleep = 100ms;

}  // namespace

Engine::Engine(std::shared_ptr<Pool> pool, std::unique_ptr<Connections> connections,
               const Settings& settings, std::unique_ptr<Trace> trace)
    : ProgressThread::Client(connections->doorbell),
      spin_policy_(settings.oversubscribed ? kOversubscribed : kWithOwnCore),
      issue_spin_(connections->is_on_one_host() ? spin_policy_.spin : Duration::zero()),
      rank_(connections->rank),
      shown_issued_(connections->status.issued),
      pool_(std::move(pool)),
      trace_(std::move(trace)),
      timeout_(settings.timeout),
      recorder_(settings.first_sequence) {
  shown_issued_.store(recorder_.issued(), std::memory_order_relaxed);
  // Last, because the control thread may ask for a report at once.
  progress_ = std::make_unique<ProgressEngine>(static_cast<Host&>(*this), std::move(connections),
                                               pool_->control, settings);
}

Engine::~Engine() { close(); }

void Engine::connect(Plan& plan) try {
  std::lock_guard lock(mutex_);
  if (!failure_) plait::connect(plan, progress_->connections());  // Or else it will never run.
} catch (const LimitError& error) {
  // The peers are in the call, or will be, and must learn why this rank is not.
  abort({.kind = Failure::Kind::broken, .ranks = {rank_}, .detail = error.what()});
}

inline bool Engine::issue(Request& request) {
  if (refuses_calls_) [[unlikely]] {
    if (failure_ || request.kind <= Request::Kind::receive) {
      request.state.store(Request::State::failed, std::memory_order_release);
      return false;
    }
  }
  request.timeout = timeout_;
  if (trace_) [[unlikely]] {
    request.issued_at = Clock::now();
  }
  if (request.stuck) [[unlikely]] {
    return true;
  }
  if (request.kind == Request::Kind::collective) [[likely]] {
    shown_issued_.store(request.sequence = recorder_.add(request.call), std::memory_order_relaxed);
  } else if (request.kind <= Request::Kind::receive) {
    if (request.probe != Request::Probe::immediate) recorder_.add_p2p(request);
  } else if (request.kind == Request::Kind::audit) {
    request.sequence = recorder_.issued();
  }
  return true;
}

void Engine::enqueue(Request& request) {
  incoming_.push(request);
  has_incoming_.store(true, std::memory_order_relaxed);
  if (driving_) progress_->connections().doorbell.ring();
}

std::uint64_t Engine::pass_over(const Call& call) {
  if (refuses_calls_) return recorder_.issued();
  const std::uint64_t sequence = recorder_.add(call);
  shown_issued_.store(sequence, std::memory_order_relaxed);
  if (std::exchange(passed_to_, sequence) != sequence - 1) passed_after_ = sequence - 1;
  // The progress engine has then finished all that it was given, and stores nothing meanwhile.
  if (recorder_.finished.load(std::memory_order_relaxed) >= passed_after_) {
    recorder_.finished.store(sequence, std::memory_order_relaxed);
  }
  return sequence;
}

void Engine::refuse(const Name& name) {
  std::lock_guard lock(mutex_);
  pass_over({.digest = name.digest, .name = &name, .shape = {}});
}

std::uint64_t Engine::note(const Call& call) {
  std::lock_guard lock(mutex_);
  recorder_.keep(kQueuedKernels);
  return pass_over(call);
}

std::uint64_t Engine::issued() {
  std::lock_guard lock(mutex_);
  return recorder_.issued();
}

std::uint64_t Engine::calls() {
  std::lock_guard lock(mutex_);
  return recorder_.calls();
}

void Engine::set_timeout(Duration timeout) {
  std::lock_guard lock(mutex_);
  timeout_ = timeout;
}

void Engine::submit(Request& request) {
  std::lock_guard lock(mutex_);
  if (issue(request)) enqueue(request);
}

void Engine::start_background() {
  std::lock_guard lock(mutex_);
  if (!failure_) pool_->progress_thread.start();
}

void Engine::submit_to_background(Request& request) {
  std::unique_lock lock(mutex_);
  if (!issue(request)) return;
  handover_.note_return();
  request.in_background = true;
  const bool is_alone = in_background_.fetch_add(1, std::memory_order_relaxed) == 0;
  if (driving_) return enqueue(request);
  const bool is_collective = request.kind == Request::Kind::collective;
  const bool has_incoming = !incoming_.empty();
  // Behind another collective it stays in the queue, where it can join a Pipeline.
  // So does a receive, since a send is likely to follow, whose RTS should precede the CTS.
  if (is_collective ? progress_->has_collective() || has_incoming
                    : request.kind == Request::Kind::receive) {
    enqueue(request);
    return hand_to_progress_thread();
  }
  driving_ = true;
  lock.unlock();
  if (has_incoming) take_requests();
  // The first messages leave now, and a short collective of ranks in step is over at once.
  const bool spins = is_alone && is_collective && request.is_brief();
  work_briefly(request, spins ? issue_spin_ : Duration::zero());
  lock.lock();
  step_down();
}

bool Engine::run_briefly(Request& request, Request* beside) {
  std::unique_lock lock(mutex_);
  if (beside) issue(*beside);  // Both fail, or neither.
  if (!issue(request)) return true;
  if (driving_ || !progress_->idle() || incoming_.front()) [[unlikely]] {
    if (beside) enqueue(*beside);
    enqueue(request);
    return false;
  }
  driving_ = true;
  lock.unlock();
  if (beside) progress_->start(*beside);
  work_briefly(request, spin_policy_.spin);
  lock.lock();
  step_down();
  return request.ended();
}

inline void Engine::work_briefly(Request& request, Duration spin) {
  goal_ = &request;
  ProgressEngine& progress = *progress_;
  progress.start(request);
  const unsigned passes = spin == Duration::zero() ? 1 : kPassesPerLook;
  do {
    for (unsigned pass = 0; pass < passes && !request.ended(); ++pass) progress.pass();
  } while (!request.ended() && passes > 1 && progress.spinning({spin, {}}, Clock::now()));
}

void Engine::poll(const Request* goal) {
  std::unique_lock lock(mutex_);
  if (driving_ || failure_) return;
  handover_.note_return();
  driving_ = true;
  lock.unlock();
  if (has_incoming_.load(std::memory_order_relaxed)) take_requests();
  goal_ = goal;
  unsigned passes = goal && spin_policy_.spin > Duration::zero() ? kPassesPerLook : 1;
  // The caller has the GIL, and a pass that moves may have taken long over another request.
  for (unsigned moves = progress_->pass(); --passes && moves < 3 && !goal->ended();) {
    moves += progress_->pass();
  }
  lock.lock();
  // The caller of a wait that has ended may not come back.
  if (goal && goal->ended()) return step_down();
  if (stop_driving() && in_background_ && !failure_) pool_->progress_thread.add(*this, true);
}

bool Engine::wait(Request& request, Time until) {
  return wait_until(&request, until, [&] { return request.ended(); });
}

void Engine::wait_for_end(std::uint64_t before, Time until) {
  wait_until(nullptr, until, [&] { return ends() != before || failure_; });
}

template <typename Done>
bool Engine::wait_until(const Request* goal, Time until, Done done) {
  std::unique_lock lock(mutex_);
  handover_.note_return();
  if (driving_ && !done()) {
    followers_.fetch_add(1, std::memory_order_relaxed);
    progress_->connections().doorbell.ring();  // The progress thread gives way.
    followers_wake_.wait_until(lock, until, [&] { return !driving_ || done(); });
    followers_.fetch_sub(1, std::memory_order_relaxed);
    if (driving_) return done();
  }
  if (done()) {
    if (!driving_) hand_to_progress_thread();
    return true;
  }
  driving_ = true;
  lock.unlock();

  goal_ = goal;
  progress_->connections().doorbell.disarm();  // The progress thread may have gone to sleep on it.
  drive(spin_policy_, until, done);
  std::vector<int> stragglers;
  if (!done()) stragglers = progress_->stragglers();

  lock.lock();
  stragglers_ = std::move(stragglers);
  step_down();
  return done();
}

template <typename Done>
void Engine::drive(const SpinPolicy& policy, Time until, Done done) {
  ProgressEngine& progress = *progress_;
  for (bool spinning = policy.spin > Duration::zero();;) {
    if (has_incoming_.load(std::memory_order_relaxed)) take_requests();
    for (unsigned pass = 0; pass < kPassesPerLook; ++pass) {
      const bool moved = progress.pass();
      if (done() || progress.failure()) return;
      if (!moved && !spinning) break;
    }
    const Time now = Clock::now();
    spinning = progress.spinning(policy, now);
    if (!progress.wait(policy, now, until) || now >= until) return;
  }
}

void Engine::take_requests() {
  std::unique_lock lock(mutex_);
  Queue requests = std::exchange(incoming_, {});
  has_incoming_.store(false, std::memory_order_relaxed);
  lock.unlock();
  while (Request* request = requests.pop()) progress_->start(*request);
}

ProgressThread::Turn Engine::take_turn(bool is_alone, std::vector<pollfd>& fds) {
  using enum ProgressThread::Turn::State;
  const auto is_needless = [&] {
    return !in_background_ || followers_.load(std::memory_order_relaxed);
  };
  std::unique_lock lock(mutex_);
  // Another thread that drives hands back what it leaves.
  if (failure_ || driving_ || is_needless()) return {done};
  driving_ = true;
  lock.unlock();

  ProgressEngine& progress = *progress_;
  if (has_incoming_.load(std::memory_order_relaxed)) take_requests();
  ProgressThread::Turn turn{moving};
  unsigned passes = 0;
  while (passes < (is_alone ? kPassesPerLook : 1) && !is_needless() && progress.pass()) ++passes;
  if (passes) progress.connections().doorbell.disarm();
  if (!is_needless()) {
    const Time now = Clock::now();
    const ProgressEngine::Pause pause = progress.consider(kInBackground, now);
    if (pause == ProgressEngine::Pause::yield && !passes) turn = {waiting};
    if (pause == ProgressEngine::Pause::sleep) {
      turn = {asleep, std::min(progress.prepare_sleep(fds), now + kLongestBackgroundSleep)};
    }
  }

  lock.lock();
  stop_driving();
  if (failure_ || is_needless()) return {done};
  return turn;
}

inline void Engine::step_down() {
  if (stop_driving()) hand_to_progress_thread();
}

// Returns false if a follower is there to take over.
inline bool Engine::stop_driving() {
  if (progress_->failure()) [[unlikely]] {
    settle();
  } else if (progress_->footprint() != footprint_) [[unlikely]] {
    pool_->trimmer.note(*this, footprint_ = progress_->footprint());
  }
  goal_ = nullptr;
  driving_ = false;
  if (!followers_.load(std::memory_order_relaxed)) return true;
  followers_wake_.notify_all();
  return false;
}

inline void Engine::hand_to_progress_thread() {
  if (!in_background_ || failure_) return;
  if (pool_->progress_thread.add(*this, handover_.is_deferred())) handover_.note_deferral();
}

bool Engine::try_trim() {
  std::unique_lock lock(mutex_, std::try_to_lock);
  if (!lock || failure_ || driving_ || !progress_->idle()) return false;
  progress_->trim();
  footprint_ = 0;
  return true;
}

void Engine::settle() {
  failure_ = progress_->failure();
  unmatched_ = progress_->unmatched();
  refuses_calls_ = true;
  recorder_.note_wait(nullptr);
  pool_->trimmer.remove(*this);  // A late peer may still be reading its buffers.
  is_waiting_.store(false, std::memory_order_relaxed);
  std::vector<Request*> requests = progress_->abandon();
  while (Request* request = incoming_.pop()) requests.push_back(request);
  for (Request* request : requests) {
    if (trace_) trace_->add_end(*request, false);
    end(*request, Request::State::failed);
  }
}

inline void Engine::end(Request& request, Request::State state) {
  request.state.store(state, std::memory_order_release);
  ends_.store(ends_.load(std::memory_order_relaxed) + 1, std::memory_order_release);
}

void Engine::finish(Request& request) {
  if (&request == recorder_.still()) [[unlikely]] {
    note_wait({});
  }
  if (trace_) [[unlikely]] {
    trace_->add_end(request, true);
  }
  if (request.in_background) --in_background_;
  if (request.kind == Request::Kind::collective && !request.stuck) {
    recorder_.finished.store(request.sequence, std::memory_order_relaxed);
  }
  if (&request == goal_) return end(request, Request::State::done);
  std::lock_guard lock(mutex_);
  end(request, Request::State::done);
  if (followers_.load(std::memory_order_relaxed)) followers_wake_.notify_all();
}

void Engine::cancel(Request& request) {
  if (&request == recorder_.still()) note_wait({});
  if (trace_) trace_->add_end(request, false);
  if (request.in_background) --in_background_;
  std::lock_guard lock(mutex_);
  end(request, Request::State::failed);
  followers_wake_.notify_all();
}

void Engine::note_wait(const Wait& wait) {
  if (!wait.request && !recorder_.still()) return;
  std::lock_guard lock(mutex_);
  is_waiting_.store(wait.request, std::memory_order_relaxed);
  if (recorder_.note_wait(wait.request, wait.since, wait.blockers) && trace_) {
    trace_->add_wait(*wait.request, wait.blockers);
  }
}

bool Engine::claim_warning() {
  std::lock_guard lock(mutex_);
  return recorder_.claim_warning(rank_ == 0);
}

Record Engine::record(std::uint64_t subject) {
  std::lock_guard lock(mutex_);
  return recorder_.record(subject);
}

RankStatus Engine::status() {
  std::lock_guard lock(mutex_);
  RankStatus status = recorder_.status();
  if (failure_) status.failure = name_of(failure_->kind);
  return status;
}

std::vector<std::string> Engine::history() {
  std::lock_guard lock(mutex_);
  return recorder_.history(kHistory);
}

bool Engine::carry_out(Request::Kind kind) {
  Request request;
  request.kind = kind;
  submit(request);
  // Nothing rings when the deadline of an audit passes.
  while (!wait(request, Clock::now() + 50ms)) {
  }
  return request.state.load(std::memory_order_acquire) == Request::State::done;
}

void Engine::refuse_calls() {
  std::lock_guard lock(mutex_);
  refuses_calls_ = true;
}

void Engine::abort(Failure reason, Request::Kind kind) {
  Request stop;
  stop.kind = kind;
  stop.reason = &reason;
  submit(stop);
  while (!wait(stop, Clock::now() + 1s)) {
  }
}

void Engine::close() {
  abort({.kind = Failure::Kind::closed});
  // From here on nothing is issued, so no thread drives or touches the progress engine.
  std::unique_lock closing(closing_);
  std::unique_lock lock(mutex_);
  // They end in the opposite order: peers need not wait for the trace's last write.
  const std::unique_ptr<Trace> trace = std::move(trace_);
  const std::shared_ptr<Pool> pool = std::move(pool_);
  const std::unique_ptr<ProgressEngine> progress = std::move(progress_);
  lock.unlock();
  closing.unlock();
  if (!pool) return;
  pool->progress_thread.remove(*this);
}

const Failure* Engine::failure() {
  std::lock_guard lock(mutex_);
  return failure_ ? &*failure_ : nullptr;
}

const Failure* Engine::unmatched() {
  std::lock_guard lock(mutex_);
  return unmatched_ ? &*unmatched_ : nullptr;
}

std::vector<int> Engine::stragglers() {
  std::lock_guard lock(mutex_);
  return stragglers_;
}

}  // namespace plait
