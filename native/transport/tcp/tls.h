// One end of a TLS 1.3 connection, with a pre-shared key and an ephemeral key exchange.
//
// OpenSSL works on two buffers here and never sees the socket. So it raises no SIGPIPE, never needs
// a write to be repeated with the same memory, and one system call moves several records.
//
// No call blocks. Those that fail return -1 and set `errno`, which is EBADMSG for bytes that the
// peer cannot have sent. Any thread may make any call.
#pragma once

#include <sys/types.h>
#include <sys/uio.h>

#include <array>
#include <atomic>
#include <mutex>
#include <span>
#include <string>

#include "system/buffer.h"

namespace plait {

namespace openssl {
struct Ssl;
}

using TlsKey = std::array<unsigned char, 32>;

class Tls {
 public:
  enum class Role { client, server };

  // Throws std::runtime_error, with the reason, unless this process can use TLS.
  static void require();

  Tls(const TlsKey&, Role);
  ~Tls();

  // Returns 0 once both ends have proved the key, which must come before `send` and `recv`. The
  // socket's end is ECONNRESET here.
  int handshake(int socket);

  // See Stream for these. A killed process cannot say that it closes, so neither does any other:
  // `recv` returns 0 at the socket's end, and messages must have lengths.
  ssize_t send(int socket, std::span<const iovec>);
  ssize_t recv(int socket, void* target, std::size_t bytes);
  ssize_t flush(int socket);
  bool has_unsent() const { return has_unsent_.load(std::memory_order_relaxed); }
  bool has_buffered() const { return has_buffered_.load(std::memory_order_relaxed); }

 private:
  struct Shared;

  template <typename Body>
  ssize_t locked(Body);

  // These need the mutex.
  bool seal(const void* plaintext, std::size_t bytes);
  int push(int socket, int flags);
  ssize_t pull(int socket);
  int fail(int error);

  const TlsKey key_;
  // Copies of what the mutex guards, as of the end of the last call.
  std::atomic<bool> has_unsent_ = false, has_buffered_ = false;
  std::mutex mutex_;  // OpenSSL has one state for both directions.
  openssl::Ssl* ssl_ = nullptr;
  int error_ = 0;  // Once set, every call fails with it.
  bool is_established_ = false;
  bool is_starved_ = false;  // OpenSSL has asked for ciphertext that has not come.
  unsigned records_ = 0;     // Sent under the present key.
  std::string outgoing_;
  std::size_t written_ = 0;
  Buffer incoming_;
  std::span<const std::byte> unread_;  // Of `incoming_`.
};

}  // namespace plait
