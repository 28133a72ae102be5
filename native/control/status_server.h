// Answers `plait status` on an abstract Unix socket, so that not even SIGKILL leaves a trace.
//
// A client of the same user, or root, sends one question and gets one answer. It can hold up
// nothing.
#pragma once

#include <poll.h>

#include <cstdint>
#include <functional>
#include <list>
#include <string>
#include <vector>

#include "system/process.h"

namespace plait {

// On the socket it is one number: twice the context, plus one for `probes`.
struct StatusQuestion {
  std::uint64_t context;  // If it names no communicator, the answer lists them all.
  bool probes;
};

class StatusServer {
 public:
  // Stays closed if the name is empty or cannot be had: a job is worth more than its status.
  explicit StatusServer(const std::string& name);

  void watch(std::vector<pollfd>&) const;
  void serve(const std::function<std::string(StatusQuestion)>& answer);

 private:
  struct Client {
    Descriptor socket;
    std::string unsent = {};  // Empty until it has asked.
  };

  void admit();

  Descriptor listener_;
  std::list<Client> clients_;
};

}  // namespace plait
