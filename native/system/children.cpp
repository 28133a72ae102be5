// Fork number n leaves its child a lock on byte n of an empty file. The lock belongs to an open
// file description, to which only a mapping in the child refers. So it passes to grandchildren,
// outlasts the closing of all descriptors, and goes with the address space, even on SIGKILL.

#include "system/children.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <map>
#include <mutex>
#include <system_error>
#include <vector>

#include "system/clock.h"
#include "system/process.h"

namespace plait {

namespace {

// No descriptor can be polled for the end of a lock.
constexpr Duration kBetweenLooks = 200ms;

struct Forks {
  std::uint64_t first, end;
  auto operator<=>(const Forks&) const = default;
};

using Releases = std::vector<std::function<void()>>;

flock lock_on(Forks forks, short type) {
  flock lock{};
  lock.l_type = type;
  lock.l_start = forks.first;
  lock.l_len = forks.end - forks.first;
  return lock;
}

class Children {
 public:
  std::uint64_t track() {
    std::lock_guard lock(mutex_);
    ++tracked_;
    return forks_;
  }

  std::uint64_t count() {
    std::lock_guard lock(mutex_);
    return forks_;
  }

  void release(std::uint64_t first_fork, std::function<void()> run) {
    std::lock_guard lock(mutex_);
    --tracked_;
    const Forks forks{first_fork, forks_};
    if (first_fork < unmarked_end_) {
      never_due_.push_back(std::move(run));
    } else if (are_gone(forks)) {
      run();
    } else {
      pending_[forks].push_back(std::move(run));
      start_looking();
    }
    close_if_unused();
  }

  void release_due() {
    std::lock_guard lock(mutex_);
    look();
  }

  // The mutex is held from one to the other, so a fork comes wholly before or after any call above.
  void before_fork() {
    mutex_.lock();
    if (!tracked_) return;
    const int saved = errno;
    if (!(mark_ = make_mark())) unmarked_end_ = forks_ + 1;
    ++forks_;
    errno = saved;
  }
  void after_fork() {
    if (mark_) munmap(std::exchange(mark_, nullptr), 1);
    mutex_.unlock();
  }

 private:
  // Returns the mapping that holds the next fork's lock, or null.
  void* make_mark() {
    // By number, since older C libraries lack the function.
    if (!file_) file_ = Descriptor(syscall(SYS_memfd_create, "plait-forks", /*MFD_CLOEXEC*/ 1));
    if (!file_) return nullptr;
    char path[32];
    std::snprintf(path, sizeof path, "/proc/self/fd/%d", file_.get());
    const Descriptor description(open(path, O_RDONLY | O_CLOEXEC));
    flock lock = lock_on({forks_, forks_ + 1}, F_RDLCK);
    if (!description || fcntl(description.get(), F_OFD_SETLK, &lock) != 0) return nullptr;
    void* mark = mmap(nullptr, 1, PROT_NONE, MAP_SHARED, description.get(), 0);
    return mark == MAP_FAILED ? nullptr : mark;
  }

  bool are_gone(Forks forks) const {
    if (forks.first == forks.end) return true;
    flock lock = lock_on(forks, F_WRLCK);
    return fcntl(file_.get(), F_OFD_GETLK, &lock) == 0 && lock.l_type == F_UNLCK;
  }

  void look() {
    std::erase_if(pending_, [&](const auto& each) {
      if (!are_gone(each.first)) return false;
      for (const auto& run : each.second) run();
      return true;
    });
    close_if_unused();
  }

  void start_looking() {
    if (is_looking_) return;
    try {
      start_thread("plait-release", [this] {
        std::unique_lock lock(mutex_);
        for (; !pending_.empty(); look()) {
          lock.unlock();
          std::this_thread::sleep_for(kBetweenLooks);
          lock.lock();
        }
        is_looking_ = false;
      }).detach();
      is_looking_ = true;
    } catch (const std::system_error&) {
      // Without a thread, `release_due` looks.
    }
  }

  void close_if_unused() {
    if (!tracked_ && pending_.empty()) file_.reset();
  }

  std::mutex mutex_;
  std::uint64_t tracked_ = 0, forks_ = 0;
  std::uint64_t unmarked_end_ = 0;  // The fork before this one got no lock, so its end is unknown.
  Descriptor file_;
  void* mark_ = nullptr;
  std::map<Forks, Releases> pending_;
  Releases never_due_;
  bool is_looking_ = false;
};

// Never destroyed: the thread may outlast `main`, and a child must leave its parent's alone.
Children* current = nullptr;

// Handlers that are registered later prepare earlier, so these may still use a Descriptor.
Children& children() {
  [[maybe_unused]] static const int registered = [] {
    current = new Children;
    return pthread_atfork([] { current->before_fork(); }, [] { current->after_fork(); },
                          [] { current = new Children; });
  }();
  return *current;
}

}  // namespace

std::uint64_t track_forks() { return children().track(); }

std::uint64_t count_forks() { return children().count(); }

void release_after_children(std::uint64_t first_fork, std::function<void()> release) {
  children().release(first_fork, std::move(release));
}

void release_due() { children().release_due(); }

}  // namespace plait
