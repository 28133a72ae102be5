// A connected socket, with or without TLS. Its calls never block and raise no SIGPIPE. Their
// results and `errno` are those of the system's calls. One thread may send while another receives.
#pragma once

#include <sys/socket.h>

#include <memory>
#include <span>

#include "system/process.h"
#include "transport/tcp/tls.h"

namespace plait {

class Stream {
 public:
  Stream() = default;
  explicit Stream(Descriptor socket, std::unique_ptr<Tls> tls = nullptr)
      : socket_(std::move(socket)), tls_(std::move(tls)) {}

  explicit operator bool() const { return static_cast<bool>(socket_); }

  // For `poll` and options. Bytes may be written to it directly only if it is not encrypted.
  const Descriptor& fd() const { return socket_; }
  bool is_encrypted() const { return tls_ != nullptr; }

  // Returns 0 once the stream can be used.
  int handshake() { return tls_ ? tls_->handshake(socket_.get()) : 0; }

  // The bytes that it reports as taken no longer depend on the caller's memory, but some may have
  // yet to reach the kernel: see `has_unsent`. With `more`, further bytes follow at once.
  ssize_t send(std::span<const iovec> parts, bool more = false) {
    if (tls_) return tls_->send(socket_.get(), parts);
    msghdr message{};
    message.msg_iov = const_cast<iovec*>(parts.data());
    message.msg_iovlen = parts.size();
    return sendmsg(socket_.get(), &message, MSG_NOSIGNAL | MSG_DONTWAIT | (more ? MSG_MORE : 0));
  }

  ssize_t send(const void* bytes, std::size_t count) {
    const iovec whole{const_cast<void*>(bytes), count};
    return send({&whole, 1});
  }

  ssize_t recv(void* target, std::size_t bytes) {
    if (tls_) return tls_->recv(socket_.get(), target, bytes);
    return ::recv(socket_.get(), target, bytes, MSG_DONTWAIT);
  }

  // While this holds, the owner must poll for POLLOUT and `flush`, whose result is like that of a
  // send of ciphertext.
  bool has_unsent() const { return tls_ && tls_->has_unsent(); }
  ssize_t flush() { return has_unsent() ? tls_->flush(socket_.get()) : 0; }

  // Whether `recv` may have something that `poll` cannot show. Never so after a `recv` that got
  // less than it asked for.
  bool has_buffered() const { return tls_ && tls_->has_buffered(); }

 private:
  Descriptor socket_;
  std::unique_ptr<Tls> tls_;
};

}  // namespace plait
