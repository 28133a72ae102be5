// The pages of a segment's heap, which the pool's communicators share.
//
// The heap is mapped in regions, each of which serves one communicator and is cut into blocks of
// whole pages. A freed block's pages are kept for a later one, since a fault on a new page costs
// many times as much as a collective on it.
#pragma once

#include <atomic>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <span>

#include "system/process.h"
#include "transport/shm/free_ranges.h"

namespace plait {

struct HeapRegion;

// What the space knows of one communicator. Only the space touches it, but for `is_quarantined`.
struct Tenant {
  std::atomic<bool> is_quarantined = false;  // Its regions' offsets are never used again.
  std::set<HeapRegion*> unsealed;
  std::uint64_t unsealed_bytes = 0;
  std::uint64_t closings = 0;  // The space's count when it last took a block.
};

struct HeapRegion {
  Mapping mapping;
  const std::uint64_t offset;  // Zero if it lies outside the heap.
  const std::shared_ptr<Tenant> tenant;
  std::size_t blocks = 0;  // Not yet given back. It is unmapped only when there are none.
  bool is_sealed = false;  // No new block may lie in it.

  // Those of the blocks that have arrays. Its Heap counts them, without the space's lock.
  std::size_t live_blocks = 0;
};

struct HeapBlock {
  HeapRegion* region;
  std::span<std::byte> pages;
  bool is_recycled;  // All of its pages were kept.
};

// Any thread may use it, but no forked child. It must be in a shared_ptr.
class HeapSpace : public std::enable_shared_from_this<HeapSpace> {
 public:
  // The heap is the part of the file from `start` on. The file closes with the pool.
  HeapSpace(std::weak_ptr<Descriptor> memory, std::uint64_t start);

  // A block from the tenant's regions, if they have room. `bytes` is a number of whole pages.
  std::optional<HeapBlock> take(Tenant&, std::uint64_t bytes);

  // A block from a new region, which no child inherits until its mapping is told otherwise.
  HeapBlock grow(const std::shared_ptr<Tenant>&, std::uint64_t bytes);

  void give_back(const HeapBlock&);

  // Seals those of the tenant's regions that have blocks.
  void seal(Tenant&);

  // For when a communicator closes. Frees all kept pages, and keeps no more for any tenant until
  // that takes a block, as a closed one never does.
  void note_closing();

 private:
  HeapBlock cut(HeapRegion&, std::uint64_t address, std::uint64_t bytes);
  HeapRegion* map_in_file(const Descriptor& memory, const std::shared_ptr<Tenant>&,
                          std::uint64_t bytes, std::uint64_t alignment);
  HeapRegion& add(Mapping, std::uint64_t offset, const std::shared_ptr<Tenant>&);
  HeapRegion& region_at(std::uint64_t address);
  bool may_keep(const HeapRegion&) const;
  void withdraw(HeapRegion&);
  void unmap(HeapRegion&);
  void discard(HeapRegion&, Range);
  bool punch_hole(const HeapRegion&, Range);
  void trim_to(std::uint64_t bytes);
  void start_trimming();

  const std::weak_ptr<Descriptor> memory_;
  const std::uint64_t start_;
  const unsigned depth_ = fork_depth;

  std::mutex mutex_;
  std::map<std::uint64_t, HeapRegion> regions_;  // By address.
  std::uint64_t mapped_bytes_ = 0;
  FreeRanges offsets_;  // Those of no region.
  FreeRanges free_;     // The addresses in unsealed regions that are in no block.
  FreeRanges kept_;     // Those of them that may have pages.
  std::uint64_t closings_ = 0;

  std::uint64_t idle_bytes_ = 0;  // The least that has been kept since the last trim.
  bool is_trimming_ = false;
  std::condition_variable closed_;
};

}  // namespace plait
