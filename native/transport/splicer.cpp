#include "transport/splicer.h"

#include <fcntl.h>
#include <signal.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cerrno>

namespace plait {

namespace {

constexpr int kPipeBytes = 1 << 20;  // A slice, however it lies across pages.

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

ssize_t Splicer::send(const Descriptor& socket, std::span<const std::byte> bytes) {
  if (!held_ && !refused_) {
    const iovec pages{const_cast<std::byte*>(bytes.data()), bytes.size()};
    const ssize_t taken = in_ || open() ? vmsplice(in_.get(), &pages, 1, SPLICE_F_NONBLOCK) : -1;
    refused_ = taken <= 0;
    held_ = refused_ ? 0 : taken;
  }
  if (!refused_) {
    const ssize_t count = splice_quietly(out_, socket, held_);
    if (count > 0) held_ -= count;
    if (count > 0 || errno == EAGAIN || errno == EINTR) return count;
    refused_ = true;  // If the fault is the socket's, `send` will meet it too.
  }
  return ::send(socket.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL);
}

// A user may have only so many long pipes, and a short one would be slower than copying.
bool Splicer::open() {
  int ends[2];
  if (pipe2(ends, O_NONBLOCK | O_CLOEXEC)) return false;
  Descriptor out(ends[0]), in(ends[1]);
  if (fcntl(in.get(), F_SETPIPE_SZ, kPipeBytes) < 0) return false;
  out_ = std::move(out);
  in_ = std::move(in);
  return true;
}

}  // namespace plait
