// Tagged point-to-point (p2p) messages, on connections that collectives never use.
//
// A short message is eager: it goes at once while its sender has credit. For any other, the sender
// posts a request to send (RTS), and the data follows once a matching receive has answered with a
// clear to send (CTS). So a receiver can always empty the connection into bounded memory, and a
// message that nobody wants yet holds up no other. In shared memory that data is lent, so that the
// receiver copies it straight from the sender's array where it can.
#pragma once

#include <functional>
#include <list>
#include <map>
#include <optional>
#include <vector>

#include "engine/matcher.h"
#include "engine/request.h"
#include "engine/settings.h"
#include "transport/connections.h"

namespace plait {

// Thrown where a message is not of the type and length that its receive expects.
struct MessageMismatch {
  int sender;
  std::string detail;
};

class P2pEngine {
 public:
  using Finish = std::function<void(Request&)>;

  P2pEngine(Connections&, const Settings&, Finish finish);

  void start(Request&);

  // For an immediate probe, which is never started: looks among the messages that have come.
  bool probe(Request&);

  // Serves the peers that requests name, or all of them. Returns whether anything moved.
  bool advance(bool all_peers);

  const RequestList& requests() const { return requests_; }
  std::uint64_t finished() const { return finished_; }

  // This rank will only finish what it has begun, up to collective `issued`. Peers that wait for
  // more are told so, or two ranks might wait for each other while one of them tries to exit.
  void leave(std::uint64_t issued);

  // Whether a receive has matched, and waits only for its data.
  bool is_filling() const;

  // If the only other requests are asynchronous sends whose data has not begun to flow, makes those
  // work on copies, and gives up and returns the unmatched receives.
  std::optional<std::vector<Request*>> linger();

  // An eager send ends before its receive begins, so only these counts show that it had none.
  std::uint64_t eager_sent(int peer) const { return peers_[peer].eager_sent; }
  std::uint64_t eager_received(int peer) const { return peers_[peer].eager_received; }

  // The first eager message of that peer which no receive has matched, in words, or nothing.
  std::string first_unreceived(int peer) const;

  // The peers that are leaving without what this rank needs of them.
  std::vector<int> departed_peers(const Request* collective) const;

  // Gives up every request. Nothing else may be called afterwards.
  std::vector<Request*> abandon();

  // Adds the ends that requests wait on. A receive counts only once it is matched or wanted, and
  // one from any rank depends on no end in particular.
  void find_blockers(std::vector<Endpoint*>&) const;

  // Adds every end on which something can arrive.
  void find_receivers(std::vector<Endpoint*>&);

 private:
  enum class Kind : std::uint8_t { eager, rts, cts, data, credit, refusal, farewell };

  struct Peer {
    Sender* out = nullptr;
    Receiver* in = nullptr;
    bool is_expected() const { return requests > sends; }  // A receive names it.

    std::size_t requests = 0, sends = 0;
    std::uint64_t credit = 0, owed = 0;
    std::uint64_t eager_sent = 0, eager_received = 0;
    std::list<Header> replies;
    bool owes_farewell = false, has_refused = false;
    std::optional<std::uint64_t> last_collective;  // From its farewell.
    // A send is in one of these, in this order. It ends in either of the last two.
    Queue unsent;
    std::map<std::uint64_t, Request*> awaiting_cts;
    Queue sending_data;
    std::vector<Request*> flushing;
    Queue lent;
    std::map<std::uint64_t, Request*> filling;  // Receives that have answered with a CTS.
    // An eager message may come in slices, with nothing between them. They go to one of these.
    Request* filling_eagerly = nullptr;
    std::vector<std::byte> unexpected_part;
  };

  static Kind kind_of(const Header&);
  Header header(Kind, std::uint64_t number, std::uint64_t extent) const;
  Header envelope(Kind, const Request&) const;
  Receiver& incoming(int rank);
  bool serve(int rank);
  bool take_in(int rank);
  bool place_next(Peer&);
  void take_eager_slice(int sender, Receiver&, const Header&);
  void arrive(int sender, const Header&, const std::byte* payload);
  void fit(Request& receive, int sender, const Header& message) const;
  void match(Request&, int sender, const Header&, const std::byte* payload);
  void finish_eager(Request& receive);
  void refuse(int sender, const Header&);
  bool send_out(int rank);
  static std::uint64_t staged_slice_bytes(const Peer&, const Request& send);
  void post_data(int rank, Request&);
  void post(Peer&, Header, Request&, std::uint32_t length, bool lends = false);
  void finish(Request&);

  Connections& connections_;
  const std::uint16_t epoch_;
  const std::size_t non_temporal_from_;
  const Finish finish_;
  const std::uint64_t buffer_bytes_;
  std::vector<Peer> peers_;
  RequestList requests_;
  PostedReceives posted_, probes_;
  UnexpectedMessages unexpected_;
  std::size_t from_anyone_ = 0;
  std::uint64_t sends_ = 0, finished_ = 0;
  std::optional<std::uint64_t> last_collective_;  // Set once this rank is leaving.
  Buffer packed_;
};

}  // namespace plait
