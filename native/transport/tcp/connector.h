// Opens a rank's TCP sockets when they are first needed, and lets in only its peers.
//
// Either of two ranks may connect, and both then use the one socket in both directions, so that
// acknowledgements travel with data. If both connect at once, the lower rank's socket stays. The
// control thread does the handshakes, so a rank answers whatever its program is doing.
//
// The rank that connects sends the peer's token, and the two then run TLS's handshake if they have
// a key for it. Last, each sends a hello. TLS shows only that the other end is some rank of the
// job, and the hello within it shows which.
#pragma once

#include <poll.h>

#include <atomic>
#include <cstdint>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "system/process.h"
#include "transport/proof.h"
#include "transport/tcp/destination.h"
#include "transport/tcp/stream.h"
#include "transport/transport.h"

namespace plait {

struct Port {
  std::string host;  // Numeric.
  int number;
  Token token;
};

// Where a rank listens: a port on each of its interfaces.
using Address = std::vector<Port>;

// What start-up has made ready for a rank's connector.
struct TcpSetup {
  std::shared_ptr<Destination> destination;  // Null if all ranks share memory.
  std::optional<TlsKey> tls_key;             // With one, every socket is encrypted.
};

// The sockets between two ranks are numbered. A channel of collectives has the data socket of its
// own number. P2p messages have one for each direction: a rank may leave with credit unread, and
// the kernel would then drop what it has yet to send. The control socket comes last.
inline constexpr unsigned kP2pSockets = kP2pChannel, kControlSocket = kP2pSockets + 2;

// A data or control socket to one peer, which opens on first use.
struct PeerSocket {
  enum class State : std::uint8_t { unused, connecting, open, failed };

  // Acquire: `stream` is set before the state becomes `open`.
  State state() const { return state_.load(std::memory_order_acquire); }

  // See Endpoint::is_cut.
  bool is_cut(Duration) const;

  // Whether the latest attempt found this process short of descriptors or memory. The socket is
  // then `unused` again.
  bool has_shortage() const { return shortage_.load(std::memory_order_relaxed); }
  void forget_shortage() { shortage_.store(0, std::memory_order_relaxed); }

  Stream stream;

 private:
  friend class TcpConnector;
  std::atomic<int> shortage_ = 0;  // An `errno`.
  std::atomic<State> state_ = State::unused;
};

class TcpConnector {
 public:
  TcpConnector(int rank, const Key&, std::vector<Address>, TcpSetup);

  // For any thread. A PeerSocket lasts as long as the connector.
  PeerSocket& socket_for(int peer, unsigned number);
  void connect(int peer, unsigned number);

  // These throw for want of descriptors or memory: the first once for each attempt that has failed
  // so, and the second for as long as callers cannot be accepted.
  static void check_outgoing(PeerSocket&);
  void check_incoming() const;

  // For the control thread. `serve` returns whether a socket has opened or failed.
  void watch(std::vector<pollfd>&);
  bool serve();

 private:
  // The first bytes each way. Each proof is good for one socket of one pool, and a socket
  // opens only once, so a copy of it is of no use.
  struct Hello {
    std::uint32_t rank, number;
    std::uint64_t proof;
  };

  // A socket on which the two hellos have not yet been exchanged.
  struct Handshake {
    Stream stream;
    int peer = -1;  // Negative for a socket that was accepted.
    unsigned number = 0;
    unsigned attempts = 0;
    int shortage = 0;
    bool sent_token = false, sent_hello = false;
    Hello heard{};
    std::size_t received = 0;
  };

  enum class Hearing { incomplete, complete, ended, garbled };

  Hello make_hello(int from, int to, unsigned number, bool answers) const;
  Stream make_stream(Descriptor, Tls::Role) const;
  const Port& port_for(const Handshake&) const;
  static Hearing hearing_after_error();
  Hearing hear(Handshake&) const;
  Hearing greet(Handshake&) const;
  bool start_attempt(Handshake&);
  void accept();
  bool serve_incoming(Handshake&);
  bool serve_outgoing(Handshake&);
  void open(PeerSocket&, Handshake&);

  const int rank_;
  const Key key_;
  const std::vector<Address> addresses_;
  const std::shared_ptr<Destination> destination_;
  const std::optional<TlsKey> tls_key_;
  Descriptor doorbell_;
  std::mutex mutex_;
  std::map<std::pair<int, unsigned>, PeerSocket> sockets_;
  std::list<Handshake> incoming_, outgoing_;
};

}  // namespace plait
