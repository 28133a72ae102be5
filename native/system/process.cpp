#include "system/process.h"

#include <pthread.h>
#include <signal.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <mutex>
#include <system_error>
#include <vector>

#include "system/limits.h"

namespace plait {

unsigned fork_depth = 0;

namespace {

// Never destroyed: other threads may close descriptors while the process exits.
std::mutex& open_mutex = *new std::mutex;
std::vector<int>& open_descriptors = *new std::vector<int>;

void enter_child() {
  for (int fd : open_descriptors) ::close(fd);
  open_descriptors.clear();
  ++fork_depth;
  open_mutex.unlock();
}

[[maybe_unused]] const int fork_handlers =
    pthread_atfork([] { open_mutex.lock(); }, [] { open_mutex.unlock(); }, enter_child);

std::byte* map(std::size_t bytes, int flags, int fd, std::uint64_t offset, void* hint = nullptr) {
  void* address = mmap(hint, bytes, PROT_READ | PROT_WRITE, flags, fd, offset);
  if (address != MAP_FAILED) return static_cast<std::byte*>(address);
  if (errno != ENOMEM || address_space_limit() == kUnlimited) throw_errno("map shared memory");
  throw LimitError(ENOMEM, "cannot map " + std::to_string(bytes >> 10) +
                               " KiB of shared memory within the " +
                               std::to_string(address_space_limit() >> 10) +
                               " KiB of address space that are allowed: raise `ulimit -v`");
}

}  // namespace

void throw_errno(const std::string& action) {
  throw std::system_error(errno, std::generic_category(), "cannot " + action);
}

Descriptor::Descriptor(int fd) : fd_(fd), depth_(fork_depth) {
  if (fd < 0) return;
  std::lock_guard lock(open_mutex);
  open_descriptors.push_back(fd);
}

Descriptor& Descriptor::operator=(Descriptor&& other) noexcept {
  reset();
  fd_ = std::exchange(other.fd_, -1);
  depth_ = other.depth_;
  return *this;
}

void Descriptor::reset() {
  if (fd_ >= 0 && depth_ == fork_depth) {
    std::lock_guard lock(open_mutex);
    std::erase(open_descriptors, fd_);
    ::close(fd_);
  }
  fd_ = -1;
}

std::uint64_t Descriptor::file_size() const {
  struct stat status;
  if (fstat(fd_, &status) != 0) throw_errno("find the size of a file");
  return status.st_size;
}

Mapping::Mapping(const Descriptor& file, std::uint64_t offset, std::size_t bytes, void* hint)
    : data_(map(bytes, MAP_SHARED, file.get(), offset, hint)), size_(bytes) {
  stop_inheriting();
}

Mapping::Mapping(std::size_t bytes)
    : data_(map(bytes, MAP_SHARED | MAP_ANONYMOUS, -1, 0)), size_(bytes) {}

void Mapping::start_inheriting() {
  if (!only_at_depth_) return;
  if (madvise(data_, size_, MADV_DOFORK) != 0) throw_errno("share memory with children");
  only_at_depth_.reset();
}

void Mapping::stop_inheriting() {
  if (madvise(data_, size_, MADV_DONTFORK) == 0) only_at_depth_ = fork_depth;
}

Mapping& Mapping::operator=(Mapping&& other) noexcept {
  std::swap(data_, other.data_);
  std::swap(size_, other.size_);
  std::swap(only_at_depth_, other.only_at_depth_);
  return *this;
}

Mapping::~Mapping() {
  if (data_ && only_at_depth_.value_or(fork_depth) == fork_depth) munmap(data_, size_);
}

std::thread start_thread(const char* name, std::function<void()> body) {
  struct Masked {
    Masked() {
      sigset_t all;
      sigfillset(&all);
      pthread_sigmask(SIG_SETMASK, &all, &before);
    }
    ~Masked() { pthread_sigmask(SIG_SETMASK, &before, nullptr); }
    sigset_t before;
  } masked;
  std::thread thread(std::move(body));
  pthread_setname_np(thread.native_handle(), name);
  return thread;
}

Descriptor make_doorbell() {
  Descriptor doorbell(eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC));
  if (!doorbell) throw_errno("make an eventfd");
  return doorbell;
}

void ring(const Descriptor& doorbell) { eventfd_write(doorbell.get(), 1); }

void clear(const Descriptor& doorbell) {
  eventfd_t rings;
  eventfd_read(doorbell.get(), &rings);
}

}  // namespace plait
