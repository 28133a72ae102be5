// The TCP sockets on which a process listens, and the choice of their port.
//
// A process uses one port number on all its addresses for as long as it can. Otherwise two
// processes could each take the other's number on a second address, and then neither would have a
// number that is free on both.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "system/process.h"

namespace plait {

struct Listener {
  ~Listener();

  std::string host;  // Numeric.
  int port;
  Descriptor socket;
  // Keeps other processes of Plait from taking this number on any address. Null if Linux chose it.
  std::shared_ptr<Descriptor> claim;
};

using Listeners = std::vector<std::shared_ptr<Listener>>;

// Returns a listener for each of `hosts`, all on one of `ports`, or on any port if that is empty.
// It takes those that it can from `open`. Throws std::system_error if no port will do.
Listeners listen_on(const std::vector<std::string>& hosts, const std::vector<int>& ports,
                    const Listeners& open);

}  // namespace plait
