// OpenSSL, loaded at run time. The build needs none of its headers, so the few calls and numbers
// that Plait uses are declared here. They are the same in all versions from 1.1.1 on.
#pragma once

#include <cstddef>
#include <cstdint>

namespace plait::openssl {

struct Bio;
struct BioMethod;
struct Cipher;
struct Context;
struct Method;
struct Session;
struct Ssl;

inline constexpr int kTls13 = 0x0304;                  // TLS1_3_VERSION
inline constexpr int kSetSessionCacheMode = 44;        // SSL_CTRL_SET_SESS_CACHE_MODE
inline constexpr int kSetMinVersion = 123;             // SSL_CTRL_SET_MIN_PROTO_VERSION
inline constexpr int kSetMaxVersion = 124;             // SSL_CTRL_SET_MAX_PROTO_VERSION
inline constexpr std::uint64_t kAllowNoDhe = 1 << 10;  // SSL_OP_ALLOW_NO_DHE_KEX
inline constexpr int kVerifyPeer = 1;                  // SSL_VERIFY_PEER
inline constexpr int kUpdateOwnKey = 0;                // SSL_KEY_UPDATE_NOT_REQUESTED
inline constexpr int kSourceAndSink = 0x0400;          // BIO_TYPE_SOURCE_SINK
inline constexpr int kFlush = 11;                      // BIO_CTRL_FLUSH
inline constexpr int kRetryRead = 0x01 | 0x08;         // BIO_FLAGS_READ | BIO_FLAGS_SHOULD_RETRY

using UseSession = int(Ssl*, const void* digest, const unsigned char** identity, std::size_t*,
                       Session**);
using FindSession = int(Ssl*, const unsigned char* identity, std::size_t, Session**);

// clang-format off
#define PLAIT_OPENSSL_FUNCTIONS(X)                                                          \
  X(BIO_clear_flags, void(Bio*, int))                                                       \
  X(BIO_get_data, void*(Bio*))                                                              \
  X(BIO_meth_new, BioMethod*(int, const char*))                                             \
  X(BIO_meth_set_ctrl, int(BioMethod*, long (*)(Bio*, int, long, void*)))                   \
  X(BIO_meth_set_read, int(BioMethod*, int (*)(Bio*, char*, int)))                          \
  X(BIO_meth_set_write, int(BioMethod*, int (*)(Bio*, const char*, int)))                   \
  X(BIO_new, Bio*(const BioMethod*))                                                        \
  X(BIO_set_data, void(Bio*, void*))                                                        \
  X(BIO_set_flags, void(Bio*, int))                                                         \
  X(BIO_set_init, void(Bio*, int))                                                          \
  X(ERR_clear_error, void())                                                                \
  X(SSL_CIPHER_find, const Cipher*(Ssl*, const unsigned char*))                             \
  X(SSL_CTX_clear_options, std::uint64_t(Context*, std::uint64_t))                          \
  X(SSL_CTX_ctrl, long(Context*, int, long, void*))                                         \
  X(SSL_CTX_new, Context*(const Method*))                                                   \
  X(SSL_CTX_set_ciphersuites, int(Context*, const char*))                                   \
  X(SSL_CTX_set_num_tickets, int(Context*, std::size_t))                                    \
  X(SSL_CTX_set_psk_find_session_callback, void(Context*, FindSession*))                    \
  X(SSL_CTX_set_psk_use_session_callback, void(Context*, UseSession*))                      \
  X(SSL_SESSION_free, void(Session*))                                                       \
  X(SSL_SESSION_new, Session*())                                                            \
  X(SSL_SESSION_set1_master_key, int(Session*, const unsigned char*, std::size_t))          \
  X(SSL_SESSION_set_cipher, int(Session*, const Cipher*))                                   \
  X(SSL_SESSION_set_protocol_version, int(Session*, int))                                   \
  X(SSL_do_handshake, int(Ssl*))                                                            \
  X(SSL_free, void(Ssl*))                                                                   \
  X(SSL_get_rbio, Bio*(const Ssl*))                                                         \
  X(SSL_key_update, int(Ssl*, int))                                                         \
  X(SSL_new, Ssl*(Context*))                                                                \
  X(SSL_pending, int(const Ssl*))                                                           \
  X(SSL_read, int(Ssl*, void*, int))                                                        \
  X(SSL_session_reused, int(const Ssl*))                                                    \
  X(SSL_set_accept_state, void(Ssl*))                                                       \
  X(SSL_set_bio, void(Ssl*, Bio*, Bio*))                                                    \
  X(SSL_set_connect_state, void(Ssl*))                                                      \
  X(SSL_set_verify, void(Ssl*, int, int (*)(int, void*)))                                   \
  X(SSL_write, int(Ssl*, const void*, int))                                                 \
  X(TLS_method, const Method*())
// clang-format on

template <typename Function>
using Pointer = Function*;

struct Library {
#define PLAIT_DECLARE(name, type) Pointer<type> name;
  PLAIT_OPENSSL_FUNCTIONS(PLAIT_DECLARE)
#undef PLAIT_DECLARE
};

// Throws std::runtime_error, with the reason, if there is no OpenSSL that has TLS 1.3.
const Library& library();

// Held during every call of the library, and never twice by one thread. The program uses the same
// OpenSSL, as for Python's `hashlib`, and so must be kept from two dangers:
//
// - A child that is forked during a call could find one of the library's locks held for ever.
// - At exit, the library frees its state while Plait's threads may still be running.
class Use {
 public:
  Use();
  ~Use();
  Use(const Use&) = delete;

  // False once the process has begun to exit. No call may then be made.
  explicit operator bool() const;
};

}  // namespace plait::openssl
