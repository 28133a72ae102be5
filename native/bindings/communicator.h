// The native half of plait.Communicator: it runs operations, and waits for them as Python must.
#pragma once

#include <algorithm>
#include <functional>
#include <list>
#include <memory>
#include <optional>

#include "bindings/arrays/view.h"
#include "bindings/callbacks.h"
#include "bindings/plans.h"
#include "engine/engine.h"
#include "engine/kernel_status.h"
#include "transport/shm/heap.h"

namespace plait {

// A signal that comes while the waiter is not asleep is noticed this late at most.
inline constexpr Duration kSignalCheck = 50ms;

inline bool is_done(const Request& request) {
  return request.state.load(std::memory_order_acquire) == Request::State::done;
}

// For a request that has ended. Such a call has run to its end, and leaves the communicator in
// order.
inline bool has_routing_error(const Request& request) {
  return request.routing && !request.routing->culprits.empty();
}

// A request, with the Python objects that must live until it has ended.
struct Operation {
  Operation() {}  // Leaves the large arrays within uninitialised.

  static void* operator new(std::size_t);
  static void operator delete(void*);

  // What the caller gets once the request is done.
  nb::object outcome();

  Request request;
  View x, out;
  std::vector<View> lists[2];  // Of the request's lists.
  std::vector<View> integers;  // Of its routing.
  bool on_gpu = false;
  int named_peer = -1;  // The engine may be writing the request's own.
  nb::object result;    // Null for a receive, which gives the source.
  nb::object convert;   // If not null, applied to the result once.
};

// The handle of an asynchronous call.
class Work {
 public:
  Work(nb::handle communicator, std::vector<std::unique_ptr<Operation>>);
  Work(const Work&) = delete;

  bool done();
  nb::object wait(nb::handle timeout);
  // Whether it has ended within so many seconds. It raises only for a signal.
  bool outlast(double seconds);

  // For a wait on several calls. The second works on all of the communicator's, until the count
  // that the first has returned changes, or for about so many seconds.
  std::uint64_t ends() const;
  void await_end(std::uint64_t ends, double seconds) const;
  void give_up() { given_up_ = true; }
  nb::object communicator() const { return communicator_; }

  static int traverse(PyObject*, visitproc, void*);

 private:
  friend class Communicator;

  Request& first() const { return operations_[0]->request; }
  bool has_ended() const;
  bool succeeded() const;
  void require_delivery();

  template <typename Action>
  void each_view(Action action) {
    for (const auto& operation : operations_) {
      std::invoke(action, operation->x);
      std::invoke(action, operation->out);
      for (std::vector<View>& list : operation->lists) std::ranges::for_each(list, action);
      std::ranges::for_each(operation->integers, action);
    }
  }

  nb::object communicator_;
  std::vector<std::unique_ptr<Operation>> operations_;  // The last gives the result.
  std::optional<std::list<nb::object>::iterator> pending_at_;
  bool given_up_ = false;       // A wait for it has timed out or been interrupted.
  bool has_shown_end_ = false;  // `done` has been true, so the caller may be using the result.
  std::uint64_t calls_at_poll_ = 0;
};

void define_work(nb::module_&);

// The settings that decide how a call's arguments are read.
struct CallSettings {
  bool reproducible, has_precision;  // Without these, floats and integers share their plans.
  bool interprets;                   // PyTorch's tensors stand for a GPU's.
};

class Communicator {
 public:
  Communicator(std::shared_ptr<Pool>, std::unique_ptr<Connections>, const Settings&,
               std::unique_ptr<Trace>, CallSettings, nb::handle callbacks);
  ~Communicator();

  static Communicator& of(nb::handle self) { return *nb::inst_ptr<Communicator>(self); }

  // Raises in a forked child, where the engine's locks cannot be trusted.
  Engine& engine() {
    if (depth_ != fork_depth) [[unlikely]] {
      raise_error(call_python(callbacks.fork_error));
    }
    return *engine_;
  }

  std::uint64_t calls() { return engine_->calls(); }

  // Fill in an operation's input or output.
  void open_source(Operation&, nb::handle x);
  void open_destination(Operation&, nb::handle object, const char* role);
  void open(View&, Array&, nb::handle object, const char* role);
  void open_with_shape(View&, Array&, nb::handle object, const char* role);
  void place(View&);
  void require_writable(View&, const Array&, const char* role, bool has_out);

