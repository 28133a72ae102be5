// The one thread that serves the control sockets of all communicators in the process. It never
// takes the GIL, so a rank answers for itself however busy or stuck its program is.
#pragma once

#include <mutex>
#include <thread>
#include <vector>

#include "system/process.h"

namespace plait {

class Control;

// Runs while the process has a communicator with peers.
class ControlThread {
 public:
  static ControlThread& get();

  void add(Control&);
  void remove(Control&);
  void wake() { ring(doorbell_); }

  // Needs the mutex.
  const std::vector<Control*>& controls() const { return controls_; }

  // Held while the thread serves. An engine's mutex may be taken under it, and never the reverse.
  std::mutex mutex;

 private:
  void run();

  const unsigned depth_ = fork_depth;
  std::mutex membership_;
  std::vector<Control*> controls_;
  Descriptor doorbell_;
  std::thread thread_;
};

}  // namespace plait
