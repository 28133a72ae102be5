#include "transport/fabric/fabric.h"

#include <sys/timerfd.h>

#include <algorithm>

namespace plait {

namespace {

// The attendant steps in when the progress engine has been away for one or two of these.
constexpr Duration kTick = 2ms;

// Without a descriptor to wait on, a sleep lasts an eighth of the quiet before it, within these.
constexpr Duration kShortestNap = 50us, kLongestNap = 10ms;

// Stalls are counted this often. A much longer gap means that this process was suspended, perhaps
// with its whole job, and only a part of it counts against a peer.
constexpr Duration kStallCheck = 100ms, kLongestGap = 3 * kStallCheck;

constexpr Duration kForEver = Duration::max();

}  // namespace

std::vector<Offer> Fabric::offers(std::size_t longest_message) {
  return find_offers(sizeof(Envelope) + longest_message);
}

std::shared_ptr<Fabric> Fabric::open(const Offer& offer, int rank, int ranks, const Key& key,
                                     std::size_t longest_message) {
  std::unique_ptr<FabricPort> port = open_port(offer, ranks, sizeof(Envelope) + longest_message);
  return {new Fabric(std::move(port), rank, ranks, key, longest_message),
          [depth = fork_depth](Fabric* fabric) {
            if (depth == fork_depth) delete fabric;
          }};
}

Fabric::Fabric(std::unique_ptr<FabricPort> port, int rank, int ranks, const Key& key,
               std::size_t longest_message)
    : longest_message_(longest_message),
      alarm_(timerfd_create(CLOCK_MONOTONIC, TFD_NONBLOCK | TFD_CLOEXEC)),
      bell_(make_doorbell()),
      flow_(std::move(port), rank, ranks, key) {
  if (!alarm_) throw_errno("make a timer for libfabric's thread");
  attendant_ = start_thread("plait-fabric", [this] { attend(); });
}

Fabric::~Fabric() {
  std::unique_lock lock(mutex_);
  stopping_ = true;
  lock.unlock();
  ring(bell_);
  attendant_.join();
}

void Fabric::open_bulk(const Offer& offer, BulkLimits limits) {
  std::lock_guard lock(mutex_);
  bulk_ = std::make_unique<Bulk>(offer, limits);
}

std::string Fabric::name() {
  std::lock_guard lock(mutex_);
  return flow_.port().name();
}

void Fabric::meet(int peer, const std::string& name) {
  std::lock_guard lock(mutex_);
  flow_.meet(peer, name);
}

void Fabric::send_hello(int peer) {
  std::lock_guard lock(mutex_);
  take_over();
  flow_.send_hello(peer);
}

bool Fabric::has_heard(int peer) {
  std::lock_guard lock(mutex_);
  return flow_.peer(peer).heard;
}

void Fabric::forget(int peer) {
  std::lock_guard lock(mutex_);
  flow_.forget(peer);
  publish();
}

void Fabric::serve(const OpenContexts* contexts) {
  std::lock_guard lock(mutex_);
  flow_.serve(contexts);
}

void Fabric::close(std::uint64_t context) {
  std::lock_guard lock(mutex_);
  if (std::exchange(attended_, false)) ring(bell_);
  flow_.close(context);
}

// Any call of the provider may undo what the attendant did to be woken, so it must start again.
void Fabric::take_over() {
  if (trouble_) std::rethrow_exception(trouble_);
  driven_.store(true, std::memory_order_relaxed);
  watched_ = false;
  if (std::exchange(attended_, false)) ring(bell_);
}

void Fabric::drive() {
  take_over();
  progress();
}

void Fabric::progress() {
  if (flow_.progress()) publish();
  if (bulk_ && bulk_->progress()) publish();
  if (!flow_.has_outstanding()) return;
  const Time now = Clock::now();
  if (now - stalls_counted_ < kStallCheck) return;
  flow_.count_stalls(std::min(now - std::exchange(stalls_counted_, now), kLongestGap));
}

// Progress for one end also brings what others wait for, which the progress engine may have looked
// at already. So it may sleep only after a whole round without a change.
void Fabric::publish() {
  changed_ = stirred_ = true;
  if (std::exchange(watched_, false)) set_alarm({});
}

void Fabric::watch(std::vector<pollfd>& fds) {
  if (std::ranges::find(fds, alarm_.get(), &pollfd::fd) != fds.end()) return;
  std::lock_guard lock(mutex_);
  if (std::exchange(attended_, false)) ring(bell_);
  set_alarm(std::exchange(changed_, false) ? Duration::zero() : longest_sleep());
  watched_ = true;
  fds.push_back({alarm_.get(), POLLIN, 0});
  fds.push_back({flow_.port().descriptor(), POLLIN, 0});  // `poll` skips a negative one.
  fds.push_back({bulk_descriptor(), POLLIN, 0});
}

Duration Fabric::longest_sleep() {
  FabricPort::Sleep sleep = flow_.port().prepare_sleep();
  if (bulk_) sleep = std::min(sleep, bulk_->port().prepare_sleep());
  if (sleep == FabricPort::Sleep::not_yet) return {};
  if (sleep == FabricPort::Sleep::on_descriptor && !flow_.retrying()) {
    return flow_.has_outstanding() ? kStallCheck : bulk_ ? bulk_->longest_sleep() : kForEver;
  }
  const Time now = Clock::now();
  if (std::exchange(stirred_, false)) quiet_since_ = now;
  return std::clamp((now - quiet_since_) / 8, kShortestNap, kLongestNap);
}

// Setting a timer also takes back an earlier expiry. A time of zero would stop it.
void Fabric::set_alarm(Duration after) {
  itimerspec timer{};
  if (after != kForEver) timer.it_value = to_timespec(std::max<Duration>(after, 1ns));
  timerfd_settime(alarm_.get(), 0, &timer, nullptr);
}

void Fabric::attend() {
  pollfd fds[] = {
      {bell_.get(), POLLIN, 0}, {flow_.port().descriptor(), POLLIN, 0}, {-1, POLLIN, 0}};
  for (bool rung = false;;) {
    Duration sleep = kTick;
    bool on_duty = !driven_.exchange(false, std::memory_order_relaxed);
    // A busy progress engine is spared the contention for the mutex.
    if (on_duty || rung) {
      std::lock_guard lock(mutex_);
      if (stopping_) return;
      try {
        if (on_duty) progress();
        if (on_duty) sleep = longest_sleep();
        attended_ = on_duty;
        fds[2].fd = bulk_descriptor();
      } catch (const std::exception&) {
        trouble_ = std::current_exception();
        return publish();
      }
    }
    const timespec limit = to_timespec(sleep);
    ppoll(fds, on_duty ? std::size(fds) : 1, sleep == kForEver ? nullptr : &limit, nullptr);
    if ((rung = fds[0].revents)) clear(bell_);
  }
}

}  // namespace plait
