#include "tests/long/sanitizers/threads/rank.h"

#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>

namespace plait {

// ThreadSanitizer would not see the wide accesses of the real one.
Copier find_copier() {
  return [](std::byte* target, const std::byte* source, std::size_t bytes) {
    std::memcpy(target, source, bytes);
  };
}

bool copies_without_fetching() { return false; }

}  // namespace plait

namespace plait::testing {

namespace {

std::string status_socket(int rank) {
  return "plait-sanitizers-" + std::to_string(getpid()) + "-" + std::to_string(rank);
}

}  // namespace

void plait_rank(const Launch& launch) {
  Rank rank(launch);
  run_scenario(launch.scenario, rank);
  rank.engine->close();
}

Rank::Rank(const Launch& launch)
    : Rank(launch, make_pool(connect_sites(read_script(launch.script), launch.sites, launch.rank),
                             launch.control_sockets, status_socket(launch.rank))) {}

Rank::Rank(const Launch& launch, std::shared_ptr<Pool> pool)
    : script(read_script(launch.script)),
      number(launch.rank),
      size(script.size()),
      exercises(script.exercises[number]),
      launch_(launch),
      pool_(pool),
      arrivals_(*launch.arrivals) {
  std::unique_ptr<Connections> connections = make_connections(script, *pool->connections);
  heap = connections->heap;
  // Half of the ranks spin.
  engine = make_engine(std::move(pool), std::move(connections), 60s, number % 2);
  for (Exercise& exercise : exercises) engine->connect(exercise.plan);
}

std::unique_ptr<Rank> Rank::split() const {
  return std::unique_ptr<Rank>(new Rank(launch_, pool_.lock()));
}

const Exercise& Rank::exercise(std::string_view plan) const {
  const auto is_it = [&](const Exercise& each) { return each.plan.name == plan; };
  const auto found = std::ranges::find_if(exercises, is_it);
  check(found != exercises.end(), "the script has the plan " + std::string(plan));
  return *found;
}

bool Rank::run(Request& request) {
  if (std::max(request.input.bytes, request.output.bytes) > 64 * 1024) {
    engine->submit(request);
  } else {
    engine->run_briefly(request);
  }
  return wait(request);
}

bool Rank::wait(Request& request) {
  ++request.waiters;
  request.wanted = true;
  while (!request.ended()) engine->wait(request, Clock::now() + 50ms);
  --request.waiters;
  return request.state.load(std::memory_order_relaxed) == Request::State::done;
}

void Rank::start(Request& request) {
  engine->start_background();
  engine->submit_to_background(request);
}

void Rank::expect_failure(Failure::Kind kind) {
  const Failure* failure = engine->failure();
  check(failure, "rank " + std::to_string(number) + " has failed");
  check(failure->kind == kind, "rank " + std::to_string(number) + " has not failed with kind " +
                                   std::to_string(static_cast<int>(failure->kind)) + ": " +
                                   failure->detail);
}

std::jthread Rank::observe() {
  return std::jthread([this](std::stop_token stop) {
    for (; !stop.stop_requested(); std::this_thread::sleep_for(2ms)) {
      engine->set_timeout(60s);
      engine->stragglers();
      engine->failure();
      engine->claim_warning();
      engine->with_control([](Control& control) {
        control.post({"a message"});
        control.take_messages();
        control.beat(0);
        control.peer_states();
        control.statuses();
      });
      query_status();
    }
  });
}

void Rank::query_status() const {
  sockaddr_un address{AF_UNIX, {}};
  const std::string name = status_socket(number);
  const socklen_t length =
      offsetof(sockaddr_un, sun_path) + 1 + name.copy(address.sun_path + 1, name.size());
  const int client = socket(AF_UNIX, SOCK_STREAM, 0);
  const std::uint64_t question = 2 * kFirstContext.number + 1;
  char answer;
  if (connect(client, reinterpret_cast<sockaddr*>(&address), length)) {
    check(engine->failure(), "a rank answers status queries until it closes");
  } else if (send(client, &question, sizeof question, MSG_NOSIGNAL) > 0) {
    recv(client, &answer, 1, 0);
  }
  close(client);
}

void Rank::meet() {
  arrivals_.fetch_add(1, std::memory_order_relaxed);
  for (++meetings_; arrivals_.load(std::memory_order_relaxed) < meetings_ * size;) {
    std::this_thread::sleep_for(200us);
  }
}

}  // namespace plait::testing
