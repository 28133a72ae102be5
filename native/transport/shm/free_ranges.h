// A set of unused ranges of addresses or offsets. No operation searches it from end to end.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <tuple>

namespace plait {

struct Range {
  std::uint64_t size() const { return end - start; }

  std::uint64_t start, end;
};

class FreeRanges {
 public:
  // Joins it with its neighbours inside `bounds`, which must have the same owner.
  void add(Range, Range bounds, std::uintptr_t owner = 0);

  // Takes out whatever the set has of this range.
  void remove(Range);

  // The owner's shortest range of at least that size.
  std::optional<Range> best_fit(std::uint64_t size, std::uintptr_t owner = 0) const;

  // The first range that overlaps this one.
  std::optional<Range> first_in(Range) const;

  // The range that has gone longest without growing. The set must not be empty.
  Range oldest() const;

  std::uint64_t total() const { return total_; }

 private:
  struct Entry {
    std::uint64_t end;
    std::uintptr_t owner;
    std::uint64_t stamp;
  };

  void insert(std::uint64_t start, const Entry&);
  Entry extract(std::uint64_t start);

  std::map<std::uint64_t, Entry> by_start_;
  std::set<std::tuple<std::uintptr_t, std::uint64_t, std::uint64_t>>
      by_size_;                                                 // With owner, start.
  std::set<std::pair<std::uint64_t, std::uint64_t>> by_stamp_;  // With start.
  std::uint64_t total_ = 0, stamps_ = 0;
};

}  // namespace plait