  // Runs operations to their end. Ctrl-C aborts the communicator: the peers are left in mid-call.
  nb::object run(nb::handle self, Operation&);
  nb::object run(nb::handle self, Operation& first, Operation& last);
  nb::object start(nb::handle self, std::vector<std::unique_ptr<Operation>>);

  // False if the deadline came first. Raises for a failure or a signal.
  bool await(nb::handle self, Request&, Time deadline);
  bool outlast(nb::handle self, Request&, Time deadline);  // Raises for no failure.
  void forget(Work&);

  // For those who read an array before the engine does: lets earlier collectives write it first.
  void await_writers(nb::handle self, nb::handle array);

  nb::object empty(std::size_t bytes);
  void watch(nb::object memory, KernelStatus&);
  void abort(std::string why, Request::Kind = Request::Kind::stop);
  void interrupt(const nb::python_error&);

  // In closing.cpp: the steps of `close()`. `leave` returns the work that peers still count on.
  nb::list leave();
  std::vector<std::string> linger();  // The sends that go on. With none, nothing has changed.
  void audit(nb::handle self);
  void close();
  bool is_open();
  bool has_pending() const { return !pending_.empty(); }

  // The collectives that the end of the program owes, and for which a thread is waiting.
  nb::list watched_collectives();

  // The program knows of a failure that explains whatever its calls so far have left undone.
  void pardon();
  bool is_pardoned();

  // The same steps where no Python may run. `finish` reports a failure, and fails the process.
  void leave_at_exit();
  bool owes_at_exit();
  void await_owed(Time until);
  void explain_delay();
  void finish();

  static int traverse(PyObject*, visitproc, void*);
  static int clear(PyObject*);

  [[noreturn]] static void raise_error(nb::handle error);
  [[noreturn]] void raise_failure(const Failure&) const;
  void raise_if_failed();
  [[noreturn]] void raise_timeout(const std::string& call, double seconds,
                                  const std::vector<int>& ranks) const;

  // For a thread that waits or polls. Each stall is claimed for a warning once.
  void warn_if_due(nb::handle self);

  const int rank, size;
  const std::string name;
  const CallSettings call_settings;
  const Callbacks callbacks;
  bool ignores_shapes = false;  // Every array counts as flat, and its rows are its elements.
  bool has_met_gpu = false;     // Until then no call need ask where its arrays are.
  bool is_leaving = false;      // Its waits are then for the peers' sake, and not for results.
  std::uint64_t gpu_calls = 0;  // A digest of all so far.
  bool failure_known = false;   // The program has seen or caused it, so closing need not report it.
  nb::object interruption = nb::none();  // What a signal handler raised inside XLA's call.
  Plans plans;  // The engine points into these, so it is declared after them and ends first.

 private:
  void await_or_abort(nb::handle self, Request&);
  void keep_pending(nb::handle work);
  void forget_finished();
  bool is_finished() const { return depth_ != fork_depth || failure_known; }
  std::vector<const nb::object*> owed(bool at_exit) const;
  std::vector<Request*> unfinished_at_exit() const;
  void say_farewell(bool at_exit);
  const Failure* unseen_failure();

  const unsigned depth_ = fork_depth;
  std::shared_ptr<Heap> heap_;
  std::unique_ptr<Engine> engine_;
  nb::object status_memory_;
  std::unique_ptr<KernelWatcher> watcher_;
  // Work that may be running. It keeps its arrays alive, whatever becomes of the user's handle.
  std::list<nb::object> pending_;
  std::size_t sweep_at_ = 16;
  bool has_started_background_ = false;
  bool has_raised_ = false;  // The failure, if only to Plait's own code.
  bool lingers_ = false;     // It is closed to the program, and its last sends go on.
  std::optional<std::uint64_t> pardoned_calls_;
};

// For a function of the module whose first argument is a communicator.
using Self = nb::pointer_and_handle<Communicator>;

// For a class of the module that is one side of a communicator. It keeps that alive, so Python
// makes one where it needs it and does not store it in the communicator.
struct Facet {
  explicit Facet(Self self) : communicator(nb::borrow(self.h)) {}
  Communicator* operator->() const { return &Communicator::of(communicator); }

  nb::object communicator;
};

}  // namespace plait
