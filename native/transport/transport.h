// The two ends of a connection, as the engine sees them. Nothing here blocks.
#pragma once

#include <poll.h>

#include <cstddef>
#include <cstdint>
#include <optional>
#include <stdexcept>
#include <vector>

#include "constants.h"
#include "kernels/copy.h"
#include "system/buffer.h"
#include "system/clock.h"
#include "transport/arrivals.h"

namespace plait {

// Schedules use channels below this number, and point-to-point messages this one.
inline constexpr unsigned kP2pChannel = kChannelLimit;

// Where the payload of a message is. The sender alone decides.
enum class Form : std::uint8_t {
  in_slot,
  staged,
  shared,  // In the sender's heap.
  cma,     // In the sender's private memory, to be read by CMA.
};

// The start of every message, on every transport.
struct Header {
  std::uint64_t digest;    // Of the call.
  std::uint64_t sequence;  // The call's number.
  std::uint64_t extent;    // Bytes of the whole block, of which this message is a piece.
  std::uint32_t length;    // Bytes of this message.
  std::uint16_t epoch;
  Form form;
  std::uint8_t buffer;  // Which staging buffer.

  bool agrees(const Header& other) const {
    return digest == other.digest && sequence == other.sequence && extent == other.extent &&
           length == other.length && epoch == other.epoch;
  }
};
static_assert(sizeof(Header) == 32);

class Endpoint {
 public:
  Endpoint(int peer, unsigned channel) : peer(peer), channel(channel) {}
  virtual ~Endpoint() = default;

  // Adds what a sleeper must poll to learn that this end can go on. The doorbell is always polled.
  virtual void watch(std::vector<pollfd>&) const {}

  // False if the transport cannot tell whether anything is on its way, so that only time will.
  virtual bool tracks_transit() const { return true; }

  // Whether what a departed peer sent may still be on its way. A peer that has closed only the
  // communicator says how many messages it sent on this channel, since the connection lives on.
  virtual bool in_transit(std::optional<std::uint64_t> /*sent*/) const { return false; }

  // Whether the connection has ended, whatever has become of the peer.
  virtual bool broken() const { return false; }

  // Whether the peer's kernel has answered nothing on this connection for so long. The first call
  // makes this rank's kernel keep asking.
  virtual bool is_cut(Duration) const { return false; }

  // For an end that holds up a call: throws if the fault is this process's.
  virtual void check() const {}

  // The communicator has ended, and the connection may serve others. From now on the transport
  // must not touch the callers' arrays.
  virtual void stop() {}

  // Gives back the memory that it has added to its Footprint. Only between calls.
  virtual void trim() {}

  const int peer;
  const unsigned channel;
  // Payloads pass through memory of the transport's. If not, any memory serves as well.
  bool has_own_memory = true;
};

// About how much memory a communicator's calls have touched, and could do without between calls.
struct Footprint {
  // As Buffer::at_least, for a buffer that a trim frees.
  std::byte* grow(Buffer& buffer, std::size_t length) {
    if (length > buffer.size()) [[unlikely]] {
      bytes += length - buffer.size();
    }
    return buffer.at_least(length);
  }

  std::size_t bytes = 0;
};

// See Sender::sent.
struct SentCount {
  std::uint32_t channel;
  std::uint64_t messages;
};

struct Loan {
  const std::byte* source;
  bool lasts;  // The source stays as it is until the reclaim.
  bool wants_reply;
  std::uint64_t shared_source;  // Offsets in the heap, or zero.
  std::uint64_t shared_reply;
  std::byte* reply = nullptr;  // The address that `shared_reply` has in this process.
};

struct Ticket {
  std::uint64_t message = 0;         // The loan ends when this is consumed. Zero: it has ended.
  const std::byte* reply = nullptr;  // Where the reply will be, if not in its place.
};

class Sender : public Endpoint {
 public:
  using Endpoint::Endpoint;

  // Whether there is room for a message. `reserve`, `post` and `lend` need it.
  virtual bool ready(Protocol) = 0;

  // Memory to build the next payload in, which may save `post` a copy. After `post` it must not
  // even be read: the peer may keep it, and write its own next message there.
  virtual std::byte* reserve(Protocol, std::size_t bytes) = 0;

