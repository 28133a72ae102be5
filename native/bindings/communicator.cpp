#include "bindings/communicator.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <array>
#include <functional>

#include "bindings/control.h"
#include "bindings/exit.h"

namespace plait {

namespace {

// An operation is too large for the allocator's quick path. The GIL guards these.
std::array<void*, 128> spare_operations;
std::size_t spare_count = 0;

}  // namespace

void* Operation::operator new(std::size_t bytes) {
  return spare_count ? spare_operations[--spare_count] : ::operator new(bytes);
}

void Operation::operator delete(void* memory) {
  if (spare_count == spare_operations.size()) return ::operator delete(memory);
  spare_operations[spare_count++] = memory;
}

nb::object Operation::outcome() {
  if (has_routing_error(request)) [[unlikely]] {
    const Routing& routing = *request.routing;
    Communicator::raise_error(call_python(
        routing_error, request.call.name->text + (": " + routing.fault), routing.culprits));
  }
  if (!result) result = nb::int_(request.peer);
  if (convert) {
    const nb::object function = convert;
    nb::object converted = call_python(function, result);
    // Another thread that waits for the same work may have got there meanwhile.
    if (convert.is(function)) result = std::move(converted);
    convert.reset();
  }
  return result;
}

Communicator::Communicator(std::shared_ptr<Pool> pool, std::unique_ptr<Connections> connections,
                           const Settings& settings, std::unique_ptr<Trace> trace,
                           CallSettings call_settings, nb::handle callbacks)
    : rank(connections->rank),
      size(connections->size()),
      name(settings.control.name),
      call_settings(call_settings),
      callbacks(callbacks),
      heap_(connections->heap),
      engine_(std::make_unique<Engine>(std::move(pool), std::move(connections), settings,
                                       std::move(trace))) {
  finish_at_exit(*this);
}

Communicator::~Communicator() {
  if (depth_ != fork_depth) {
    (void)engine_.release();
    (void)watcher_.release();
  } else {
    finish();  // Pending work would have kept it alive, so this waits for no peer's program.
  }
  forget_at_exit(*this);
}

void Communicator::raise_error(nb::handle error) {
  PyErr_SetObject(error.type().ptr(), error.ptr());
  throw nb::python_error();
}

void Communicator::open(View& view, Array& array, nb::handle object, const char* role) {
  open_with_shape(view, array, object, role);
  if (ignores_shapes) view.shape.flatten();
}

void Communicator::open_with_shape(View& view, Array& array, nb::handle object, const char* role) {
  view.open(object, role, array);
  place(view);
  // A permuted array may yet become flat: see LayoutVote.
  if (heap_ && (array.flat || array.is_permutation())) {
    array.shared = heap_->offset_of(array.data, array.bytes);
  }
}

void Communicator::place(View& view) {
  if (call_settings.interprets && view.is_tensor) [[unlikely]] {
    view.gpu = 0;
  }
  has_met_gpu |= view.gpu >= 0;
}

void Communicator::open_source(Operation& operation, nb::handle x) {
  open(operation.x, operation.request.input, x, "x");
}

void Communicator::open_destination(Operation& operation, nb::handle object, const char* role) {
  open(operation.out, operation.request.output, object, role);
  require_writable(operation.out, operation.request.output, role, false);
}

void Communicator::require_writable(View& view, const Array& array, const char* role,
                                    bool has_out) {
  view.is_written = true;
  if (!view.writable) {
    raise(PyExc_TypeError, role + (" is a read-only " + kind_of(view.object)) +
                               ", and cannot take the result. Pass a writable array" +
                               (has_out ? " as out=" : ""));
  }
  if (view.hides_fields) {
    raise(PyExc_ValueError,
          role + std::string(" cannot take the result: it is a view of some fields of wider "
                             "records, whose other fields would be overwritten"));
  }
  if (!array.flat && array.overlaps_itself()) {
    raise(PyExc_ValueError,
          role + std::string(" cannot take the result: its elements share memory, "
                             "as in an expanded or broadcast array"));
  }
}

nb::object Communicator::run(nb::handle self, Operation& operation) {
  Request& request = operation.request;
  if (!pending_.empty()) forget_finished();
  if (!request.is_brief()) {
    engine_->submit(request);
  } else if (engine_->run_briefly(request) && is_done(request)) [[likely]] {
    return operation.outcome();
  }
  await_or_abort(self, request);
  return operation.outcome();
}

nb::object Communicator::run(nb::handle self, Operation& first, Operation& last) {
  last.request.wanted = true;
  if (first.request.is_brief() && last.request.is_brief()) {
    engine_->run_briefly(last.request, &first.request);
  } else {
    engine_->submit(first.request);
    engine_->submit(last.request);
  }
  await_or_abort(self, first.request);
  await_or_abort(self, last.request);
  return last.outcome();
}

nb::object Communicator::start(nb::handle self,
                               std::vector<std::unique_ptr<Operation>> operations) {
  if (watcher_ || engine_->refuses_calls()) [[unlikely]] {
    raise_if_failed();
  }
  if (!pending_.empty()) forget_finished();
  if (!has_started_background_) [[unlikely]] {
    engine_->start_background();
    has_started_background_ = true;
  }
  static const nb::handle type = nb::type<Work>();
  nb::object handle = nb::inst_alloc(type);
  Work& work = *new (nb::inst_ptr<Work>(handle)) Work(self, std::move(operations));
  nb::inst_mark_ready(handle);
  for (const auto& operation : work.operations_) engine_->submit_to_background(operation->request);
  work.succeeded() ? work.each_view(&View::release_memory) : keep_pending(handle);
  return handle;
}

// The call is under way, so a failure here leaves the peers in mid-call, as Ctrl-C would.
void Communicator::keep_pending(nb::handle handle) try {
  Work& work = *nb::inst_ptr<Work>(handle);
  // First, since another thread may run meanwhile, and find it finished on the list.
  work.each_view(&View::hold_memory);
  work.pending_at_ = pending_.insert(pending_.end(), nb::borrow(handle));
} catch (...) {
  abort("it could not keep the arrays of an asynchronous call");
  throw;
}

bool Communicator::await(nb::handle self, Request& request, Time deadline) {
  if (!outlast(self, request, deadline)) return false;
  if (!is_done(request)) raise_if_failed();
  return true;
}

bool Communicator::outlast(nb::handle self, Request& request, Time deadline) {
  Engine& engine = this->engine();
  if (request.in_background && !request.ended() && request.is_brief()) engine.poll(&request);
  if (request.ended()) return true;
  struct Waiter {
    ~Waiter() { --request.waiters; }
    Request& request;
  } waiter{request};
  ++request.waiters;
  request.wanted = true;
  while (!request.ended()) {
    without_gil([&] { engine.wait(request, std::min(deadline, Clock::now() + kSignalCheck)); });
    if (request.ended()) break;
    if (PyErr_CheckSignals()) throw nb::python_error();
    if (Clock::now() >= deadline) return false;
    if (request.in_background && is_dismissed()) raise_failure({.kind = Failure::Kind::closed});
    warn_if_due(self);
  }
  return true;
}

void Communicator::warn_if_due(nb::handle self) {
  if (engine().claim_warning()) call_python(callbacks.warn_of_stall, self);
}

void Communicator::await_writers(nb::handle self, nb::handle object) {
  if (pending_.empty()) return;
  View view;
  Array array;
  view.open(object, "x", array);
  const auto overlaps = [&](const Array& written) { return written.overlaps(array); };
  // Collectives end in order, so the latest stands for all.
  const auto latest = std::find_if(pending_.rbegin(), pending_.rend(), [&](nb::handle work) {
    const Request& request = nb::inst_ptr<Work>(work)->operations_[0]->request;
    // The engine rearranges the output of a call with dynamic counts, which nobody may read
    // meanwhile.
    return request.kind == Request::Kind::collective && !request.routing &&
           std::ranges::any_of(request.arrays(1), overlaps);
  });
  if (latest == pending_.rend()) return;
  const nb::object work = *latest;  // Another thread may take it off the list during the wait.
  await_or_abort(self, nb::inst_ptr<Work>(work)->operations_[0]->request);
}

void Communicator::await_or_abort(nb::handle self, Request& request) {
  try {
    await(self, request, Time::max());
  } catch (nb::python_error& error) {
    interrupt(error);
    throw;
  }
}

void Communicator::interrupt(const nb::python_error& error) {
  if (lingers_) return;  // The call was refused or given up, and the last sends must go on.
  abort(std::string("it was interrupted by ") + kind_of(error.value()));
}

void Communicator::raise_if_failed() {
  Engine& engine = this->engine();
  if (watcher_ && watcher_->has_refusal()) watcher_->report_refusal();
  const Failure* failure = engine.failure();
  if (!failure && lingers_) raise_failure({.kind = Failure::Kind::closed});
  if (!failure) return;
  if (!is_left_behind()) {
    has_raised_ = true;
    failure_known |= !hides_errors();
  }
  raise_failure(*failure);
}

void Communicator::raise_failure(const Failure& failure) const {
  nb::list calls;
  for (const std::string& call : failure.calls) calls.append(lenient(call));
  // Copies: the error may outlive the engine.
  const nb::object statuses = nb::cast(failure.statuses, nb::rv_policy::copy);
  raise_error(call_python(callbacks.error, name_of(failure.kind), failure.subject, failure.ranks,
                          calls, lenient(failure.detail), statuses));
}

void Communicator::raise_timeout(const std::string& call, double seconds,
                                 const std::vector<int>& ranks) const {
  raise_error(call_python(callbacks.timeout_error, call, seconds, ranks));
}

void Communicator::forget(Work& work) {
  if (!work.pending_at_) return;
  // Dropping the reference may run any Python code, so the list must be in order first.
  const nb::object last_reference = std::move(**work.pending_at_);
  pending_.erase(*std::exchange(work.pending_at_, std::nullopt));
  work.each_view(&View::release_memory);
}

// Failed work stays, so that an error which nobody has seen is raised by `close`.
void Communicator::forget_finished() {
  const bool sweep = pending_.size() >= sweep_at_;
  std::list<nb::object> finished;
  for (auto next = pending_.begin(); next != pending_.end();) {
    Work& work = *nb::inst_ptr<Work>(*next);
    if (work.succeeded()) {
      work.pending_at_.reset();
      finished.splice(finished.end(), pending_, next++);
    } else if (sweep) {
      ++next;
    } else {
      break;
    }
  }
  if (sweep) sweep_at_ = 2 * pending_.size() + 16;
  for (const nb::object& work : finished)
    nb::inst_ptr<Work>(work)->each_view(&View::release_memory);
}

nb::object Communicator::empty(std::size_t bytes) {
  raise_if_failed();
  struct Allocation {
    ~Allocation() { heap->free(data); }
    std::shared_ptr<Heap> heap;
    std::byte* data;
  };
  auto* allocation = new Allocation{heap_, heap_->allocate(bytes)};
  nb::capsule owner(allocation, [](void* raw) noexcept { delete static_cast<Allocation*>(raw); });
  return byte_array(allocation->data, bytes, std::move(owner));
}

void Communicator::watch(nb::object memory, KernelStatus& status) {
  raise_if_failed();
  watcher_ = std::make_unique<KernelWatcher>(engine(), status, rank);
  status_memory_ = std::move(memory);
}

void Communicator::abort(std::string why, Request::Kind kind) {
  Engine& engine = this->engine();
  failure_known |= !is_left_behind();
  Failure reason{.kind = Failure::Kind::aborted, .ranks = {rank}, .detail = std::move(why)};
  without_gil([&] { engine.abort(std::move(reason), kind); });
}

// Only finished work is shown to the collector, so a cycle stays alive while the engine uses it.
// At the end of the program all work is shown, and none is let go.
int Communicator::traverse(PyObject* self, visitproc visit, void* arg) {
  Py_VISIT(Py_TYPE(self));
  if (!nb::inst_ready(self)) return 0;
  for (const nb::object& work : of(self).pending_) {
    if (is_finalizing() || nb::inst_ptr<Work>(work)->succeeded()) Py_VISIT(work.ptr());
  }
  Py_VISIT(of(self).interruption.ptr());
  Py_VISIT(of(self).plans.algorithms().ptr());
  return of(self).callbacks.traverse(visit, arg);
}

int Communicator::clear(PyObject* self) {
  if (!nb::inst_ready(self) || is_finalizing()) return 0;
  of(self).sweep_at_ = 0;
  of(self).forget_finished();
  return 0;
}

}  // namespace plait
