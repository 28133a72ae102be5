// A custom call takes an array and a token, and gives one of each. Its one attribute is a number,
// under which plait/integrations/jax has filed a prepared collective.

#include "bindings/xla/handler.h"

#include <algorithm>
#include <shared_mutex>

#include "bindings/prepared.h"
#include "bindings/xla/ffi.h"
#include "system/pages.h"

namespace plait {

namespace {

// Long beside the cost of a thread, and short beside that of compiling.
constexpr Duration kGiveWayAfter = 10ms;

struct Entry {
  Entry(const Prepared& prepared, std::uint64_t result_bytes)
      : prepared(prepared), result_bytes(result_bytes) {}

  const Prepared prepared;
  const std::uint64_t result_bytes;  // What the collective leaves unwritten is zero.
  // For a program that also has collectives of XLA's own. They block too, and XLA may start the two
  // kinds in a different order on each rank, so a wait must not hold its thread for ever.
  std::atomic<bool> gives_way = false;
};

// Entries stay for good: XLA may run a program for as long as the process lives.
std::shared_mutex& entries_mutex = *new std::shared_mutex;
auto& entries = *new std::unordered_map<std::int64_t, Entry>;

void serve(std::int64_t number, const Prepared& prepared, std::uint64_t result_bytes,
           bool gives_way) {
  std::unique_lock lock(entries_mutex);
  Entry& entry = entries.try_emplace(number, prepared, result_bytes).first->second;
  if (gives_way) entry.gives_way = true;
}

const Entry* find(const xla::CallFrame& frame) {
  if (frame.operands.count != 2 || frame.results.count != 2 || frame.attributes.count != 1) {
    return nullptr;
  }
  std::shared_lock lock(entries_mutex);
  const auto found =
      entries.find(*static_cast<const std::int64_t*>(frame.attributes.items[0]->value));
  return found == entries.end() ? nullptr : &found->second;
}

xla::Error* make_error(const xla::Api& api, const char* message) {
  xla::NewError error{{sizeof error}, message, xla::kAborted};
  return api.create_error(&error);
}

// Python replaces this error with the communicator's own.
xla::Error* outcome(const xla::Api& api, const Request& request) {
  if (request.state.load(std::memory_order_acquire) == Request::State::done) return nullptr;
  return make_error(api, "a collective on Plait has failed");
}

// XLA runs short programs on the caller's thread, where nothing else would notice Ctrl-C.
void attend_to_python(const Prepared& prepared) {
  const bool warns = prepared.engine.claim_warning();
  if (!warns && gettid() != getpid()) return;
  PyGILState_STATE state;
  parked_at_shutdown([&] { state = PyGILState_Ensure(); });
  const nb::handle self = prepared.communicator;
  Communicator& communicator = Communicator::of(self);
  try {
    if (PyErr_CheckSignals()) throw nb::python_error();
    if (warns) call_python(communicator.callbacks.warn_of_stall, self);
  } catch (nb::python_error& error) {
    communicator.interruption = nb::borrow(error.value());
    communicator.interrupt(error);
  }
  PyGILState_Release(state);
}

void await(const Prepared& prepared, Request& request) {
  while (!request.ended() && !prepared.engine.wait(request, Clock::now() + kSignalCheck)) {
    attend_to_python(prepared);
  }
}

xla::Future* await_elsewhere(const xla::Api& api, const Prepared& prepared,
                             std::shared_ptr<Request> request) {
  xla::FutureArguments promise{{sizeof promise}, nullptr, nullptr};
  api.create_future(&promise);
  start_thread("plait-xla", [&api, &prepared, request, promise]() mutable {
    await(prepared, *request);
    promise.error = outcome(api, *request);
    (promise.error ? api.fail_future : api.fulfil_future)(&promise);
  }).detach();
  return promise.future;
}

xla::Error* run(xla::CallFrame& frame, const Entry& entry) {
  const Prepared& prepared = entry.prepared;
  std::byte *input = frame.operands.items[0]->data, *output = frame.results.items[0]->data;
  fault_in(output, entry.result_bytes);  // XLA allocates results afresh for every call.
  std::fill(output + prepared.output_bytes, output + entry.result_bytes, std::byte{});
  *frame.results.items[1]->data = std::byte{};
  if (!entry.gives_way.load(std::memory_order_relaxed)) {
    Request request;
    prepared.start(request, input, output);
    await(prepared, request);
    return outcome(*frame.api, request);
  }
  const std::shared_ptr<Request> request(new Request);
  prepared.start(*request, input, output);
  if (!request->ended() && !prepared.engine.wait(*request, Clock::now() + kGiveWayAfter)) {
    try {
      frame.future = await_elsewhere(*frame.api, prepared, request);
      return nullptr;
    } catch (const std::exception&) {
      await(prepared, *request);  // There is no thread to be had, and the engine has the arrays.
    }
  }
  return outcome(*frame.api, *request);
}

xla::Error* handle(xla::CallFrame* frame) noexcept {
  if (xla::Extension* asked = frame->head.extension; asked && asked->type == xla::kMetadata) {
    xla::Metadata& metadata = *reinterpret_cast<xla::MetadataRequest*>(asked)->metadata;
    metadata.version = {{sizeof(xla::Version)}, xla::kMajorVersion, xla::kMinorVersion};
    metadata.traits = 0;
    return nullptr;
  }
  const Entry* entry = find(*frame);
  if (entry) return run(*frame, *entry);
  return make_error(*frame->api,
                    "a program with collectives on Plait runs only through the plait.jax.jit "
                    "that compiled it");
}

}  // namespace

void define_xla(nb::module_& module) {
  nb::class_<Prepared>(module, "Prepared");
  module.def("serve_xla", serve);
  module.def("take_interruption", [](Communicator& communicator) {
    return std::exchange(communicator.interruption, nb::none());
  });
  module.def("xla_handler", [] { return nb::capsule(reinterpret_cast<void*>(handle)); });
}

}  // namespace plait
