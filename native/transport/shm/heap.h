// A communicator's shared arrays, which lie in the heap of this process's segment.
//
// A forked child shares the arrays that exist at the fork, and so maps their whole regions. Those
// regions get no new array, and one that is freed keeps its pages until the children are gone.
#pragma once

#include <cstdint>
#include <map>
#include <memory>

#include "system/clock.h"
#include "transport/shm/heap_space.h"
#include "transport/shm/segment.h"

namespace plait {

// Replaces the pages around these bytes of a shared array with a private copy, which peers can no
// longer write to. Best effort: it has nobody to report to.
void make_private(std::byte* data, std::size_t bytes);

// No other communicator lends these arrays, since a failure may make parts of them private. Not
// safe between threads: the bindings use all heaps under the GIL.
class Heap {
 public:
  Heap(std::shared_ptr<HeapSpace>, int rank);
  Heap(const Heap&) = delete;
  ~Heap();

  // For any thread. A late borrower may write to these arrays, so no others may take their places.
  void quarantine() { tenant_->is_quarantined = true; }

  // Where the segment cannot grow, the array lies outside it, and peers cannot map it.
  std::byte* allocate(std::size_t bytes);
  void free(std::byte* data);

  // Where in the heap these bytes are, or zero if they are not all in one array that may be lent.
  // Such an array shares no page with another, so `make_private` harms no neighbour.
  std::uint64_t offset_of(const std::byte* data, std::size_t bytes) const {
    return blocks_.empty() ? 0 : find(data, bytes);
  }

 private:
  struct LiveBlock : HeapBlock {
    std::uint64_t first_fork;
    std::size_t arrays = 0;
    std::size_t packed_bytes = 0;          // Zero unless short arrays share it.
    mutable std::size_t longest_call = 0;  // In bytes.
  };

  void seal_if_exposed();
  LiveBlock& take(std::size_t bytes);
  std::byte* pack(std::size_t bytes);
  std::uint64_t find(const std::byte* data, std::size_t bytes) const;

  const std::shared_ptr<HeapSpace> space_;
  const std::shared_ptr<Tenant> tenant_ = std::make_shared<Tenant>();
  const std::size_t stagger_;
  const unsigned depth_ = fork_depth;
  std::uint64_t forks_ = 0;
  std::map<const std::byte*, LiveBlock> blocks_;
  LiveBlock* packing_ = nullptr;  // The page for the next short array.

  // Of the last freed array that had new pages, and that a long call had used in full.
  struct {
    std::size_t call_bytes = 0;
    Time freed;
  } last_used_;
};

}  // namespace plait
