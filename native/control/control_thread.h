// The one thread that serves the control sockets of all pools in the process. It never
// takes the GIL, so a rank answers for itself however busy or stuck its program is.
#pragma once

#include <mutex>
#include <thread>
#include <vector>

#include "system/process.h"

namespace plait {

class ControlSockets;

// Runs while the process has a pool with peers.
class ControlThread {
 public:
  static ControlThread& get();

  static std::unique_lock<std::mutex> hold() { return std::unique_lock(get().mutex); }

  void add(ControlSockets&);
  void remove(ControlSockets&);
  void wake() { ring(doorbell_); }

  // Needs the mutex.
  const std::vector<ControlSockets*>& pools() const { return pools_; }

  // Held while the thread serves. An engine's mutex may be taken under it, and never the reverse.
  std::mutex mutex;

 private:
  void run();

  const unsigned depth_ = fork_depth;
  std::mutex membership_;
  std::vector<ControlSockets*> pools_;
  Descriptor doorbell_;
  std::thread thread_;
};

}  // namespace plait
