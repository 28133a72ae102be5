// Stands in for start-up, for ranks that are all in one process.
#pragma once

#include <memory>
#include <vector>

#include "engine/engine.h"
#include "tests/long/sanitizers/script.h"

namespace plait::testing {

inline constexpr Key kKey{1, 2};

// What a rank brings to start-up. These are plain numbers, which make_connections duplicates.
struct Site {
  int memory, doorbell;
  int listener, port;  // On loopback.
  bool uses_cma = false;
};

std::vector<Site> make_sites(const Script&);

std::unique_ptr<Connections> make_connections(const Script&, const std::vector<Site>&, int rank);

// It takes over the control sockets. Those that are negative open on first use.
std::unique_ptr<Engine> make_engine(std::unique_ptr<Connections>,
                                    const std::vector<int>& control_sockets, Duration timeout,
                                    bool oversubscribed, std::string status_socket = {});

}  // namespace plait::testing
