#include "bindings/torch/storage.h"

#include <pthread.h>

#include <mutex>
#include <unordered_map>

namespace plait {

namespace {

using Deleter = void (*)(void*);

// How a c10::StorageImpl begins. PyTorch does not promise it, so samples are tried first.
struct Storage {
  void* methods;
  std::uint64_t references;
  void* data;
  Deleter deleter;
  void* context;  // The deleter's argument.
};

struct Hold {
  unsigned calls = 0;
  bool dropped = false;  // By PyTorch.
};

// PyTorch frees on any thread, with or without the GIL, and until the process ends.
std::mutex& mutex = *new std::mutex;
auto& holds = *new std::unordered_map<void*, Hold>;
Deleter ordinary_deleter = nullptr;  // Of PyTorch's allocator for the CPU.

[[maybe_unused]] const int fork_handlers =
    pthread_atfork([] { mutex.lock(); }, [] { mutex.unlock(); }, [] { mutex.unlock(); });

// It acts as the ordinary one on memory that no call holds, so it is never taken out again.
void patient_deleter(void* memory) {
  std::unique_lock lock(mutex);
  if (const auto held = holds.find(memory); held != holds.end()) {
    held->second.dropped = true;
    return;
  }
  lock.unlock();
  ordinary_deleter(memory);
}

void release(void* memory) noexcept {
  std::unique_lock lock(mutex);
  const auto held = holds.find(memory);
  if (--held->second.calls) return;
  const bool dropped = held->second.dropped;
  holds.erase(held);
  lock.unlock();
  if (dropped) ordinary_deleter(memory);
}

Storage& inside(nb::handle storage) {
  return *static_cast<Storage*>(PyLong_AsVoidPtr(storage.attr("_cdata").ptr()));
}

Deleter find_deleter() {
  Deleter found = nullptr;
  try {
    for (int bytes : {64, 4096}) {
      const nb::object sample =
          nb::module_::import_("torch").attr("UntypedStorage")(bytes, nb::arg("device") = "cpu");
      const Storage& storage = inside(sample);
      void* data = PyLong_AsVoidPtr(sample.attr("data_ptr")().ptr());
      if (storage.data != data || storage.context != data) return nullptr;
      if (found && found != storage.deleter) return nullptr;
      found = storage.deleter;
    }
  } catch (nb::python_error& error) {
    if (!error.matches(PyExc_Exception)) throw;
    return nullptr;
  }
  return found;
}

}  // namespace

nb::object hold_storage(nb::handle tensor) {
  // Not a static's initialiser: the search may let go of the GIL, and must then hold no lock.
  static bool searched = false;
  if (!std::exchange(searched, true)) ordinary_deleter = find_deleter();
  const nb::object owner = call_python(tensor.attr("untyped_storage"));
  if (!ordinary_deleter) return owner;
  Storage& storage = inside(owner);
  // Other deleters belong to memory that is mapped or borrowed, which cannot be resized.
  if (storage.deleter != ordinary_deleter && storage.deleter != patient_deleter) return owner;
  if (!storage.context) return owner;
  storage.deleter = patient_deleter;
  {
    std::lock_guard lock(mutex);
    ++holds[storage.context].calls;
  }
  return nb::capsule(storage.context, release);
}

}  // namespace plait