  // Whether a payload that gets no reply is better built elsewhere, for `post` to copy.
  virtual bool prefers_copy(Protocol, std::size_t /*bytes*/) const { return false; }

  // The payload is the caller's again on return. `more` says that another message is likely to
  // follow at once, so that this one may wait in the backlog for it.
  virtual void post(Protocol, const Header&, const std::byte* payload, bool more = false) = 0;

  // The same, for a payload that stays as it is until the peer has received it. That allows a
  // zero-copy send.
  virtual void post_stable(Protocol protocol, const Header& header, const std::byte* payload) {
    post(protocol, header, payload);
  }

  // The same with `simple`, for a payload that may arrive as several messages of about
  // `slice_bytes` or more. Each has this header, but for its length.
  virtual void post_sliced(const Header& header, const std::byte* payload,
                           std::size_t /*slice_bytes*/) {
    post(Protocol::simple, header, payload);
  }

  // The same, for a payload that stays as it is until this sender is `flushed`.
  virtual void post_held(const Header& header, const std::byte* payload, std::size_t slice_bytes) {
    post_sliced(header, payload, slice_bytes);
  }

  // Only for a sender that has put itself in the backlog. Returns whether any bytes left.
  virtual bool flush() { return false; }
  virtual bool flushed() const { return true; }

  // What it holds may be of later calls than the running one. If that gets stuck, the peer is to
  // read it and set it aside, even if it makes none of those calls.
  virtual void allow_drains() {}

  // The messages that have left whole, where the receiver cannot tell that without being told.
  virtual std::uint64_t sent() const { return 0; }

  // Whether the peer would read a long loan where it lies, in a shared array or in any other.
  virtual bool lends_in_place(bool /*shared*/) const { return false; }

  // Whether it stays in the backlog until a stable payload has arrived, and lets go of one if the
  // call fails. If not, such payloads need a Plan::closing_barrier.
  virtual bool tracks_stable() const { return false; }

  // Plans have loans only between peers that share memory.
  virtual Ticket lend(const Header&, const Loan&) { throw std::logic_error("a loan over a wire"); }
  virtual bool returned(const Ticket&) { return true; }
  virtual void reclaim(const Ticket&) {}

  // Stages the loan that the peer has declined, if there is one. Returns whether there was.
  virtual bool restage() { return false; }
};

// The senders that hold bytes which they have yet to pass on.
using Backlog = std::vector<Sender*>;

// Thrown where a lender gave up or died during its loan, so that what was read may be anything.
struct VoidLoan {
  int peer;
};

// Thrown where a loan turns out to be beyond this process's reach, by the receiver's methods that
// read a payload. The message has then not arrived after all, and `peek` finds it again once its
// sender has staged it. So nothing that cannot be repeated may come before the last such read.
struct LoanDeclined {};

class Receiver : public Endpoint {
 public:
  using Endpoint::Endpoint;

  // If the next message has this header, its payload may be put straight at `target`, unless that
  // is null. Only for a receiver without memory of its own.
  virtual void expect(const Header&, std::byte* /*target*/) {}

  // The next message, once all of it is here. The other methods work on that message.
  virtual const Header* peek() = 0;

  // After a `peek` that found nothing: returns whether the transport will add the lane once
  // something may have come. Connections::poll must be called meanwhile.
  virtual bool report_to(Arrivals&, std::uint32_t /*lane*/) { return false; }

  // After a `peek` in vain: the header of a message that will not come before `expect` is called.
  virtual const Header* unplaced() const { return nullptr; }

  virtual const std::byte* payload() = 0;
  virtual void copy_to(std::byte* target, std::size_t bytes) {
    copy_bytes(target, payload(), bytes);
  }
  // The same with non-temporal stores, for a target that nothing will read soon.
  virtual void copy_non_temporal_to(std::byte* target, std::size_t bytes) {
    copy_non_temporal(target, payload(), bytes);
  }

  // Where the reply to a loan goes.
  virtual std::byte* reply() { throw std::logic_error("a loan over a wire"); }

  // Throws VoidLoan unless what has been read from a loan so far is what the lender lent. Nothing
  // made from it may be passed on before this.
  virtual void vouch() const {}

  virtual void release() = 0;

  // Set by the engine until it has taken that report. `peek` need not look meanwhile.
  bool is_awaited = false;
};

}  // namespace plait
