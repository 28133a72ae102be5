#include "transport/tcp/tls.h"

#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <stdexcept>

#include "transport/tcp/openssl.h"

namespace plait {

using namespace openssl;

namespace {

// The suite that every implementation of TLS 1.3 must have, by name and by number.
constexpr char kSuite[] = "TLS_AES_128_GCM_SHA256";
constexpr unsigned char kSuiteNumber[] = {0x13, 0x01};

// A connection has only one possible key, so the key's name tells nothing.
constexpr unsigned char kIdentity[] = {'p', 'l', 'a', 'i', 't'};

constexpr std::size_t kRecordBytes = 16 * 1024;  // The most plaintext that TLS puts in a record.
constexpr std::size_t kBatchBytes = 8 * kRecordBytes;  // For one system call.

// RFC 8446, section 5.5, allows AES-GCM 2^24.5 records under one key, which a long job exceeds.
// OpenSSL does not count them. A new key costs a few hashes, so there is no need to come close.
constexpr unsigned kRecordsPerKey = 1 << 16;

int refuse(int error) {
  errno = error;
  return -1;
}

// Cuts a send's parts into records. A header shares its record with the start of its payload.
class Records {
 public:
  explicit Records(std::span<const iovec> parts) : parts_(parts) { take(0); }

  bool empty() const { return parts_.empty(); }

  // It is valid until the next call.
  std::span<const char> next() {
    if (parts_.size() == 1 || parts_[0].iov_len - offset_ >= kRecordBytes) {
      return take(kRecordBytes);
    }
    char* end = joined_;
    while (!empty() && end != std::end(joined_)) {
      end = std::ranges::copy(take(std::end(joined_) - end), end).out;
    }
    return {joined_, end};
  }

 private:
  std::span<const char> take(std::size_t most) {
    if (empty()) return {};
    const std::span piece(static_cast<const char*>(parts_[0].iov_base) + offset_,
                          std::min(most, parts_[0].iov_len - offset_));
    for (offset_ += piece.size(); !empty() && offset_ == parts_[0].iov_len; offset_ = 0) {
      parts_ = parts_.subspan(1);
    }
    return piece;
  }

  std::span<const iovec> parts_;
  std::size_t offset_ = 0;  // In the first part.
  char joined_[kRecordBytes];
};

}  // namespace

// What all connections have in common, and the functions that OpenSSL calls back.
struct Tls::Shared {
  static const Shared& get() {
    static const Shared shared;
    return shared;
  }

  // The system's configuration has been applied to a new context, so all that matters is set here.
  Shared() {
    const Library& api = library();
    const Use use;
    context = api.SSL_CTX_new(api.TLS_method());
    buffers = api.BIO_meth_new(kSourceAndSink, "plait");
    if (!context || !buffers || !api.SSL_CTX_ctrl(context, kSetMinVersion, kTls13, nullptr) ||
        !api.SSL_CTX_ctrl(context, kSetMaxVersion, kTls13, nullptr) ||
        !api.SSL_CTX_set_ciphersuites(context, kSuite)) {
      api.ERR_clear_error();
      throw std::runtime_error(std::string("libssl does not offer TLS 1.3 with ") + kSuite);
    }
    api.SSL_CTX_clear_options(context, kAllowNoDhe);
    api.SSL_CTX_ctrl(context, kSetSessionCacheMode, 0, nullptr);
    api.SSL_CTX_set_num_tickets(context, 0);
    api.SSL_CTX_set_psk_use_session_callback(context, offer_key);
    api.SSL_CTX_set_psk_find_session_callback(context, find_key);
    api.BIO_meth_set_read(buffers, read);
    api.BIO_meth_set_write(buffers, write);
    api.BIO_meth_set_ctrl(buffers,
                          [](Bio*, int what, long, void*) -> long { return what == kFlush; });
  }

  static Tls& owner(Bio* bio) { return *static_cast<Tls*>(library().BIO_get_data(bio)); }

  static int read(Bio* bio, char* target, int most) {
    Tls& tls = owner(bio);
    if ((tls.is_starved_ = tls.unread_.empty())) {
      library().BIO_set_flags(bio, kRetryRead);
      return -1;
    }
    library().BIO_clear_flags(bio, kRetryRead);
    const std::size_t count = std::min<std::size_t>(most, tls.unread_.size());
    std::memcpy(target, tls.unread_.data(), count);
    tls.unread_ = tls.unread_.subspan(count);
    return count;
  }

  static int write(Bio* bio, const char* ciphertext, int count) try {
    owner(bio).outgoing_.append(ciphertext, count);
    return count;
  } catch (const std::bad_alloc&) {  // No exception may pass through C.
    return -1;
  }

  // OpenSSL takes a pre-shared key in the form of a session, which it then owns.
  static int find_key(Ssl* ssl, const unsigned char*, std::size_t, Session** found) {
    const Library& api = library();
    const TlsKey& key = owner(api.SSL_get_rbio(ssl)).key_;
    const Cipher* cipher = api.SSL_CIPHER_find(ssl, kSuiteNumber);
    Session* session = api.SSL_SESSION_new();
    if (cipher && session && api.SSL_SESSION_set1_master_key(session, key.data(), key.size()) &&
        api.SSL_SESSION_set_cipher(session, cipher) &&
        api.SSL_SESSION_set_protocol_version(session, kTls13)) {
      *found = session;
      return 1;
    }
    api.SSL_SESSION_free(session);
    return 0;
  }

  static int offer_key(Ssl* ssl, const void*, const unsigned char** identity, std::size_t* length,
                       Session** offered) {
    *identity = kIdentity;
    *length = sizeof kIdentity;
    return find_key(ssl, kIdentity, sizeof kIdentity, offered);
  }

