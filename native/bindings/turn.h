// What keeps a rank's collectives in the order that its peers have.
#pragma once

#include <algorithm>
#include <list>
#include <optional>

#include "bindings/control.h"
#include "bindings/exit.h"
#include "bindings/gpu.h"

namespace plait {

// A collective that never reaches the engine still uses up its number.
class Turn {
 public:
  Turn(Engine& engine, const Name& name) : engine_(engine), name_(name) {}
  ~Turn() {
    if (!taken_) engine_.refuse(name_);
  }
  void take() { taken_ = true; }

  [[gnu::noinline]] nb::object take_on_gpu(nb::handle self, Operation& operation,
                                           const PlanKey& key, bool async) {
    return call_on_gpu(self, operation, key, async, taken_);
  }

 private:
  Engine& engine_;
  const Name& name_;
  bool taken_ = false;
};

// Marks a blocking collective. Two threads that are in one at once cannot know which was issued
// first, so ranks could pair them differently, and if they look alike no check would notice.
class Occupancy {
 public:
  Occupancy(nb::handle self, const Name& name) {
    if (count) [[unlikely]] {
      join_others(self, name);
    } else {
      first.communicator = self.ptr();
      first.thread = __builtin_thread_pointer();
    }
    ++count;
  }
  ~Occupancy() {
    --count;
    if (place_) [[unlikely]] {
      others.erase(*place_);
    } else {
      first.communicator = nullptr;
    }
  }

 private:
  struct Entry {
    PyObject* communicator;
    void* thread;
  };

  [[gnu::cold]] void join_others(nb::handle self, const Name& name) {
    const Entry own{self.ptr(), __builtin_thread_pointer()};
    const auto rival = [&](const Entry& other) {
      return other.communicator == own.communicator && other.thread != own.thread;
    };
    if (rival(first) || std::ranges::any_of(others, rival)) {
      raise(plait_error.ptr(),
            name.text +
                (" was called on communicator " + shown(lenient(Communicator::of(self).name))) +
                " while another thread is in a collective on it, so ranks could pair the two calls "
                "differently. Take turns in one order, or give each thread a communicator or "
                "process group of its own");
    }
    place_ = others.insert(others.end(), own);
  }

  // Guarded by the GIL. A call that is alone in its process, as most are, touches no container.
  static inline unsigned count = 0;
  static inline Entry first{};
  static inline std::list<Entry>& others = *new std::list<Entry>;  // Daemon threads outlast exit.

  std::optional<std::list<Entry>::iterator> place_;
};

}  // namespace plait
