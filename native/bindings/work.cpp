// The handle of an asynchronous call, and the waits on it.

#include "bindings/exit.h"
#include "bindings/methods.h"

namespace plait {

Work::Work(nb::handle communicator, std::vector<std::unique_ptr<Operation>> operations)
    : communicator_(nb::borrow(communicator)), operations_(std::move(operations)) {}

bool Work::done() {
  Communicator& communicator = Communicator::of(communicator_);
  Engine& engine = communicator.engine();  // It raises in a forked child.
  if (!has_ended()) engine.poll();
  bool ended = true;
  for (const auto& operation : operations_) {
    Request& request = operation->request;
    if (request.ended()) continue;
    ended = false;
    request.wanted = true;
    request.polled_at.store(Clock::now(), std::memory_order_relaxed);
    if (request.kind == Request::Kind::collective) continue;
    if (const auto calls = calls_in_process(); std::exchange(calls_at_poll_, calls) != calls) {
      for (const auto& each : operations_) each->request.poller_is_busy = true;
    }
  }
  has_shown_end_ |= ended;
  if (succeeded()) communicator.forget(*this);
  if (!ended) communicator.warn_if_due(communicator_);
  return ended;
}

// Whether collecting an array could run the program's code: its `__del__`, or an attribute's.
static bool may_run_finalizers(PyObject* array) {
  if (Py_TYPE(array)->tp_finalize) return true;
  const visitproc is_attribute = [](PyObject* referent, void*) -> int {
    return !PyType_Check(referent) && !(PyDict_Check(referent) && !PyDict_GET_SIZE(referent));
  };
  return PyObject_IS_GC(array) && Py_TYPE(array)->tp_traverse(array, is_attribute, nullptr);
}

int Work::traverse(PyObject* self, visitproc visit, void* arg) {
  Py_VISIT(Py_TYPE(self));
  if (!nb::inst_ready(self)) return 0;
  Work& work = *nb::inst_ptr<Work>(self);
  Py_VISIT(work.communicator_.ptr());
  if (!is_finalizing()) return 0;
  // An array's class or attributes may refer to the program's globals, which should be finalised.
  // Pending work shows only arrays and tensors: clearing those leaves their memory, which `keeper`
  // holds. It hides one that may run a finaliser, which could overwrite what a peer has yet to get.
  const bool is_pending = work.pending_at_.has_value();
  const bool is_read = is_pending && work.first().kind != Request::Kind::receive;
  int stopped = 0;
  const auto show = [&](nb::handle object) {
    if (stopped || !object || (is_read && may_run_finalizers(object.ptr()))) return;
    stopped = visit(object.ptr(), arg);
  };
  work.each_view([&](const View& view) {
    if (!view.object) return;
    if (!is_pending || view.is_tensor || PyArray_Check(view.object.ptr())) show(view.object);
  });
  for (const auto& operation : work.operations_) {
    show(operation->result);
    Py_VISIT(operation->convert.ptr());
  }
  return stopped;
}

bool Work::has_ended() const {
  return std::ranges::all_of(operations_, [](const auto& each) { return each->request.ended(); });
}

bool Work::succeeded() const {
  return std::ranges::all_of(operations_, [](const auto& each) {
    return is_done(each->request) && !has_routing_error(each->request);
  });
}

nb::object Work::wait(nb::handle timeout) {
  Communicator& communicator = Communicator::of(communicator_);
  Time deadline = Time::max();
  double seconds = 0;
  if (!timeout.is_none()) {
    const bool is_span = !PyNumber_Check(timeout.ptr()) && nb::hasattr(timeout, "total_seconds");
    seconds = PyFloat_AsDouble(is_span ? timeout.attr("total_seconds")().ptr() : timeout.ptr());
    if (PyErr_Occurred()) {
      raise(PyExc_TypeError, "timeout must be a number of seconds, not " + kind_of(timeout));
    }
    if (!(seconds >= 0)) raise(PyExc_ValueError, "timeout cannot be " + shown(timeout));
    deadline = Clock::now() + from_seconds(seconds);
  }
  for (const auto& operation : operations_) {
    Request& request = operation->request;
    try {
      if (communicator.await(communicator_, request, deadline)) continue;
    } catch (nb::python_error&) {
      if (is_left_behind()) throw;  // The work stays, for the end of the process to finish.
      given_up_ = true;
      // A signal handler may have outlasted the send of a `sendrecv`, but not its receive.
      if (has_ended()) communicator.forget(*this);
      throw;
    }
    given_up_ = true;
    std::vector<int> ranks;
    if (request.kind == Request::Kind::collective) {
      ranks = communicator.engine().stragglers();
    } else if (operation->named_peer >= 0) {
      ranks = {operation->named_peer};
    }
    communicator.raise_timeout(request.call.name->text, seconds, ranks);
  }
  communicator.forget(*this);
  if (!communicator.is_leaving) require_delivery();
  return operations_.back()->outcome();
}

void Work::require_delivery() {
  using enum View::Change;
  View::Change worst = none;
  each_view([&](View& view) { worst = std::max(worst, view.change()); });
  if (worst == none) return;
  const std::string call = operations_.back()->request.call.name->text +
                           (" on rank " + std::to_string(Communicator::of(communicator_).rank));
  raise(plait_error.ptr(),
        call + (worst == resized
                    ? " may have used freed memory: a tensor's storage was resized while the call "
                      "was in flight, so no rank's result can be trusted. Wait before resize_ or "
                      "share_memory_"
                    : " wrote its result to memory that the tensor no longer has: it was given "
                      "other storage while the call was in flight. Wait before set_ or assigning "
                      ".data"));
}

bool Work::outlast(double seconds) {
  const Time deadline = Clock::now() + from_seconds(seconds);
  for (const auto& operation : operations_) {
    // As a poll, so that the timeout runs on from one such wait to the next.
    const bool ended =
        Communicator::of(communicator_).outlast(communicator_, operation->request, deadline);
    operation->request.polled_at.store(Clock::now(), std::memory_order_relaxed);
    if (!ended) return false;
  }
  return true;
}

std::uint64_t Work::ends() const { return Communicator::of(communicator_).engine().ends(); }

void Work::await_end(std::uint64_t ends, double seconds) const {
  Engine& engine = Communicator::of(communicator_).engine();
  if (is_dismissed())
    Communicator::of(communicator_).raise_failure({.kind = Failure::Kind::closed});
  const Time until = Clock::now() + std::min(from_seconds(seconds), kSignalCheck);
  without_gil([&] { engine.wait_for_end(ends, until); });
}

void define_work(nb::module_& module) {
  static PyType_Slot slots[] = {{Py_tp_traverse, reinterpret_cast<void*>(Work::traverse)}, {}};
  nb::class_<Work>(module, "Work", "An asynchronous call. Its arrays are in use until it is done.",
                   nb::type_slots(slots))
      .def("done", &Work::done, "Whether `wait` would return or raise at once.")
      .def("wait", &Work::wait, nb::arg("timeout").none() = nb::none(),
           "Return the call's result. After `timeout` seconds, raise StallError and leave the call "
           "running.");
  module.def("outlast", &Work::outlast);
  module.def("communicator_of", &Work::communicator);
  module.def("count_ends", &Work::ends);
  module.def("give_up", &Work::give_up);
  module.def("await_end", &Work::await_end);
}

}  // namespace plait
