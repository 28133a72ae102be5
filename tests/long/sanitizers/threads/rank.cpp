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

void plait_rank(const Launch& launch) {
  Rank rank(launch);
  run_scenario(launch.scenario, rank);
  rank.engine->close();
}

Rank::Rank(const Launch& launch)
    : script(read_script(launch.script)),
      number(launch.rank),
      size(script.size()),
      exercises(script.exercises[number]),
      status_socket_("plait-sanitizers-" + std::to_string(getpid()) + "-" + std::to_string(number)),
      arrivals_(*launch.arrivals) {
  std::unique_ptr<Connections> connections = make_connections(script, launch.sites, number);
  heap = std::make_unique<Heap>(connections->own(), number);
  // Half of the ranks spin.
  engine =
      make_engine(std::move(connections), launch.control_sockets, 60s, number % 2, status_socket_);
  for (Exercise& exercise : exercises) engine->connect(exercise.plan);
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
  const socklen_t length = offsetof(sockaddr_un, sun_path) + 1 +
                           status_socket_.copy(address.sun_path + 1, status_socket_.size());
  const int client = socket(AF_UNIX, SOCK_STREAM, 0);
  char answer;
  if (connect(client, reinterpret_cast<sockaddr*>(&address), length)) {
    check(engine->failure(), "a rank answers status queries until it closes");
  } else if (send(client, "?", 1, MSG_NOSIGNAL) == 1) {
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
