#include "transport/tcp/openssl.h"

#include <dlfcn.h>
#include <pthread.h>

#include <atomic>
#include <cstdlib>
#include <ctime>
#include <stdexcept>
#include <string>

namespace plait::openssl {

namespace {

constexpr const char* kNames[] = {"libssl.so.3", "libssl.so.4", "libssl.so.1.1"};

// Calls share it. `fork` and `exit` take it alone, and must not be starved by a stream of calls.
#ifdef PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP
constexpr pthread_rwlock_t kUnlocked = PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP;
#else
constexpr pthread_rwlock_t kUnlocked = PTHREAD_RWLOCK_INITIALIZER;
#endif
pthread_rwlock_t in_use = kUnlocked;
std::atomic<bool> is_exiting = false;

void end_calls() {
  is_exiting = true;
  // This thread may itself be in a call, if it exits from a signal's handler.
  const timespec limit{std::time(nullptr) + 2, 0};
  if (!pthread_rwlock_timedwrlock(&in_use, &limit)) pthread_rwlock_unlock(&in_use);
}

// It is never unloaded. One that the process has already comes first.
void* open_library() {
  std::string trouble;
  for (const int only_if_loaded : {RTLD_NOLOAD, 0}) {
    for (const char* name : kNames) {
      if (void* handle = dlopen(name, RTLD_NOW | RTLD_LOCAL | only_if_loaded)) return handle;
      const char* error = dlerror();
      if (error && !only_if_loaded && trouble.empty()) trouble = error;
    }
  }
  throw std::runtime_error(trouble);
}

void* find(void* handle, const char* name) {
  if (void* function = dlsym(handle, name)) return function;
  throw std::runtime_error(std::string("libssl has no ") + name);
}

Library load() {
  void* const handle = open_library();
  // Before 1.1.1b, a connection ends at its 33rd change of key.
  if (reinterpret_cast<unsigned long (*)()>(find(handle, "OpenSSL_version_num"))() < 0x1010102f) {
    throw std::runtime_error("libssl is too old");
  }
  Library found;
#define PLAIT_FIND(name, type) found.name = reinterpret_cast<Pointer<type>>(find(handle, #name));
  PLAIT_OPENSSL_FUNCTIONS(PLAIT_FIND)
#undef PLAIT_FIND
  // Handlers run in reverse order, and the library registers its own as it starts.
  using Start = int(std::uint64_t, const void*);
  if (!reinterpret_cast<Start*>(find(handle, "OPENSSL_init_ssl"))(0, nullptr)) {
    throw std::runtime_error("libssl does not start");
  }
  std::atexit(end_calls);
  // Only the thread that took the lock can release it, and in the child that has another number.
  pthread_atfork([] { pthread_rwlock_wrlock(&in_use); }, [] { pthread_rwlock_unlock(&in_use); },
                 [] { in_use = kUnlocked; });
  return found;
}

}  // namespace

const Library& library() {
  static const Library loaded = load();
  return loaded;
}

Use::Use() { pthread_rwlock_rdlock(&in_use); }
Use::~Use() { pthread_rwlock_unlock(&in_use); }
Use::operator bool() const { return !is_exiting; }

}  // namespace plait::openssl
