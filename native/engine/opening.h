// The opening of an all-to-all with counts, in which the short blocks travel.
//
// A rank knows only its own counts, so it could not pass on another's block. It therefore packs a
// cell of one length for each peer: the block's length, and the block itself if that fits. Any
// all-to-all can move those. Longer blocks then go straight to their receivers.
#pragma once

#include <optional>

#include "engine/request.h"

namespace plait {

class Opening {
 public:
  // A peer that sends another number of bytes than this rank expects.
  struct Mismatch {
    int peer;
    std::uint64_t theirs, ours;
  };

  // Returns a request for the all-to-all of the cells.
  Request& pack(Request& call);
  std::optional<Mismatch> unpack();

  Request& call() const { return *call_; }
  std::uint64_t longest_block() const { return cells_.blocks.longest - sizeof(std::uint64_t); }

  std::size_t footprint() const { return sent_.size() + received_.size(); }

 private:
  Request* call_ = nullptr;
  Request cells_;
  Buffer sent_, received_;
};

}  // namespace plait
