// What the ranks do. Each overwrites an array as soon as its call has ended, so that a peer or a
// thread of the engine that still uses it is in a race.

#include <algorithm>
#include <deque>
#include <map>

#include "tests/long/sanitizers/threads/rank.h"

namespace plait::testing {

namespace {

using enum Request::Kind;
using std::this_thread::sleep_for;

// In words: in the header, in a cell or two, and long enough to be shared.
constexpr std::size_t kShortLengths[] = {0, 3, 29, 1100};
constexpr std::size_t kLongMessage = 70'000;
constexpr std::string_view kUsual = "one_shot (simple)";

void conclude(Rank& rank, auto& call) {
  const bool succeeded = rank.wait(call.request);
  check(succeeded, succeeded ? "" : "a call succeeds: " + rank.engine->failure()->detail);
  const Plan* plan = call.request.call.plan;
  check(call.is_right(), "the result is right: " + (plan ? plan->name : "a message"));
  call.overwrite();
}

void perform(Rank& rank, auto&& call) {
  rank.run(call.request);
  conclude(rank, call);
}

// Two whole slices, but for a few words.
std::size_t long_length(const Plan& plan) {
  return plan.parts * plan.slice_bytes / sizeof(std::uint32_t) * 2 - 5;
}

// Ranks differ in every third call.
Storage storage_for(Rank& rank, unsigned turn) {
  const unsigned choice = turn % 3 ? turn / 3 + turn % 3 : turn / 3 + rank.number;
  return {choice % 2 ? rank.heap.get() : nullptr, choice % 7 == 6 ? 2u : 1u, choice / 2 % 2 == 1};
}

void collectives(Rank& rank) {
  unsigned turn = 0;
  for (const Exercise& exercise : rank.exercises) {
    for (std::size_t words : kShortLengths) {
      ++turn;
      perform(rank, Collective(exercise, rank.number, words, turn, storage_for(rank, turn)));
    }
    for (Heap* heap : {static_cast<Heap*>(nullptr), rank.heap.get()}) {
      const Storage storage{heap, 1, ++turn / 4 % 2 == 1};
      perform(rank, Collective(exercise, rank.number, long_length(exercise.plan), turn, storage));
    }
  }
}

// The progress thread and the caller take turns to drive the progress engine.
void background(Rank& rank) {
  std::deque<Collective> calls;
  unsigned turn = 0;
  for (const Exercise& exercise : rank.exercises) {
    const std::size_t words = ++turn % 8 ? kShortLengths[turn % 4] : long_length(exercise.plan);
    rank.start(
        calls.emplace_back(exercise, rank.number, words, turn, storage_for(rank, turn)).request);
    if (turn % 5) continue;
    if (turn % 3 == 0) perform(rank, Collective(exercise, rank.number, 29, turn));
    while ((turn + rank.number) % 2 && !calls.back().request.ended()) sleep_for(100us);
    for (; !calls.empty(); calls.pop_back()) conclude(rank, calls.back());
  }
  for (Collective& call : calls) conclude(rank, call);
}

// A late rank makes its peers' calls queue up, so that they overlap in a Pipeline.
void rows_of_calls(Rank& rank) {
  for (int late = 0; late < rank.size; ++late) {
    if (rank.number == late) sleep_for(5ms);
    std::deque<Collective> calls;
    for (unsigned turn = 0; turn < 80; ++turn) {
      const std::size_t words = kShortLengths[1 + turn % 3];
      rank.start(calls.emplace_back(rank.exercise(kUsual), rank.number, words, turn).request);
    }
    for (Collective& call : calls) conclude(rank, call);
  }
}

// Returns whether the ranks share a host, and so have workers.
bool give_threads(Rank& rank) {
  for (Exercise& exercise : rank.exercises) {
    exercise.plan.threads = 2;
    rank.engine->connect(exercise.plan);
  }
  if (std::ranges::count(rank.script.hosts, 0) < rank.size) return false;
  check(rank.exercise("two_shot (simple)").plan.groups.size() == 2, "each channel is a group");
  return true;
}

void workers(Rank& rank) {
  if (!give_threads(rank)) return;
  unsigned turn = 0;
  for (const Exercise& exercise : rank.exercises) {
    if (!exercise.plan.name.ends_with("(simple)")) continue;
    ++turn;
    const std::size_t words = 2 * long_length(exercise.plan);
    Collective call(exercise, rank.number, words, turn, storage_for(rank, turn));
    turn % 2 ? rank.start(call.request) : rank.engine->submit(call.request);
    conclude(rank, call);
  }
}

// A sum's elements may be in any order, if all ranks have the same.
void transposes(Rank& rank) {
  for (Exercise& exercise : rank.exercises) exercise.plan.is_elementwise = true;
  for (unsigned turn = 0; turn < 200; ++turn) {
    const std::int64_t shape[] = {32, 64}, strides[] = {4, 128};
    Collective call(rank.exercise(kUsual), rank.number, 32 * 64, turn);
    if (turn % 3 && turn % 7) {
      for (Array* array : {&call.request.input, &call.request.output}) {
        array->assign(array->data, 4, shape, strides);
      }
    }
    if (turn % 50 == static_cast<unsigned>(rank.number)) sleep_for(10ms);
    perform(rank, call);
  }
}

// Each rank receives from the one before it.
void pass_round(Rank& rank, std::uint32_t tag, std::size_t words, bool from_anyone) {
  Message out(send, rank.next(), tag, words, 1 + tag % 2);
  rank.start(out.request);
  perform(rank, Message(receive, from_anyone ? -1 : rank.previous(), tag, words, 1 + tag / 2 % 2));
  conclude(rank, out);
}

void p2p(Rank& rank) {
  std::uint32_t tag = 0;
  for (bool from_anyone : {false, true}) {
    for (std::size_t words : kShortLengths) pass_round(rank, ++tag, words, from_anyone);
    pass_round(rank, ++tag, kLongMessage, from_anyone);
  }
  // More than the credit, taken in another order.
  for (int distance : {0, 1}) {
    const int to = distance ? rank.next() : rank.number;
    const int from = distance ? rank.previous() : rank.number;
    std::deque<Message> sends;
    for (tag = 100; tag < 140; ++tag) rank.start(sends.emplace_back(send, to, tag, 4000).request);
    while (tag-- > 100) perform(rank, Message(receive, from, tag, 4000));
    for (Message& each : sends) conclude(rank, each);
  }
}

void several_threads(Rank& rank) {
  std::vector<std::jthread> threads;
  for (std::uint32_t first : {1000, 2000}) {
    threads.emplace_back([&, first] {
      for (std::uint32_t tag = first; tag < first + 60; ++tag) {
        pass_round(rank, tag, tag % 20 ? kShortLengths[tag % 4] : kLongMessage, tag % 3 == 0);
      }
    });
  }
  threads.emplace_back([&] {
    for (Exercise& fresh : std::vector(std::move(rank.script.exercises[rank.next()]))) {
      rank.engine->connect(fresh.plan);  // As for the first call of a kind. It never runs.
      sleep_for(1ms);
    }
  });
  background(rank);
}

// A rank that is late has its peers sleep, open control sockets and compare calls.
void late_rank(Rank& rank) {
  for (int late : {0, rank.size - 1}) {
    if (rank.number == late) sleep_for(200ms);
    perform(rank, Collective(rank.exercise(kUsual), rank.number, 29, late));
  }
}

// suppressions.txt names this.
[[gnu::noinline, clang::disable_tail_calls]] void overwrite_void_loan(Collective& call) {
  call.overwrite();
}

void abort_midway(Rank& rank, Heap* heap) {
  const Exercise& exercise = rank.exercise("two_shot (simple)");
  Message never(receive, rank.previous(), 1, 29);
  rank.start(never.request);
  std::jthread aborter;
  for (unsigned turn = 0;; ++turn) {
    // Private arrays are too short for CMA, so that nothing is lent.
    Collective call(exercise, rank.number, heap ? 100'000 : 10'000, turn, {heap});
    if (turn == 2 && rank.number == 1) {
      aborter = std::jthread([&] {
        sleep_for(1ms);
        rank.engine->abort({.kind = Failure::Kind::aborted, .ranks = {1}});
      });
    }
    if (!rank.run(call.request)) {
      heap ? overwrite_void_loan(call) : call.overwrite();
      break;
    }
    check(call.is_right(), "a call that succeeds beside an abort is right");
  }
  check(!rank.wait(never.request), "the abort ends a receive");
  never.overwrite();
  rank.expect_failure(Failure::Kind::aborted);
}

void abort_with_workers(Rank& rank) {
  give_threads(rank);
  abort_midway(rank, rank.heap.get());
}

void mismatch(Rank& rank, std::string_view plan, std::size_t words) {
  perform(rank, Collective(rank.exercise(kUsual), rank.number, 29, 0));
  const bool odd = rank.number == 2;
  Collective call(rank.exercise(odd ? plan : kUsual), rank.number, odd ? words : 29, 1);
  check(!rank.run(call.request), "ranks that disagree fail");
  call.overwrite();
  rank.expect_failure(Failure::Kind::mismatch);
  rank.meet();
}

void stall(Rank& rank) {
  if (rank.number != 2) {
    rank.engine->set_timeout(200ms);
    Collective call(rank.exercise(kUsual), rank.number, 29, 0);
    check(!rank.run(call.request), "a call fails without one of its ranks");
    call.overwrite();
    rank.expect_failure(Failure::Kind::stall);
  }
  rank.meet();
}

// Rank 0 closes while one of its threads drives, one follows and the progress thread is there too.
void close_under_waiters(Rank& rank) {
  perform(rank, Collective(rank.exercise(kUsual), rank.number, 29, 0));
  const auto wait_in_vain = [&](std::uint32_t tag) {
    Message never(receive, rank.number ? 0 : 1, tag, 29);
    tag % 2 ? rank.start(never.request) : rank.engine->submit(never.request);
    check(!rank.wait(never.request), "a receive from nobody fails");
    never.overwrite();
  };
  std::jthread first(wait_in_vain, 1), second(wait_in_vain, 2);
  rank.meet();
  if (rank.number == 0) {
    sleep_for(20ms);
    std::jthread rival([&] { rank.engine->close(); });
    rank.engine->close();
  }
  first.join();
  second.join();
  rank.expect_failure(rank.number ? Failure::Kind::lost : Failure::Kind::closed);
}

// Threads read and write each other's sockets, and sleep on one eventfd. One group fails meanwhile.
// Only one uses shared arrays, since the GIL would keep the others from the heap at the same time.
void several_groups(Rank& rank) {
  const std::unique_ptr<Rank> messages = rank.split(), late = rank.split(), doomed = rank.split();
  rank.meet();
  const std::jthread first([&] { p2p(*messages); });
  const std::jthread second([&] { late_rank(*late); });
  const std::jthread third([&] {
    abort_midway(*doomed, nullptr);
    doomed->engine->close();
  });
  background(rank);
}

}  // namespace

// An observer takes the engine's locks all the time, which may hide races, so it is optional.
void run_scenario(std::string_view name, Rank& rank) {
  constexpr std::string_view kObserved = "observed_";
  if (name.starts_with(kObserved)) {
    const std::jthread observer = rank.observe();
    return run_scenario(name.substr(kObserved.size()), rank);
  }
  const std::map<std::string_view, void (*)(Rank&)> scenarios = {
      {"collectives", collectives},
      {"background", background},
      {"rows_of_calls", rows_of_calls},
      {"workers", workers},
      {"abort_with_workers", abort_with_workers},
      {"transposes", transposes},
      {"p2p", p2p},
      {"several_threads", several_threads},
      {"several_groups", several_groups},
      {"late_rank", late_rank},
      {"abort", [](Rank& rank) { abort_midway(rank, nullptr); }},
      {"abort_with_loans", [](Rank& rank) { abort_midway(rank, rank.heap.get()); }},
      {"other_length", [](Rank& rank) { mismatch(rank, kUsual, 30); }},
      {"other_algorithm", [](Rank& rank) { mismatch(rank, "ring (simple)", 29); }},
      {"stall", stall},
      {"close_under_waiters", close_under_waiters},
  };
  scenarios.at(name)(rank);
}

}  // namespace plait::testing
