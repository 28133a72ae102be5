// Stands in for start-up, for ranks that are all in one process.
#pragma once

#include <memory>
#include <vector>

#include "engine/engine.h"
#include "tests/long/sanitizers/script.h"

namespace plait::testing {

inline constexpr Key kKey{1, 2};

// What a rank brings to start-up. These are plain numbers, which connect_sites duplicates.
struct Site {
  int memory, doorbell;
  int listener, port;  // On loopback.
  bool uses_cma = false;
};

std::vector<Site> make_sites(const Script&);

std::unique_ptr<ConnectionPool> connect_sites(const Script&, const std::vector<Site>&, int rank);

// It takes over the control sockets. Those that are negative open on first use.
std::shared_ptr<Pool> make_pool(std::unique_ptr<ConnectionPool>,
                                const std::vector<int>& control_sockets,
                                const std::string& status_socket = {});

// For a communicator of all ranks. They must make theirs in the same order, so that their contexts
// are alike.
std::unique_ptr<Connections> make_connections(const Script&, ConnectionPool&);
std::unique_ptr<Engine> make_engine(std::shared_ptr<Pool>, std::unique_ptr<Connections>,
                                    Duration timeout, bool oversubscribed);

}  // namespace plait::testing
