// Where `plait status` asks: an abstract Unix socket, so that not even SIGKILL leaves a trace.
//
// A visitor of the same user, or root, sends one byte and gets one answer. It can hold up nothing.
#pragma once

#include <poll.h>

#include <functional>
#include <list>
#include <string>
#include <vector>

#include "system/process.h"

namespace plait {

class Desk {
 public:
  // Stays closed if the name is empty or cannot be had: a job is worth more than its status.
  explicit Desk(const std::string& name);

  void watch(std::vector<pollfd>&) const;
  void serve(const std::function<std::string(char question)>& answer);

 private:
  struct Visitor {
    Descriptor socket;
    std::string unsent = {};  // Empty until it has asked.
  };

  void admit();

  Descriptor listener_;
  std::list<Visitor> visitors_;
};

}  // namespace plait
