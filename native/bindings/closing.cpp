// How a communicator ends: by `close()`, with its last reference, or with the process.
//
// The steps for the last two may run after the interpreter has ended. They read the pending work,
// which keeps itself and its arrays alive, but change no reference count and call no Python.

#include "bindings/closing.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <cstdio>

#include "bindings/communicator.h"
#include "bindings/exit.h"
#include "control/report.h"

namespace plait {

namespace {

Work& work_of(const nb::object& handle) { return *nb::inst_ptr<Work>(handle); }

struct Closing : Facet {
  using Facet::Facet;
};

}  // namespace

// Work that has failed is among it.
std::vector<const nb::object*> Communicator::owed(bool at_exit) const {
  std::vector<const nb::object*> found;
  if (is_finished()) return found;
  bool stuck = false;  // Behind a collective that the program has given up.
  for (const nb::object& handle : pending_) {
    const Work& work = work_of(handle);
    const Request::Kind kind = work.first().kind;
    if (kind == Request::Kind::receive || work.succeeded()) continue;
    const bool skip = at_exit && work.given_up_, collective = kind == Request::Kind::collective;
    stuck |= skip && collective;
    if (!skip && !(stuck && collective)) found.push_back(&handle);
  }
  return found;
}

void Communicator::say_farewell(bool at_exit) {
  if (is_finished()) return;
  // These are given up, so their senders may leave without failing what this rank still owes.
  for (const nb::object& handle : pending_) {
    Request& request = work_of(handle).first();
    if (request.kind != Request::Kind::receive) continue;
    request.wanted = false;
    request.polled_at.store({}, std::memory_order_relaxed);
  }
  if (!owed(at_exit).empty()) engine_->carry_out(Request::Kind::leave);
}

// A loss, a stall or an abort that has ended only receives which nobody needs has done no harm.
const Failure* Communicator::unseen_failure() {
  const Failure* failure = is_finished() ? nullptr : engine_->failure();
  if (!failure || is_pardoned()) return nullptr;
  using enum Failure::Kind;
  if (failure->kind == mismatch || failure->kind == unreceived || failure->kind == broken)
    return failure;
  const auto misleads = [](const nb::object& handle) {
    return work_of(handle).has_shown_end_ && !work_of(handle).succeeded();
  };
  const bool matters =
      has_raised_ || !owed(true).empty() || std::ranges::any_of(pending_, misleads);
  return matters ? failure : engine_->unmatched();
}

nb::list Communicator::leave() {
  is_leaving = true;
  say_farewell(false);
  // Appending allocates no object that the collector knows, so nothing changes `pending_`
  // meanwhile.
  nb::list works;
  for (const nb::object* handle : owed(false)) works.append(*handle);
  return works;
}

std::vector<std::string> Communicator::linger() {
  std::vector<std::string> sends;
  for (const nb::object* handle : owed(false)) {
    const Work& work = work_of(*handle);
    // The receive of a `sendrecv` is owed too, and writes the caller's array.
    const Request& last = work.operations_.back()->request;
    if (work.operations_.size() > 1 && last.kind != Request::Kind::send && !last.ended()) return {};
    if (work.first().kind != Request::Kind::send || work.has_ended()) continue;
    sends.push_back(describe(p2p_call_of(work.first())));
  }
  if (sends.empty() || !engine_->carry_out(Request::Kind::linger)) return {};
  engine_->refuse_calls();
  lingers_ = true;
  for (const nb::object& handle : pending_) work_of(handle).given_up_ = false;
  return sends;
}

void Communicator::audit(nb::handle self) {
  if (is_finished() || is_pardoned()) return;
  Request request;
  request.kind = Request::Kind::audit;
  engine_->submit(request);
  try {
    outlast(self, request, Time::max());
  } catch (nb::python_error& error) {
    abort("it was interrupted by " + kind_of(error.value()));
    throw;
  }
  const Failure* failure = unseen_failure();
  if (failure && failure != engine_->failure()) raise_failure(*failure);
  if (failure) raise_if_failed();
}

void Communicator::close() {
  if (depth_ != fork_depth) return;
  is_leaving = false;
  failure_known = true;
  without_gil([&] { engine_->close(); });
  watcher_.reset();
  heap_.reset();
  while (!pending_.empty()) forget(work_of(pending_.front()));
}

bool Communicator::is_open() { return depth_ == fork_depth && !lingers_ && !engine_->failure(); }

nb::list Communicator::watched_collectives() {
  nb::list works;
  for (const nb::object* handle : owed(true)) {
    const Request& request = work_of(*handle).first();
    if (request.kind == Request::Kind::collective && request.waiters) works.append(*handle);
  }
  return works;
}

void Communicator::pardon() {
  if (!is_finished()) pardoned_calls_ = engine_->calls();
}

bool Communicator::is_pardoned() {
  return depth_ == fork_depth && pardoned_calls_ == engine_->calls();
}

std::vector<Request*> Communicator::unfinished_at_exit() const {
  std::vector<Request*> requests;
  for (const nb::object* handle : owed(true)) {
    for (const auto& operation : work_of(*handle).operations_) {
      if (!operation->request.ended()) requests.push_back(&operation->request);
    }
  }
  return requests;
}

void Communicator::leave_at_exit() {
  say_farewell(true);
  // Their timeouts run from now on, side by side.
  for (Request* request : unfinished_at_exit()) {
    request->wanted = true;
    ++request->waiters;
  }
}

bool Communicator::owes_at_exit() { return !unfinished_at_exit().empty(); }

void Communicator::await_owed(Time until) {
  for (Request* request : unfinished_at_exit()) {
    if (!engine_->wait(*request, until)) return;
  }
}

void Communicator::explain_delay() {
  const std::vector<Request*> requests = unfinished_at_exit();
  if (requests.empty()) return;
  std::fprintf(stderr,
               "plait: rank %d cannot exit yet: %s is still waiting on communicator \"%s\"\n", rank,
               requests[0]->call.name->text, name.c_str());
}

void Communicator::finish() {
  if (depth_ != fork_depth) return;
  if (!is_finished() && !is_pardoned()) {
    for (const nb::object* handle : owed(true)) {
      const Request& request = work_of(*handle).first();
      if (!request.ended() || !has_routing_error(request)) continue;
      report_failure(rank, request.call.name->text + (": " + request.routing->fault));
    }
    engine_->carry_out(Request::Kind::audit);
    if (const Failure* failure = unseen_failure()) report_failure(rank, describe(*failure, name));
  }
  failure_known = true;
  engine_->close();
}

void define_closing(nb::module_& module) {
  using Of = const Closing&;
  nb::class_<Closing>(module, "Closing")
      .def(nb::init<Self>())
      .def_prop_ro("has_pending", [](Of of) { return of->has_pending(); })
      .def_prop_ro("is_open", [](Of of) { return of->is_open(); })
      .def_prop_ro("is_pardoned", [](Of of) { return of->is_pardoned(); })
      .def("pardon", [](Of of) { of->pardon(); })
      .def("forget_finished", [](Of of) { Communicator::clear(of.communicator.ptr()); })
      .def("watched_collectives", [](Of of) { return of->watched_collectives(); })
      .def("leave", [](Of of) { return of->leave(); })
      .def("linger", [](Of of) { return of->linger(); })
      .def("audit", [](Of of) { of->audit(of.communicator); })
      .def("close", [](Of of) { of->close(); });
}

}  // namespace plait
