#include "bindings/exit.h"

#include <cstdio>
#include <cstdlib>
#include <thread>

namespace plait {

namespace {

// How long the end of the process waits for a peer before it says so.
constexpr Duration kQuiet = 5s;

// How long it waits for one communicator before it looks at the others.
constexpr Duration kTurn = 20ms;

// How long it waits for other threads to return from PyTorch, where a subclass may run any code.
constexpr Duration kReturn = 1s;

struct Process {
  unsigned depth = fork_depth;
  std::vector<Communicator*> communicators = {};
  bool has_failed = false;
  std::thread::id ending_thread = {};
  bool dismisses_waiters = false;
  bool parks_others = false;
  unsigned in_pytorch = 0;  // Threads that are in `call_pytorch`.
};

// Never destroyed, since the exit handlers use it. A forked child starts afresh.
Process& process() {
  static Process& current = *new Process;
  if (current.depth != fork_depth) current = {};
  return current;
}

thread_local bool thread_hides_errors = false;

// All say farewell before any waits, and each closes as soon as it can. So ranks cannot wait for
// each other in different communicators, whatever the order in which they made them.
void finish_all() {
  std::vector<Communicator*> open = std::exchange(process().communicators, {});
  for (Communicator* each : open) each->leave_at_exit();
  Time explain_at = Clock::now() + kQuiet;
  while (true) {
    std::erase_if(open, [](Communicator* each) {
      if (each->owes_at_exit()) return false;
      each->finish();
      return true;
    });
    if (open.empty()) return;
    open[0]->await_owed(Clock::now() + kTurn);
    if (Clock::now() < explain_at) continue;
    explain_at = Time::max();
    for (Communicator* each : open) each->explain_delay();
  }
}

int with_failure(int status) {
  return process().has_failed && !(status & 0xff) ? EXIT_FAILURE : status;
}

int final_status(int status) {
  finish_all();
  return with_failure(status);
}

// C's `exit` may come while Python's threads run. Like `os._exit`, it then finishes nothing.
int status_at_exit(int status) {
  return Py_IsInitialized() ? with_failure(status) : final_status(status);
}

void watch_exit_status() {
#ifdef __GLIBC__
  // In glibc a handler may call `exit`, which runs the remaining ones and flushes C's files.
  on_exit(
      [](int status, void*) {
        if (status_at_exit(status) != status) std::exit(EXIT_FAILURE);
      },
      nullptr);
#else
  // Other libraries neither tell a handler the status nor let it call `exit`.
  std::atexit([] {
    if (!status_at_exit(0)) return;
    std::fflush(nullptr);
    std::_Exit(EXIT_FAILURE);
  });
#endif
}

void begin_exit() {
  process().ending_thread = std::this_thread::get_id();
  // Registered last, it runs before the handlers of libraries that may wait for other ranks, as
  // MPI does. If Python has no room for it, `final_status` does the same a little later.
  Py_AtExit(finish_all);
}

void park_other_threads() {
  process().parks_others = true;
  for (const Time end = Clock::now() + kReturn; process().in_pytorch && Clock::now() < end;) {
    without_gil([] { std::this_thread::sleep_for(1ms); });
  }
}

}  // namespace

void finish_at_exit(Communicator& communicator) {
  [[maybe_unused]] static const bool is_watched = (watch_exit_status(), true);
  process().communicators.push_back(&communicator);
}

void forget_at_exit(Communicator& communicator) {
  std::erase(process().communicators, &communicator);
}

void report_failure(int rank, const std::string& text) {
  std::fprintf(stderr, "plait: rank %d found a failure at exit: %s\n", rank, text.c_str());
  process().has_failed = true;
}

bool is_left_behind() {
  const std::thread::id ending = process().ending_thread;
  return ending != std::thread::id() && ending != std::this_thread::get_id();
}

bool is_dismissed() { return process().dismisses_waiters && is_left_behind(); }

bool is_finalizing() { return process().dismisses_waiters; }

nb::object call_pytorch(nb::handle tensor, nb::handle method) {
  Process& current = process();
  if (current.parks_others && is_left_behind()) [[unlikely]] {
    PyEval_SaveThread();
    while (true) pause();
  }
  struct Visit {
    ~Visit() { --count; }
    unsigned& count;
  } visit{++current.in_pytorch};
  return call_method(tensor, method);
}

bool hides_errors() { return thread_hides_errors; }

std::uint64_t calls_in_process() {
  std::uint64_t calls = 0;
  for (Communicator* each : process().communicators) calls += each->calls();
  return calls;
}

void define_exit(nb::module_& module) {
  const nb::module_ errors = nb::module_::import_("plait.errors");
  plait_error = nb::getattr(errors, "PlaitError").release();
  routing_error = nb::getattr(errors, "RoutingError").release();
  module.def("hide_errors", [](bool hides) { return std::exchange(thread_hides_errors, hides); });
  module.def("hides_errors", hides_errors);
  module.def("begin_exit", begin_exit);
  module.def("dismiss_waiters", [] { process().dismisses_waiters = true; });
  module.def("park_other_threads", park_other_threads);
  module.def("fail_at_exit", [] { process().has_failed = true; });
  module.def("final_status", final_status);
}

}  // namespace plait
