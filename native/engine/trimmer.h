// Keeps a pool's memory from growing with the number of its communicators.
//
// A communicator keeps the buffers that its calls have touched, since new pages cost more than most
// calls. Beyond a budget, those whose needs grew longest ago give theirs back, if they are idle.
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
  };

  // The client now holds so much. Others may be trimmed, on this thread.
  void note(Client&, std::size_t bytes);
  void remove(Client&);

 private:
  void forget(Client&);

  std::mutex mutex_;
  std::list<Client*> clients_;  // The one that grew last is at the end.
  std::size_t bytes_ = 0;
};

}  // namespace plait
