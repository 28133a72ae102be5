// The thread that works on a pool's asynchronous calls while nobody waits for them. Its
// communicators take turns, so that any number of them need only this one.
#pragma once

#include <condition_variable>
#include <list>
#include <mutex>
#include <thread>

#include "transport/doorbell.h"

namespace plait {

class ProgressThread {
 public:
  // How a turn has ended.
  struct Turn {
    enum class State {
      done,     // It needs no more turns until it is added again.
      moving,   // It wants the next at once,
      waiting,  // or after a yield,
      asleep,   // or once its doorbell or a descriptor says so, and at `alarm` at the latest.
    };

    State state;
    Time alarm = {};
  };

  class Client {
   public:
    explicit Client(const Doorbell& doorbell) : doorbell_(doorbell) {}

    // A turn is short if others want theirs. For a sleep, it fills in what to poll.
    virtual Turn take_turn(bool is_alone, std::vector<pollfd>&) = 0;

   protected:
    ~Client() = default;

   private:
    friend class ProgressThread;

    bool needs_turn() const { return is_due_ || !doorbell_.is_armed(); }

    // Under the thread's mutex, but for `fds_` during a turn.
    const Doorbell& doorbell_;
    std::optional<std::list<Client*>::iterator> place_;
    std::atomic<bool> is_due_ = false;  // `add` also reads it without.
    Time alarm_;
    std::vector<pollfd> fds_;
  };

  explicit ProgressThread(Sleepers& sleepers) : sleepers_(sleepers) {}
  ~ProgressThread();

  // Must come before the first `add`.
  void start();

  // The client gets a turn soon: at once, or if that may be deferred, within a millisecond. Returns
  // whether it was. This may be called under an engine's mutex.
  bool add(Client&, bool may_defer);

  // Waits for its turn to end, if it has one.
  void remove(Client&);

 private:
  void run();
  Time next_tick();
  bool give_turns(std::unique_lock<std::mutex>&);
  void await_news(std::unique_lock<std::mutex>&);

  Sleepers& sleepers_;
  std::mutex mutex_;
  std::condition_variable wake_, turn_ended_;
  std::list<Client*> clients_;
  const Client* serving_ = nullptr;
  bool is_asleep_ = false, stopping_ = false;
  bool is_awake_ = true;      // Or has been woken.
  bool is_ticking_ = false;   // Its present sleep, or else its latest, ends by a tick.
  bool has_had_add_ = false;  // Since that sleep began.
  Time ticks_until_;
  PollSet polled_;
  std::thread thread_;
};

}  // namespace plait
