// An all-to-all whose counts are read when it starts, and learnt by its receivers from the headers.
//
// One side is padded: it has `capacity` rows for each rank. The other is packed: its rows go to the
// ranks in turn, or those that `indices` names do. Dispatch sends from that, and combine fills it.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "engine/array.h"
#include "engine/call.h"
#include "system/buffer.h"

namespace plait {

struct Request;

// What a peer is told of each error code.
inline constexpr const char* kErrorTexts[] = {"a negative count", "a count over the capacity",
                                              "counts that add up to too many rows", "a bad index",
                                              "two different counts for itself"};

// A caller's array of any integer type.
struct Integers {
  Integers() {}

  std::uint64_t size() const { return type ? array.bytes / type->bytes : 0; }
  // The first `count`. One that is too large for the result is negative there.
  std::vector<std::int64_t> read(std::size_t count) const;
  void write(std::size_t position, std::int64_t value) const;

  Array array;
  const ElementType* type = nullptr;  // Null if there is no such array.
};

class Routing {
 public:
  Routing(bool combines, int rank, int ranks) : combines_(combines), rank_(rank), ranks_(ranks) {}

  // Reads the counts and indices, once, so that nothing can change them after they are checked.
  // Returns the length of the longest block that is known.
  std::uint64_t begin(Request&);

  bool has_heard(unsigned peer) const { return stated_[peer] != kUnheard; }

  // Takes in the extent of a peer's first header. Returns the length of its block.
  std::uint64_t hear(Request&, unsigned peer, std::uint64_t stated);

  // The extent in the headers of a block of the input (side 0) or the output (side 1).
  std::uint64_t stated(unsigned side, unsigned peer, std::uint64_t length) const {
    return side ? stated_[peer] : length | refusal_;
  }

  // A rank whose own routing is wrong takes its peers' messages, but writes none of them.
  bool refuses() const { return refusal_ != 0; }

  void finish(Request&);

  std::uint64_t capacity, row_bytes;
  Integers send_counts, recv_counts, indices;

  // Once finished: what was wrong, if anything, and on which ranks.
  std::string fault;
  std::vector<int> culprits;

 private:
  // A rank with one of these sends no rows at all, so every rank learns of it and all stay in step.
  enum class ErrorCode : std::uint64_t {
    negative = 1,
    over_capacity,
    too_many,
    bad_index,
    own_rows
  };

  // A refusal stands in the place of an extent, with its error code in the top byte.
  static constexpr int kErrorShift = 56;
  static constexpr std::uint64_t kUnheard = ~std::uint64_t{0};

  void refuse(ErrorCode, std::string why);
  std::vector<std::int64_t> read_counts(const Integers&, const char* role);
  void read_rows(const Request&, std::uint64_t total);
  void add_repeats(const Request&);

  const bool combines_;
  const int rank_, ranks_;
  std::uint64_t refusal_ = 0;
  std::vector<std::uint64_t> stated_;  // By peer.
  std::vector<std::int64_t> rows_;     // The indices in use.
  // Rows that return to one place are added in their order, not as they come. Until then all wait
  // in `returned_`, which stands for `origin_` as the request's output.
  bool repeats_ = false;
  Buffer returned_;
  Array origin_;
};

}  // namespace plait
