// A process's shared memory: one sparse memfd, of which only the pages in use exist.
//
//   records and FIFOs, in the order of first use | the heap, which holds shared arrays
//
// Each context has a record: its Status, and then a directory of the FIFOs on which it sends. Only
// the owner allocates, and sizes the file: at start-up for all the FIFOs that `ulimit -f` allows,
// and later for the heap.
#pragma once

#include <sys/types.h>

#include <map>
#include <memory>
#include <mutex>

#include "transport/context.h"
#include "transport/shm/fifo.h"
#include "transport/shm/windows.h"

namespace plait {

// See LayoutVote. Peers read it only while they vote, so it stays in its owner's cache otherwise.
struct alignas(128) Ballot {
  struct Vote {
    std::atomic<std::uint64_t> sequence, digest;
  };

  std::atomic<std::uint64_t> context;  // Its number, with release, once the rest is that context's.
  std::atomic<std::uint64_t> started;  // Its latest collective to run, with release for the votes.
  std::atomic<std::uint64_t> is_awaited;  // A voter sets it, to be woken by the next start.
  Vote votes[2];
};

// Written by its context alone, but for `armed`, `declines` and `is_awaited`. A record serves later
// contexts too, whose numbers are higher, but only once no peer has the communicator open.
struct Status {
  Flag armed;    // See Doorbell.
  Flag aborted;  // Its number, once it has given up. Its loans may then change under borrowers.
  Flag closed;   // Its number, with release, once it has let go of its peers' FIFOs.
  Flag heap;     // Where the heap starts. It is set before the first loan from there.
  // A borrower adds one, with release, after it has set `declined` in a FIFO. So the lender looks
  // in one place, whatever it is waiting for.
  std::atomic<std::uint64_t> declines;
  alignas(128) Flag issued;  // The number of its latest collective. It covers no bytes.
  Ballot ballot;
};

// Where a FIFO starts, in pages, or zero. It covers no bytes: a new FIFO holds only zeros.
using DirectoryEntry = std::atomic<std::uint32_t>;

// For a pool with so many processes on this host.
constexpr std::uint64_t record_bytes(std::size_t processes) {
  return (sizeof(Status) + (kP2pChannel + 1) * processes * sizeof(DirectoryEntry) + 127) & -128;
}

// The segment of a process on this host, this process's own included, and its eventfd.
class Segment {
 public:
  // `index` is its place among the `processes` of the pool that are on this host.
  Segment(Descriptor memory, Descriptor eventfd, pid_t pid, bool uses_cma, std::size_t index,
          std::size_t processes);

  // For any thread. It lasts as long as the segment has a user.
  Status& status(std::uint64_t record);

  // Each communicator of which the owner is a member is a user.
  void count_users(int change);

  // Once the owner has left and the users are gone, lets go of its memory. Only Arena may call
  // this, since that reads the records of closed communicators.
  void release_if_unused();

  const std::shared_ptr<Descriptor> memory;  // Shared arrays may outlive their pool.
  const Descriptor eventfd;
  const pid_t pid;
  const std::size_t index, processes;
  Windows windows;

  // Hints that order nothing. Each is cleared for good once the owner has declined such a loan.
  std::atomic<bool> uses_cma;  // The owner can read this process's memory by CMA, and prefers to.
  std::atomic<bool> maps_heap = true;  // It can map this process's heap.

  std::atomic<bool> has_left = false;  // The owner has closed its pool, or died.

 private:
  std::mutex mutex_;
  int users_ = 0;
  std::map<std::uint64_t, Mapping> records_;  // By the page in which they start.
};

// A communicator's rank on this host, this rank itself included.
struct LocalRank {
  LocalRank(Segment& segment, ContextId context)
      : segment(segment), status(segment.status(context.record)), number(context.number) {}

  // To follow the store of a flag.
  void wake() const { ring_if_armed(status.armed, segment.eventfd); }

  bool has_aborted() const { return status.aborted.load(std::memory_order_relaxed) >= number; }
  bool has_closed() const {
    return segment.has_left || status.closed.load(std::memory_order_acquire) >= number;
  }

  // The first channels come first, and messages before them, so that few pages are touched.
  DirectoryEntry& entry(const Segment& receiver, unsigned channel) const {
    const std::size_t row = (channel + 1) % (kP2pChannel + 1);
    return reinterpret_cast<DirectoryEntry*>(&status + 1)[row * segment.processes + receiver.index];
  }

  Segment& segment;
  Status& status;
  const std::uint64_t number;  // Of its context.
};

}  // namespace plait
