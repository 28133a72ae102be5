// Tagged point-to-point messages, on connections that collectives never use.
//
// A short message goes at once while its sender has credit. Any other is announced, and its data
// follows when a receive has cleared it. So a receiver can always empty the connection into bounded
// memory, and a message that nobody wants yet holds up no other.
#pragma once

#include <deque>
#include <functional>
#include <list>
#include <map>
#include <vector>

#include "engine/request.h"
#include "transport/wiring.h"

namespace plait {

// Thrown where a message is not of the type and length that its receive expects.
struct WrongLetter {
  int sender;
  std::string detail;
};

class Mailbox {
 public:
  using Finish = std::function<void(Request&)>;

  Mailbox(Wiring&, std::uint16_t epoch, Finish finish);

  void start(Request&);

  // Serves the peers that requests name, or all of them. Returns whether anything moved.
  bool advance(bool all_peers);

  const std::list<Request*>& requests() const { return requests_; }

  // Gives up every request. The mailbox is of no use afterwards.
  std::vector<Request*> abandon();

  // Adds the ends on which requests depend. A receive from any rank depends on no one of them.
  void find_blockers(std::vector<Endpoint*>&) const;

  // Adds every end on which something can arrive.
  void find_receivers(std::vector<Endpoint*>&);

 private:
  enum class Kind : std::uint8_t { eager, announce, clear, data, credit };

  // A message that has arrived before its receive.
  struct Letter {
    int sender;
    Header header;
    std::vector<std::byte> payload;
  };

  struct Peer {
    Sender* out = nullptr;
    Receiver* in = nullptr;
    std::size_t requests = 0;
    std::uint64_t credit = 0, owed = 0;
    std::deque<Header> replies;
    // A send is in one of these four, in this order.
    std::deque<Request*> unsent;
    std::map<std::uint64_t, Request*> announced;
    std::deque<Request*> cleared;
    std::vector<Request*> flushing;
    std::map<std::uint64_t, Request*> filling;  // Receives that have cleared a message.
  };

  static Kind kind_of(const Header&);
  Header header(Kind, std::uint64_t number, std::uint64_t extent) const;
  Header envelope(Kind, const Request&) const;
  Receiver& incoming(int rank);
  bool take_in(int rank);
  void match(Request&, int sender, const Header&, const std::byte* payload);
  bool send_out(int rank);
  void post(Peer&, Header, Request&);
  void finish(Request&);

  Wiring& wiring_;
  const std::uint16_t epoch_;
  const Finish finish_;
  const std::size_t slice_bytes_;
  std::vector<Peer> peers_;
  std::list<Request*> requests_, unmatched_;
  std::list<Letter> letters_;
  std::size_t from_anyone_ = 0;
  std::uint64_t sends_ = 0;
  Buffer packed_;
};

}  // namespace plait
