// A collective on parcels.
//
// Its first call moves a cell of fixed length for each parcel, with the manifest and, if it fits,
// the stream. For short pickles that is all. Otherwise all ranks learn all manifests, and one more
// call moves each rank's first remaining part, another each rank's second, and so on.
//
// Programs tend to repeat themselves, so a cell is as long as the last two such calls needed.
#pragma once

#include "bindings/objects/parcel.h"

namespace plait {

class Exchange {
 public:
  using Operations = std::vector<std::unique_ptr<Operation>>;

  // For a broadcast, a gather, an all-gather or a scatter. `root` is negative if it has none.
  Exchange(nb::handle self, const Name& method, Collective, int root, nb::handle algorithm);

  // What this rank sends: nothing, one parcel, or from the root of a scatter one for each rank.
  std::vector<Parcel> sent;

  // Every rank calls this, and only after pickling, which may make collectives of its own.
  void sign();

  // Makes the calls that tell the parts' lengths, and returns those that will move the parts.
  Operations begin();

  // After all of those. What this rank has received, with the MACs checked.
  std::span<const Parcel> received();

  // The result of the object collective. `given` is this rank's argument.
  nb::object conclude(nb::handle given);

 private:
  using Bytes = std::span<std::byte>;

  bool is_root() const { return root_ == communicator_.rank; }
  bool gathers() const {
    return collective_ == Collective::gather || collective_ == Collective::all_gather;
  }
  std::span<Parcel> own_blocks();
  nb::object subject(int block) const;

  std::span<std::uint8_t, 2> history() const;
  std::size_t cell_bytes() const;
  std::size_t wanted_cell(std::span<const Parcel>, std::size_t start = 0) const;
  void remember(std::size_t wanted_cell);

  void place_streams(std::size_t cell);
  void broadcast_manifest();
  void gather_manifests();
  void scatter_manifests();
  void run(Collective, Bytes input, Bytes output, nb::handle algorithm,
           const std::vector<std::int64_t>& lengths = {});
  void plan(Request&, Collective, nb::handle algorithm);
  void add_round(Operations&, std::size_t part);

  const nb::handle self_;
  Communicator& communicator_;
  const Name& label_;
  const Collective collective_;
  const int root_;
  const nb::handle algorithm_;  // Only until `begin` returns.
  const bool is_signed_;
  std::uint64_t number_ = 0;  // Of the collectives before this one. Only MACs need it.

  std::vector<std::byte> cells_;
  std::vector<Parcel> blocks_;  // One for a broadcast, and otherwise one for each rank.
};

}  // namespace plait
