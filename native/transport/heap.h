// The part of this rank's segment that shared arrays live in.
#pragma once

#include <cstdint>
#include <map>
#include <memory>

#include "transport/segment.h"

namespace plait {

// Replaces the pages around these bytes of a shared array with a private copy, which peers can no
// longer write to. Best effort: it has nobody to report to.
void make_private(std::byte* data, std::size_t bytes);

// Not safe between threads: the bindings use it under the GIL.
class Heap {
 public:
  Heap(const Segment& own, int rank);

  std::byte* allocate(std::size_t bytes);
  void free(std::byte* data);

  // Where in the segment these bytes are, or zero if they are not all in one shared array.
  std::uint64_t offset_of(const std::byte* data, std::size_t bytes) const {
    return arrays_.empty() ? 0 : find(data, bytes);
  }

 private:
  struct SharedArray {
    std::uint64_t offset;
    Mapping mapping;
  };

  std::uint64_t find(const std::byte* data, std::size_t bytes) const;

  const std::weak_ptr<Descriptor> memory_;  // It closes with the communicator; arrays stay mapped.
  const std::uint64_t start_;
  const std::size_t stagger_;
  const unsigned depth_ = fork_depth;
  std::uint64_t file_bytes_;
  std::map<const std::byte*, SharedArray> arrays_;
  std::map<std::uint64_t, std::uint64_t> taken_;  // From offset to end.
};

}  // namespace plait
