#include "engine/progress_thread.h"

#include <sched.h>

#include <algorithm>

namespace plait {

namespace {

// While clients keep being added, the thread wakes so often by itself, so that nobody need wake it.
// That takes about a hundredth of a core.
constexpr Duration kTick = 1ms, kTicksFor = 4 * kTick;

}  // namespace

ProgressThread::~ProgressThread() {
  if (!thread_.joinable()) return;
  {
    std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  wake_.notify_one();
  sleepers_.stir();
  thread_.join();
}

void ProgressThread::start() {
  std::lock_guard lock(mutex_);
  if (!thread_.joinable()) thread_ = start_thread("plait-progress", [this] { run(); });
}

bool ProgressThread::add(Client& client, bool may_defer) {
  // The turn that is due comes by the next tick. It takes the engine's mutex, and so sees all.
  if (may_defer && client.is_due_.load(std::memory_order_relaxed)) return true;
  std::unique_lock lock(mutex_);
  client.is_due_ = has_had_add_ = true;
  if (!client.place_) client.place_ = clients_.insert(clients_.end(), &client);
  if (may_defer && is_ticking_ && !is_awake_) return true;
  if (std::exchange(is_awake_, true)) return false;
  const bool is_asleep = is_asleep_;
  lock.unlock();
  is_asleep ? sleepers_.stir() : wake_.notify_one();
  return false;
}

// Comes just before a sleep.
Time ProgressThread::next_tick() {
  const Time now = Clock::now();
  if (std::exchange(has_had_add_, false)) ticks_until_ = now + kTicksFor;
  is_awake_ = false;
  is_ticking_ = now < ticks_until_;
  return is_ticking_ ? now + kTick : now + 24h;
}

void ProgressThread::remove(Client& client) {
  std::unique_lock lock(mutex_);
  turn_ended_.wait(lock, [&] { return serving_ != &client; });
  if (client.place_) clients_.erase(*std::exchange(client.place_, std::nullopt));
}

void ProgressThread::run() {
  std::unique_lock lock(mutex_);
  while (true) {
    if (clients_.empty())
      wake_.wait_until(lock, next_tick(), [&] { return stopping_ || is_awake_; });
    is_awake_ = true;
    if (stopping_) return;
    const bool yields = give_turns(lock);
    if (yields) {
      lock.unlock();
      sched_yield();
      lock.lock();
    }
    if (!clients_.empty()) await_news(lock);
  }
}

// Returns whether to yield: some client is waiting, and none is moving.
bool ProgressThread::give_turns(std::unique_lock<std::mutex>& lock) {
  using enum Turn::State;
  bool any_waiting = false, any_moving = false;
  const Time now = Clock::now();
  for (auto next = clients_.begin(); next != clients_.end();) {
    Client& client = **next;
    if (!client.needs_turn() && now < client.alarm_) {
      ++next;
      continue;
    }
    const bool is_alone = clients_.size() == 1;
    client.is_due_ = false;
    serving_ = &client;
    lock.unlock();
    client.fds_.clear();
    const Turn turn = client.take_turn(is_alone, client.fds_);
    lock.lock();
    serving_ = nullptr;
    turn_ended_.notify_all();
    client.alarm_ = turn.alarm;
    any_waiting |= turn.state == waiting;
    any_moving |= turn.state == moving;
    ++next;
    if (turn.state == done && !client.is_due_) {
      clients_.erase(*std::exchange(client.place_, std::nullopt));
    }
  }
  return any_waiting && !any_moving;
}

// Sleeps if all clients do. Otherwise it only looks at the descriptors of those that do.
void ProgressThread::await_news(std::unique_lock<std::mutex>& lock) {
  Time alarm = Time::max();
  polled_.clear();
  for (const Client* client : clients_) {
    alarm = std::min(alarm, client->needs_turn() ? Time{} : client->alarm_);
    polled_.add(client->fds_);
  }
  const std::span<pollfd> fds = polled_.merge();
  const bool sleeps = is_asleep_ = alarm > Clock::now();
  if (!sleeps && fds.empty()) return;
  if (sleeps) alarm = std::min(alarm, next_tick());
  lock.unlock();
  if (sleeps) {
    sleepers_.sleep(fds, alarm, [&] {
      std::lock_guard guard(mutex_);
      return stopping_ || std::ranges::any_of(clients_, &Client::needs_turn);
    });
  } else {
    polled_.poll({});
  }
  lock.lock();
  is_asleep_ = false;
  is_awake_ = true;
  // One client is enough for a socket: it reads or writes for all, and rings those that it serves.
  for (Client* client : clients_) {
    for (const pollfd& fd : client->fds_) {
      if (polled_.take(fd)) client->is_due_ = true;
    }
  }
}

}  // namespace plait
