#include "transport/shm/free_ranges.h"

namespace plait {

void FreeRanges::add(Range range, Range bounds, std::uintptr_t owner) {
  if (range.end < bounds.end && by_start_.contains(range.end)) range.end = extract(range.end).end;
  if (range.start > bounds.start) {
    if (const std::optional<Range> before = first_in({range.start - 1, range.start})) {
      extract(range.start = before->start);
    }
  }
  insert(range.start, {range.end, owner, ++stamps_});
}

void FreeRanges::remove(Range range) {
  while (const std::optional<Range> found = first_in(range)) {
    const Entry entry = extract(found->start);
    if (found->start < range.start) insert(found->start, {range.start, entry.owner, entry.stamp});
    if (found->end > range.end) insert(range.end, entry);
  }
}

std::optional<Range> FreeRanges::best_fit(std::uint64_t size, std::uintptr_t owner) const {
  const auto found = by_size_.lower_bound({owner, size, 0});
  if (found == by_size_.end()) return std::nullopt;
  const auto [its_owner, its_size, start] = *found;
  if (its_owner != owner) return std::nullopt;
  return Range{start, start + its_size};
}

std::optional<Range> FreeRanges::first_in(Range range) const {
  auto found = by_start_.upper_bound(range.start);
  if (found != by_start_.begin() && std::prev(found)->second.end > range.start) --found;
  if (found == by_start_.end() || found->first >= range.end) return std::nullopt;
  return Range{found->first, found->second.end};
}

Range FreeRanges::oldest() const {
  const std::uint64_t start = by_stamp_.begin()->second;
  return {start, by_start_.at(start).end};
}

void FreeRanges::insert(std::uint64_t start, const Entry& entry) {
  by_start_.emplace(start, entry);
  by_size_.emplace(entry.owner, entry.end - start, start);
  by_stamp_.emplace(entry.stamp, start);
  total_ += entry.end - start;
}

FreeRanges::Entry FreeRanges::extract(std::uint64_t start) {
  const Entry entry = by_start_.extract(start).mapped();
  by_size_.erase({entry.owner, entry.end - start, start});
  by_stamp_.erase({entry.stamp, start});
  total_ -= entry.end - start;
  return entry;
}

}  // namespace plait
