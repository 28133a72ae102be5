#include "system/page_watch.h"

#include <fcntl.h>
#include <linux/userfaultfd.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cinttypes>
#include <cstdio>
#include <fstream>
#include <memory>
#include <string_view>

namespace plait {

namespace {

// Linux has these from 5.7 and 5.11 on, but the headers of a wheel's build may be older.
struct WriteProtect {
  uffdio_range range;
  std::uint64_t mode;
};
constexpr unsigned long kWriteProtect = _IOWR(UFFDIO, 0x06, WriteProtect);
constexpr int kUserModeOnly = 1;  // With this, a userfaultfd needs no privilege.

// Private memory of no file, or an array of `comm.empty`, whose pages leave its file only by way
// of its mapping, or as that goes: see HeapSpace::discard.
Mappings parse(const std::string& line) {
  PageRange range{};
  char access[5] = "";
  std::uint64_t inode = 1;
  std::sscanf(line.c_str(), "%" SCNxPTR "-%" SCNxPTR " %4s %*x %*s %" SCNu64, &range.start,
              &range.end, access, &inode);
  const std::string_view mode = access;
  return {range, (mode == "rw-p" && inode == 0) ||
                     (mode == "rw-s" && line.ends_with(" /memfd:plait (deleted)"))};
}

}  // namespace

PageRange PageRange::around(const void* data, std::size_t bytes) {
  static const std::uintptr_t page = sysconf(_SC_PAGESIZE);
  const auto start = reinterpret_cast<std::uintptr_t>(data);
  return {start & -page, (start + bytes + page - 1) & -page};
}

Mappings find_mappings(PageRange pages) {
  Mappings found{pages, true};
  std::uintptr_t reached = pages.start;
  std::ifstream maps("/proc/self/maps");
  for (std::string line; reached < pages.end && std::getline(maps, line);) {
    const auto [range, is_watchable] = parse(line);
    if (!range.overlaps(pages)) continue;
    found.range = {std::min(found.range.start, range.start), std::max(found.range.end, range.end)};
    found.is_watchable &= is_watchable;
    reached = range.end;
  }
  found.is_watchable &= reached >= pages.end;
  return found;
}

PageWatch* PageWatch::get() {
  // A forked child's mappings are not registered. It gets a watch of its own, and takes no lock
  // that its parent may have held.
  struct Opened {
    const unsigned depth = fork_depth;
    std::once_flag once;
    PageWatch* watch = nullptr;
  };
  static std::atomic<Opened*> latest = nullptr;
  Opened* opened = latest.load();
  if (!opened || opened->depth != fork_depth) {
    auto fresh = std::make_unique<Opened>();
    if (latest.compare_exchange_strong(opened, fresh.get())) opened = fresh.release();
  }
  std::call_once(opened->once, [&] { opened->watch = open(); });
  return opened->watch;
}

PageWatch* PageWatch::open() try {
  Descriptor events(syscall(SYS_userfaultfd, O_CLOEXEC | O_NONBLOCK | kUserModeOnly));
  uffdio_api api{
      UFFD_API, UFFD_FEATURE_EVENT_UNMAP | UFFD_FEATURE_EVENT_REMOVE | UFFD_FEATURE_EVENT_REMAP, 0};
  if (!events || ioctl(events.get(), UFFDIO_API, &api)) return nullptr;
  void* page = mmap(nullptr, 1, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (page == MAP_FAILED) return nullptr;
  std::unique_ptr<PageWatch> self(new PageWatch(std::move(events), PageRange::around(page, 1)));
  if (!self->watch(self->probe_) || !self->is_settled()) return nullptr;

  // A thread that is starting may allocate, so nothing else is watched until it has started.
  const auto started = std::make_shared<std::atomic_flag>();
  start_thread("plait-pages", [started, watch = self.get()] {
    started->test_and_set();
    started->notify_one();
    watch->listen();
  }).detach();
  started->wait(false);
  return self.release();
} catch (const std::exception&) {
  return nullptr;
}

bool PageWatch::watch(PageRange pages) {
  uffdio_register request{{pages.start, pages.bytes()}, UFFDIO_REGISTER_MODE_WP, 0};
  return ioctl(events_.get(), UFFDIO_REGISTER, &request) == 0;
}

// Linux counts a change from before it takes effect until its report has been read, and meanwhile
// answers this request with EAGAIN. Before 5.15 the count was a flag, which two changes could fool.
bool PageWatch::is_settled() const {
  WriteProtect request{{probe_.start, probe_.bytes()}, 0};
  return ioctl(events_.get(), kWriteProtect, &request) == 0;
}

void PageWatch::read_changes(std::uint64_t& next, std::vector<PageRange>& changes) {
  changes.reserve(changes.size() + latest_.size());
  std::lock_guard lock(mutex_);
  if (count_ - next > latest_.size()) {
    changes.push_back({0, UINTPTR_MAX});
    next = count_;
  }
  for (; next < count_; ++next) changes.push_back(latest_[next % latest_.size()]);
}

void PageWatch::listen() {
  for (pollfd ready{events_.get(), POLLIN, 0}; !(ready.revents & POLLNVAL);) {
    poll(&ready, 1, -1);
    // Reading lets the changing thread go on, so it and the record must be one step.
    std::lock_guard lock(mutex_);
    uffd_msg message;
    if (read(events_.get(), &message, sizeof message) != sizeof message) continue;
    const auto& what = message.arg;
    latest_[count_++ % latest_.size()] =
        message.event == UFFD_EVENT_REMAP
            ? PageRange{what.remap.from, what.remap.from + what.remap.len}
            : PageRange{what.remove.start, what.remove.end};
  }
}

}  // namespace plait
