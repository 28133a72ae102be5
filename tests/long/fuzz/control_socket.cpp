// Frames: by themselves, and on the control socket of an engine that waits for its peer.

#include <sys/socket.h>

#include "control/frames.h"
#include "tests/long/fuzz/input.h"
#include "tests/long/sanitizers/calls.h"

namespace plait::testing {

namespace {

std::optional<Frame> decode_or_refuse(std::string& bytes, int ranks) {
  try {
    return decode(bytes, ranks);
  } catch (const std::runtime_error&) {
    return std::nullopt;
  }
}

// A length that fits, and zeros for the fields that are left, are more than the fuzzer would guess.
std::string next_frame(Input& input) {
  const unsigned choice = input.below(8);
  std::string body(input.piece());
  if (choice == 7) return body;
  if (choice < 5) body.append(256, '\0');
  const std::uint32_t length = body.size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof length).append(body);
}

void check_failure(const Failure& failure, int ranks) {
  check(failure.kind <= Failure::Kind::closed, "a failure is of a known kind");
  for (int rank : failure.ranks) check(0 <= rank && rank < ranks, "a failure names ranks");
}

}  // namespace

void fuzz_frames(Input& input, World&) {
  const int ranks = 1 + input.below(8);
  for (std::string bytes; input;) {
    bytes += next_frame(input);
    while (const std::optional<Frame> frame = decode_or_refuse(bytes, ranks)) {
      if (const auto* failure = std::get_if<Failure>(&*frame)) check_failure(*failure, ranks);
      const std::string encoded = encode(*frame);
      std::string again = encoded;
      const std::optional<Frame> same = decode(again, ranks);
      check(same && again.empty() && encode(*same) == encoded, "a frame can be passed on");
    }
  }
}

// The ranks share memory here, so that the wait depends on the control socket alone.
void fuzz_control_socket(Input& input, World& world) {
  const Script near{world.script.buffer_bytes, {0, 0}, {}};
  static const std::vector<Site> sites = make_sites(near);
  Exercise only_waits{};
  only_waits.plan.parts = only_waits.plan.widest_step = 1;
  only_waits.plan.lanes = {{Step{.sources = {{Where::wire, 1, 0}}}}};

  int ends[2];
  check(!socketpair(AF_UNIX, SOCK_STREAM, 0, ends), "a control socket can be made");
  const Descriptor theirs(ends[1]);
  // With no time to wait, the rank asks its peer at once, and so looks at the reports.
  const Duration timeout = input.below(2) ? 0s : 60s;
  const std::shared_ptr<Pool> pool = make_pool(connect_sites(near, sites, 0), {-1, ends[0]});
  const std::unique_ptr<Engine> engine =
      make_engine(pool, make_connections(near, *pool->connections), timeout, true);
  engine->connect(only_waits.plan);
  Collective call(only_waits, 0, 0, 0);
  engine->submit(call.request);
  engine->wait(call.request, Clock::now());

  std::string bytes;
  // For the pool, for the communicator, or for a context that does not exist.
  while (input) {
    const Addressing to{input.below(3), kFirstContext.number};
    bytes += address(to, next_frame(input));
  }
  send(theirs.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL | MSG_DONTWAIT);
  shutdown(theirs.get(), SHUT_WR);
  while (!engine->wait(call.request, Clock::now() + 1s)) {  // The fuzzer reports a hang.
  }
  check(engine->failure(), "a call without its peer fails");
  check_failure(*engine->failure(), near.size());

  engine->with_control([](Control& control) { control.statuses(); });

  // These throw if the rank has said nonsense.
  std::string answers = drain(theirs);
  while (auto answer = take_addressed(answers)) decode(answer->second, near.size());
}

}  // namespace plait::testing
