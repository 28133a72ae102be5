// The part of this rank's segment that shared arrays live in.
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

// Not safe between threads: the bindings use it under the GIL.
class Heap {
 public:
  Heap(const Segment& own, int rank);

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

  struct Extent {
    std::uint64_t end;
    std::weak_ptr<Mapping> mapping;  // It expires once the pages have been given back.
  };

  std::uint64_t make_room(const Descriptor& memory, std::uint64_t size);
  SharedArray map(const Descriptor& memory, std::uint64_t size);
  std::uint64_t find(const std::byte* data, std::size_t bytes) const;

  const std::weak_ptr<Descriptor> memory_;  // It closes with the communicator; arrays stay mapped.
  const Layout layout_;
  const std::size_t stagger_;
  const unsigned depth_ = fork_depth;
  std::uint64_t start_ = 0;  // In the segment. Zero until the heap is first used.
  std::map<const std::byte*, SharedArray> arrays_;
  std::map<std::uint64_t, Extent> taken_;  // By offset.
};

}  // namespace plait
