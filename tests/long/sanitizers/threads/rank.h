// One rank, which uses its engine as the bindings do.
#pragma once

#include <atomic>
#include <string_view>
#include <thread>

#include "tests/long/sanitizers/calls.h"
#include "tests/long/sanitizers/sites.h"

namespace plait::testing {

struct Launch {
  const char *script, *scenario;
  int rank;
  std::vector<Site> sites;
  std::vector<int> control_sockets;
  std::atomic<int>* arrivals;
};

extern "C" [[gnu::visibility("default")]] void plait_rank(const Launch&);

class Rank {
 public:
  explicit Rank(const Launch&);

  // The same rank in another communicator, which shares the connections. All ranks must have made
  // it before any uses it, and before any closes another.
  std::unique_ptr<Rank> split() const;

  const Exercise& exercise(std::string_view plan) const;

  // These return whether the request succeeded.
  bool run(Request&);
  bool wait(Request&);

  void start(Request&);
  void expect_failure(Failure::Kind);

  // Waits for all ranks, without an order that ThreadSanitizer would count on.
  void meet();

  // Until it is stopped, asks what Python and `plait status` may ask from other threads.
  std::jthread observe();

  int next() const { return (number + 1) % size; }
  int previous() const { return (number + size - 1) % size; }

  Script script;
  const int number, size;
  std::vector<Exercise>& exercises;
  std::shared_ptr<Heap> heap;
  std::unique_ptr<Engine> engine;

 private:
  Rank(const Launch&, std::shared_ptr<Pool>);

  void query_status() const;

  const Launch& launch_;
  std::weak_ptr<Pool> pool_;
  std::atomic<int>& arrivals_;
  int meetings_ = 0;
};

void run_scenario(std::string_view name, Rank&);

}  // namespace plait::testing
