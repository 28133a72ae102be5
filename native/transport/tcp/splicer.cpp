#include "transport/tcp/splicer.h"

#include <fcntl.h>
#include <signal.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>

namespace plait {

namespace {

constexpr int kPipeBytes = 1 << 20;  // A slice, however it lies across pages.
constexpr unsigned kMaxPipes = 2;

// `splice` has no MSG_NOSIGNAL.
ssize_t splice_quietly(const Descriptor& pipe, const Descriptor& socket, std::size_t bytes) {
  sigset_t broken_pipe, before;
  sigemptyset(&broken_pipe);
  sigaddset(&broken_pipe, SIGPIPE);
  pthread_sigmask(SIG_BLOCK, &broken_pipe, &before);
  const ssize_t count =
      splice(pipe.get(), nullptr, socket.get(), nullptr, bytes, SPLICE_F_NONBLOCK);
  const int error = errno;
  // A short count may hide the error, but not its signal.
  if (count != static_cast<ssize_t>(bytes) && !sigismember(&before, SIGPIPE)) {
    const timespec at_once{};
    sigtimedwait(&broken_pipe, nullptr, &at_once);
  }
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  errno = error;
  return count;
}

}  // namespace

void Pipes::give_back(Pipe pipe) {
  std::lock_guard lock(mutex_);
  spare_.push_back(std::move(pipe));
}

std::optional<Pipe> Pipes::take() {
  std::lock_guard lock(mutex_);
  if (!spare_.empty()) {
    Pipe pipe = std::move(spare_.back());
    spare_.pop_back();
    return pipe;
  }
  if (made_ == kMaxPipes) return std::nullopt;
  ++made_;
  int ends[2];
  if (pipe2(ends, O_NONBLOCK | O_CLOEXEC)) return std::nullopt;
  Pipe pipe{Descriptor(ends[0]), Descriptor(ends[1])};
  // A short one would be slower than copying.
  if (fcntl(pipe.in.get(), F_SETPIPE_SZ, kPipeBytes) < 0) return std::nullopt;
  return pipe;
}

// A pipe with which anything fails is not given back, so the same failure is not met for ever.
ssize_t Splicer::send(const Descriptor& socket, std::span<const std::byte> bytes) {
  if (!pipe_ && (pipe_ = pipes_.take())) {
    const iovec pages{const_cast<std::byte*>(bytes.data()), bytes.size()};
    held_ = std::max<ssize_t>(vmsplice(pipe_->in.get(), &pages, 1, SPLICE_F_NONBLOCK), 0);
  }
  if (pipe_ && held_) {
    const ssize_t count = splice_quietly(pipe_->out, socket, held_);
    if (count > 0 && (held_ -= count) == 0) pipes_.give_back(*std::exchange(pipe_, std::nullopt));
    if (count > 0 || errno == EAGAIN || errno == EINTR) return count;
  }
  pipe_.reset();  // If the fault is the socket's, `send` will meet it too.
  return ::send(socket.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL);
}

}  // namespace plait
