// A rank's shared memory: one sparse memfd, of which only the pages in use exist.
//
//   status and directory | inboxes, in the order of first use | the heap, which holds shared arrays
//
// Only the owner sizes the file: at start-up for all the inboxes that `ulimit -f` allows, and later
// for the heap.
#pragma once

#include <sys/types.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <memory>

#include "system/process.h"
#include "transport/shm/windows.h"
#include "transport/transport.h"

namespace plait {

// Mapped parts start at multiples of this, the largest page size of any platform.
inline constexpr std::uint64_t kPage = 64 * 1024;

constexpr std::uint64_t whole_pages(std::uint64_t bytes) {
  return (bytes + kPage - 1) / kPage * kPage;
}

inline constexpr unsigned kSlots = 8;            // Messages that an inbox holds.
inline constexpr unsigned kBuffers = 4;          // For those that are staged.
static_assert(kBuffers >= kConnectionCapacity);  // The verifier counts on room for so many.

// Every flag has one writer, and holds the number of a message on its connection. Numbers start at
// one and have 64 bits, so a stale flag never looks fresh. The writer stores a flag with release
// after the bytes that it covers, and the reader loads it with acquire before them.
using Flag = std::atomic<std::uint64_t>;
static_assert(Flag::is_always_lock_free);

// Processors fetch lines in pairs, so what different cores write stays 128 bytes apart.
struct alignas(128) Slot {
  Flag flag;
  Header header;
  union {
    std::byte payload[24];
    struct {
      std::uint64_t source, reply;
    } loan;
    struct {
      std::uint32_t offset;
      bool is_last;  // Of the messages in its buffer.
    } staged;
  };
};

template <std::size_t Size>
struct alignas(Size) Cell {
  static constexpr std::size_t kPayload = Size - sizeof(Flag);
  static constexpr std::size_t kPerMessage = (kCellMessageBytes + kPayload - 1) / kPayload;

  static constexpr std::size_t bytes_for(std::size_t length) {
    return (length + kPayload - 1) / kPayload * Size;
  }

  std::byte payload[kPayload];
  Flag flag;
};

// The staging buffers follow, and then a spare one for a declined loan. Each protocol has memory of
// its own, so that no payload is ever taken for a flag.
struct Inbox {
  alignas(128) Flag consumed;  // The receiver has finished with these messages.
  // Under that flag, for the last message in each buffer: the one that its sender has instead.
  std::uint8_t handed_back[kSlots];
  // The receiver cannot reach the memory of this loan, and has finished with the spare buffer.
  alignas(128) Flag declined;
  alignas(128) Flag restaged;  // The sender has copied this loan to the spare buffer.
  Slot slots[kSlots];
  alignas(4096) Cell<64> ll[kSlots][Cell<64>::kPerMessage];
  alignas(4096) Cell<128> ll128[kSlots][Cell<128>::kPerMessage];
};

// Written by the segment's owner alone, but for `declines`.
struct Status {
  Flag nap;                  // Zero while it is awake, and another number for each sleep.
  Flag aborted;              // It has given up, and its loans may change under their borrowers.
  alignas(128) Flag issued;  // The number of its latest collective. It covers no bytes.
  alignas(128) Flag heap;    // Where the heap starts. It is set before the first loan from there.
  // A borrower adds one, with release, after it has set `declined` in an inbox of its own. So the
  // owner looks in one place, whatever it is waiting for.
  std::atomic<std::uint64_t> declines;
};

// The directory follows the status, and says what each place for an inbox holds. An entry is set
// once, by whoever first needs it, and covers no bytes.
using DirectoryEntry = std::atomic<std::uint32_t>;

// Where in 4 KiB the arrays of one loop should start: 0, 2048, 1024, 3072 and so on. AMD's L1 cache
// tags a line by a hash of its address, and two at the same offset with equal hashes keep evicting
// each other. That made one pair of shared arrays in a hundred three to five times slower.
constexpr std::size_t stagger(unsigned number) {
  std::size_t offset = 0;
  for (std::size_t step = 2048; step >= 64; step /= 2, number /= 2) offset += number % 2 * step;
  return offset;
}

// From the start of an inbox. Large ordinary arrays start at the beginning of a page, or nearly.
inline constexpr std::size_t kFirstBuffer = sizeof(Inbox) + stagger(1);

struct Layout {
  int ranks;
  std::size_t buffer_bytes;

  std::uint64_t max_inboxes() const { return std::uint64_t{kP2pChannel + 1} * ranks; }
  std::uint64_t header_bytes() const {  // The heap has an entry too.
    return whole_pages(sizeof(Status) + (max_inboxes() + 1) * sizeof(DirectoryEntry));
  }
  std::uint64_t inbox_bytes() const {
    return whole_pages(kFirstBuffer + (kBuffers + 1) * buffer_bytes);
  }
  std::uint64_t inbox(std::uint64_t place) const { return header_bytes() + place * inbox_bytes(); }

  // How many inboxes a file of this size can hold.
  std::uint64_t places_in(std::uint64_t bytes) const {
    return std::min((std::max(bytes, header_bytes()) - header_bytes()) / inbox_bytes(),
                    max_inboxes());
  }
};

// For a segment's owner, once: ends the inboxes, and returns where the heap starts. Returns zero,
// and changes nothing, if `ulimit -f` would leave the heap less than `bytes`.
std::uint64_t place_heap(const Layout&, const Descriptor& memory, std::uint64_t bytes);

// The segment of a rank on this host, this rank's own included, and its doorbell.
class Segment {
 public:
  Segment(Layout, Descriptor memory, Descriptor doorbell, pid_t pid, bool uses_cma);

  // Both ends find the same inbox, whichever comes first. Throws LimitError if there is no room.
  Mapping map_inbox(int owner, int sender, unsigned channel) const;

  // The owner's heap at `offset`, good for the length of one message. Null if it cannot be mapped.
  std::byte* heap_at(std::uint64_t offset) { return windows_.at(offset); }

  Status& status() const { return *reinterpret_cast<Status*>(header_.data()); }

  // To follow the store of a flag. Without a fence between the two, a ring can be missed by an
  // owner that is just falling asleep; it makes up for that by keeping its first sleep short.
  void wake() {
    const std::uint64_t nap = status().nap.load(std::memory_order_relaxed);
    if (nap != 0 && nap != last_rung_) [[unlikely]] {
      last_rung_ = nap;
      ring(doorbell);
    }
  }

  const Layout layout;
  const std::shared_ptr<Descriptor> memory;  // Shared arrays may outlive their communicator.
  const Descriptor doorbell;
  const pid_t pid;

  // The progress engine clears each for good once the owner has declined a loan of that kind.
  bool uses_cma;          // The owner can read this process's memory by CMA, and prefers to.
  bool maps_heap = true;  // It can map this rank's heap.

 private:
  Mapping header_;
  std::uint64_t last_rung_ = 0;
  Windows windows_;
};

}  // namespace plait