  Context* context;
  BioMethod* buffers;
};

void Tls::require() { Shared::get(); }

Tls::Tls(const TlsKey& key, Role role) : key_(key) {
  const Shared& shared = Shared::get();
  const Library& api = library();
  locked([&] {
    ssl_ = api.SSL_new(shared.context);
    Bio* bio = ssl_ ? api.BIO_new(shared.buffers) : nullptr;
    if (!bio) return fail(ENOMEM);
    api.BIO_set_data(bio, this);
    api.BIO_set_init(bio, 1);
    api.SSL_set_bio(ssl_, bio, bio);
    if (role == Role::server) {
      api.SSL_set_accept_state(ssl_);
    } else {
      api.SSL_set_connect_state(ssl_);
      // A server may pass over the key and show a certificate. The context trusts none.
      api.SSL_set_verify(ssl_, kVerifyPeer, nullptr);
    }
    return 0;
  });
}

Tls::~Tls() {
  if (const Use use; use) library().SSL_free(ssl_);
}

template <typename Body>
ssize_t Tls::locked(Body body) {
  const Use use;
  if (!use) {
    has_buffered_.store(false, std::memory_order_relaxed);  // Readers loop while it is set.
    return refuse(EAGAIN);
  }
  std::lock_guard lock(mutex_);
  const ssize_t result = error_ ? refuse(error_) : body();
  has_unsent_.store(!outgoing_.empty(), std::memory_order_relaxed);
  has_buffered_.store(!error_ && (!unread_.empty() || library().SSL_pending(ssl_)),
                      std::memory_order_relaxed);
  return result;
}

int Tls::handshake(int socket) {
  return locked([&] {
    while (!is_established_) {
      is_starved_ = false;
      is_established_ = library().SSL_do_handshake(ssl_) == 1;
      // A session counts as reused if the handshake has used the pre-shared key.
      if (is_established_ ? !library().SSL_session_reused(ssl_) : !is_starved_)
        return fail(EBADMSG);
      if (is_established_) break;
      if (push(socket, 0)) return -1;
      if (const ssize_t count = pull(socket); count <= 0) return count ? -1 : refuse(ECONNRESET);
    }
    return push(socket, 0);
  });
}

ssize_t Tls::send(int socket, std::span<const iovec> parts) {
  return locked([&]() -> ssize_t {
    if (!is_established_) return refuse(ENOTCONN);
    if (push(socket, 0)) return -1;
    std::size_t taken = 0;
    for (Records records(parts); !records.empty();) {
      const std::span<const char> record = records.next();
      if (!seal(record.data(), record.size())) return fail(EPROTO);
      taken += record.size();
      if (outgoing_.size() < kBatchBytes && !records.empty()) continue;
      if (!push(socket, records.empty() ? 0 : MSG_MORE)) continue;
      if (errno != EAGAIN) return -1;
      break;
    }
    return taken;
  });
}

ssize_t Tls::recv(int socket, void* target, std::size_t bytes) {
  return locked([&]() -> ssize_t {
    if (!is_established_) return refuse(ENOTCONN);
    std::size_t done = 0;
    while (done < bytes) {
      if (unread_.empty() && !library().SSL_pending(ssl_)) {
        // The kernel reports an error only once, so it is not asked while there are bytes to
        // return.
        if (done) break;
        if (const ssize_t count = pull(socket); count <= 0) return count;
      }
      is_starved_ = false;
      const int count = library().SSL_read(ssl_, static_cast<char*>(target) + done,
                                           std::min(bytes - done, kRecordBytes));
      if (count > 0) {
        done += count;
      } else if (!is_starved_) {
        shutdown(socket,
                 SHUT_RD);  // So that every `poll` shows the error. The peer notices nothing.
        fail(EBADMSG);
        return done ? static_cast<ssize_t>(done) : -1;
      }
    }
    return done;
  });
}

ssize_t Tls::flush(int socket) {
  return locked([&]() -> ssize_t {
    const std::size_t before = written_, unsent = outgoing_.size() - before;
    if (!push(socket, 0)) return unsent;
    return written_ > before ? static_cast<ssize_t>(written_ - before) : -1;
  });
}

bool Tls::seal(const void* plaintext, std::size_t bytes) {
  // The write then tells the peer, and changes the key.
  if (++records_ % kRecordsPerKey == 0 && !library().SSL_key_update(ssl_, kUpdateOwnKey)) {
    return false;
  }
  return library().SSL_write(ssl_, plaintext, bytes) == static_cast<int>(bytes);
}

// Returns 0 if no ciphertext is left.
int Tls::push(int socket, int flags) {
  if (outgoing_.empty()) return 0;
  const ssize_t count = ::send(socket, outgoing_.data() + written_, outgoing_.size() - written_,
                               flags | MSG_NOSIGNAL | MSG_DONTWAIT);
  if (count < 0 && errno == EAGAIN) return -1;
  if (count >= 0 && (written_ += count) < outgoing_.size()) return refuse(EAGAIN);
  // After an error the socket takes nothing more, but what the peer has sent can still be read.
  outgoing_.clear();
  written_ = 0;
  return count < 0 ? -1 : 0;
}

// OpenSSL must have taken all earlier ciphertext.
ssize_t Tls::pull(int socket) {
  const ssize_t count = ::recv(socket, incoming_.at_least(kBatchBytes), kBatchBytes, MSG_DONTWAIT);
  if (count > 0) unread_ = {incoming_.data(), static_cast<std::size_t>(count)};
  return count;
}

int Tls::fail(int error) {
  library().ERR_clear_error();  // Or the thread's next user of OpenSSL would take it for its own.
  outgoing_.clear();
  return refuse(error_ = error);
}

}  // namespace plait
