// What the engine holds of the operating system, in a way that survives `fork`.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <thread>
#include <utility>

namespace plait {

// The number of forks between the first process and this one. An object made under another number
// belongs to an ancestor: its threads are gone and its locks may be held for ever.
extern unsigned fork_depth;

[[noreturn]] void throw_errno(const std::string& action);

// An owned file descriptor. A forked child closes them all at once, or it would keep the parent's
// sockets open and so hide the parent's death.
class Descriptor {
 public:
  Descriptor() = default;
  explicit Descriptor(int fd);
  Descriptor(Descriptor&& other) noexcept { *this = std::move(other); }
  Descriptor& operator=(Descriptor&& other) noexcept;
  ~Descriptor() { reset(); }

  int get() const { return fd_; }
  explicit operator bool() const { return fd_ >= 0; }
  void reset();
  std::uint64_t file_size() const;

 private:
  int fd_ = -1;
  unsigned depth_ = 0;
};

// A shared, writable mapping of part of a file. A forked child has it only on request,
// or a child that lives long would keep the whole file's memory in use.
class Mapping {
 public:
  Mapping() = default;
  // It lies at `hint` if that address is free.
  Mapping(const Descriptor& file, std::uint64_t offset, std::size_t bytes, void* hint = nullptr);
  // Of a new file that has no descriptor, and no limit on its size. It is inherited.
  explicit Mapping(std::size_t bytes);
  Mapping(Mapping&& other) noexcept { *this = std::move(other); }
  Mapping& operator=(Mapping&& other) noexcept;
  ~Mapping();

  std::byte* data() const { return data_; }
  std::size_t size() const { return size_; }

  void start_inheriting();
  void stop_inheriting();

 private:
  std::byte* data_ = nullptr;
  std::size_t size_ = 0;
  std::optional<unsigned> only_at_depth_;
};

// Starts a thread that takes no signals, so that Ctrl-C always reaches one of the user's.
std::thread start_thread(const char* name, std::function<void()> body);

// An eventfd, rung to end a `poll` and cleared by the thread that polled.
Descriptor make_doorbell();
void ring(const Descriptor& doorbell);
void clear(const Descriptor& doorbell);

}  // namespace plait
