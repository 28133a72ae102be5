// The part of this process's segment that shared arrays live in.
//
// A forked child shares the arrays that exist at the fork. So an array that is freed keeps its
// pages and its place until those children are gone.
#pragma once

#include <cstdint>
#include <map>
#include <memory>

#include "transport/shm/segment.h"

namespace plait {

// Replaces the pages around these bytes of a shared array with a private copy, which peers can no
// longer write to. Best effort: it has nobody to report to.
void make_private(std::byte* data, std::size_t bytes);

// The room in a segment's heap, which the pool's communicators share.
struct HeapSpace {
  struct Extent {
    std::uint64_t end;
    std::weak_ptr<Mapping> mapping;  // It expires once the pages have been given back.
    bool is_quarantined = false;
  };

  const std::weak_ptr<Descriptor> memory;      // It closes with the pool; arrays stay mapped.
  const std::uint64_t start;                   // In the segment.
  std::map<std::uint64_t, Extent> taken = {};  // By offset.
};

// One communicator's shared arrays. No other lends them, since a failure may make parts of them
// private. Not safe between threads: the bindings use all heaps under the GIL.
class Heap {
 public:
  Heap(std::shared_ptr<HeapSpace>, int rank);

  // For any thread. A late borrower may write to these arrays, so no others may take their places.
  void quarantine() { is_quarantined_ = true; }

  // Where the segment cannot grow, the array lies outside it, and peers cannot map it.
  std::byte* allocate(std::size_t bytes);
  void free(std::byte* data);

  // Where in the heap these bytes are, or zero if they are not all in one shared array.
  std::uint64_t offset_of(const std::byte* data, std::size_t bytes) const {
    return arrays_.empty() ? 0 : find(data, bytes);
  }

 private:
  struct SharedArray {
    std::uint64_t offset;  // Zero if it lies outside the heap.
    std::shared_ptr<Mapping> mapping;
    std::uint64_t first_fork = 0;
  };

  std::uint64_t make_room(const Descriptor& memory, std::uint64_t size);
  SharedArray map(const Descriptor& memory, std::uint64_t size);
  std::uint64_t find(const std::byte* data, std::size_t bytes) const;

  const std::shared_ptr<HeapSpace> space_;
  const std::size_t stagger_;
  const unsigned depth_ = fork_depth;
  std::atomic<bool> is_quarantined_ = false;
  std::map<const std::byte*, SharedArray> arrays_;
};

}  // namespace plait
