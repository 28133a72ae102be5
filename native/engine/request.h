// A piece of work for the engine, and how it can end.
#pragma once

#include <atomic>
#include <cstdint>
#include <iterator>
#include <optional>
#include <vector>

#include "control/failure.h"
#include "engine/array.h"
#include "engine/call.h"
#include "engine/routing.h"
#include "system/buffer.h"
#include "system/clock.h"

namespace plait {

class StuckKernel;

// Programs have the tags below this. Plait's own messages have as many again, which neither a
// receive of any tag nor a probe matches.
inline constexpr std::uint64_t kFirstOwnTag = std::uint64_t{1} << 32;

// Where the blocks of a call's input (side 0) and output (side 1) lie.
struct Blocks {
  struct Extent {
    std::uint64_t start, length;
  };

  std::uint64_t start(unsigned side, unsigned block) const {
    return uneven() ? extents[side][block].start : block * longest;
  }
  std::uint64_t length(unsigned side, unsigned block) const {
    return uneven() ? extents[side][block].length : longest;
  }
  bool uneven() const { return !extents[0].empty(); }

  std::uint64_t longest = 0;
  std::vector<Extent> extents[2];  // Empty if all blocks are equal.
};

struct Request;

// Lets a receive go on to a further message from the same rank, in the place of ending.
class Sequel {
 public:
  // Sets the receive's `tag`, `output` and `grows`, or returns false. It must not need the GIL.
  virtual bool prepare(Request& filled) = 0;

 protected:
  ~Sequel() = default;
};

// The caller keeps it and its arrays alive until it has ended.
struct Request {
  enum class Kind : std::uint8_t {
    collective,
    send,
    receive,
    leave,   // Tell the peers that this rank will make no more calls.
    linger,  // Let sends go on without their arrays. It fails unless only such sends are left.
    audit,   // Look for calls that have returned although no peer made the matching one.
    stop,
    revoke,  // Stop too, but for the peers' loss if any is known.
  };
  enum class State : std::uint8_t { pending, done, failed };

  // Acquire, to see the results. The engine never touches a request after it has ended it.
  bool ended() const { return state.load(std::memory_order_acquire) != State::pending; }

  // Such a call is likely to end within a spin.
  bool is_brief() const { return std::max(input.bytes, output.bytes) <= 64 * 1024; }

  // What the input (side 0) or the output (side 1) is made of.
  std::span<const Array> arrays(unsigned side) const {
    if (!lists[side].empty()) return lists[side];
    return {side ? &output : &input, 1};
  }

  // For an input that overlaps the output.
  void copy_input() {
    std::byte* next = input_copy.at_least(input.bytes);
    for (const Array& array : arrays(0)) {
      array.gather(0, array.bytes, next);
      next += array.bytes;
    }
    lists[0].clear();
    input.assign_flat(input_copy.data(), input.bytes);
  }

  Kind kind = Kind::collective;
  std::atomic<State> state = State::pending;
  std::atomic<bool> wanted = false;  // It has been waited for or polled.
  bool in_background = false;
  // A send or receive times out only while someone waits or polls. See Watchdog::is_awaited.
  std::atomic<unsigned> waiters = 0;
  std::atomic<Time> polled_at = Time{};
  std::atomic<bool> poller_is_busy = false;  // It has made other calls between two polls.
  Request* next = nullptr;                   // In the one Queue that it is in.
  Request *earlier, *later;                  // In a RequestList.
  std::uint64_t sequence = 0;

  Call call;
  Array input, output;
  // A side may have an array for each block. `input` or `output` then gives only the total length.
  std::vector<Array> lists[2];
  Blocks blocks;
  Kernel kernel = nullptr;
  const Codec* codec = nullptr;      // For a plan with a precision.
  std::unique_ptr<Routing> routing;  // If not null, it fills in `blocks` as the call goes.
  Buffer input_copy;
  // For a collective that a GPU runs, and that has its number already. It ends when that moves.
  const StuckKernel* stuck = nullptr;

  int peer = -1;  // For a receive from any rank, negative until a message matches.
  std::uint64_t tag = 0;
  bool any_tag = false;     // For a receive, whose `tag` is then set when a message matches.
  bool takes_less = false;  // For a receive: a shorter message fills the start of `output`.
  bool grows = false;       // For a receive: `output` becomes `grown`, as long as the message.
  bool is_matched = false;  // For a receive.
  Buffer grown;
  Sequel* sequel = nullptr;
  // A probe is a receive that leaves its message where it is, and sets `found`.
  enum class Probe : std::uint8_t { none, blocking, immediate } probe = Probe::none;
  struct Found {
    const ElementType* type;  // Null unless it has arithmetic, or is `call.type`.
    std::uint64_t bytes;
  };
  std::optional<Found> found;
  std::uint64_t transferred = 0;
  Ticket loan;  // The latest slice of a send that was lent.

  const Failure* reason = nullptr;  // For a stop or a revoke.

  // The timeout counts from the last time that `moves` was seen to change.
  Duration timeout;
  std::uint64_t moves = 1, moves_seen = 0;
  Time still_since;
  Time paused_at;  // When its timeout stopped running, if it has.
  Time issued_at;  // Only for a trace.
};

class Queue {
 public:
  Request* front() const { return head_; }
  bool empty() const { return !head_; }

  void push(Request& request) {
    request.next = nullptr;
    (head_ ? tail_->next : head_) = &request;
    tail_ = &request;
  }

  Request* pop() {
    Request* request = head_;
    if (request) head_ = request->next;
    return request;
  }

 private:
  Request *head_ = nullptr, *tail_ = nullptr;
};

// In the order of addition. Any request can leave it at once.
class RequestList {
 public:
  struct Iterator {
    using value_type = Request*;
    using difference_type = std::ptrdiff_t;

    Request* operator*() const { return request; }
    Iterator& operator++() { return request = request->later, *this; }
    Iterator operator++(int) { return {std::exchange(request, request->later)}; }
    bool operator==(const Iterator&) const = default;

    Request* request = nullptr;
  };

  Iterator begin() const { return {first_}; }
  Iterator end() const { return {}; }
  bool empty() const { return !first_; }

  void add(Request& request) {
    request.earlier = last_;
    request.later = nullptr;
    last_ = (last_ ? last_->later : first_) = &request;
  }

  void remove(Request& request) {
    (request.earlier ? request.earlier->later : first_) = request.later;
    (request.later ? request.later->earlier : last_) = request.earlier;
  }

 private:
  Request *first_ = nullptr, *last_ = nullptr;
};

}  // namespace plait
