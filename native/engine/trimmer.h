// Keeps a pool's memory from growing with the number of its communicators.
//
// A communicator keeps the buffers that its calls have touched, since new pages cost more than most
// calls. Beyond a budget, those whose needs grew longest ago give theirs back, if they are idle.
// The latest few are spared, and more while the program turns out to use more in a cycle.
#pragma once

#include <cstddef>
#include <list>
#include <mutex>
#include <optional>

namespace plait {

class Trimmer {
 public:
  class Client {
   public:
    // Returns false if it is busy. It must not wait for a lock.
    virtual bool try_trim() = 0;

   protected:
    ~Client() = default;

   private:
    friend class Trimmer;
    std::optional<std::list<Client*>::iterator> place_;
    std::size_t bytes_ = 0;
    std::optional<std::size_t> trims_before_;  // Its own, until it needs memory again.
  };

  // The client now holds so much. Others may be trimmed, on this thread.
  void note(Client&, std::size_t bytes);
  void remove(Client&);

 private:
  static constexpr std::size_t kFewestSpared = 8, kMostSpared = 64;

  void forget(Client&);

  std::mutex mutex_;
  std::list<Client*> clients_;  // The one that grew last is at the end.
  std::size_t bytes_ = 0;
  std::size_t spared_ = kFewestSpared;  // However much they hold.
  std::size_t trims_ = 0, cycle_seen_at_ = 0;
};

}  // namespace plait
