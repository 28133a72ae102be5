#include "transport/shm/arena.h"

#include <fcntl.h>

#include <algorithm>
#include <cerrno>

#include "system/limits.h"

namespace plait {

Arena::Arena(Segment& own) : end(own.memory->file_size() & -kPage), own_(own) {}

std::uint64_t Arena::take(std::uint64_t bytes, int rank) {
  if (bytes > end - unused_from_) {
    throw LimitError(EFBIG, "the limit on the size of rank " + std::to_string(rank) +
                                "'s files leaves its shared memory " + std::to_string(end >> 10) +
                                " KiB for staging buffers, and this call needs more: raise "
                                "`ulimit -f`, or use fewer channels or groups");
  }
  return std::exchange(unused_from_, unused_from_ + bytes);
}

std::uint64_t Arena::take_record(int rank) {
  collect();
  std::lock_guard lock(mutex_);
  if (free_records_.empty()) {
    const std::uint64_t each = record_bytes(own_.processes), bytes = whole_pages(each);
    const std::uint64_t start = take(bytes, rank);
    for (std::uint64_t place = bytes / each; place--;)
      free_records_.push_back(start + place * each);
  }
  const std::uint64_t record = free_records_.back();
  free_records_.pop_back();
  return record;
}

Mapping Arena::open_fifo(const LocalRank& sender, DirectoryEntry& entry, std::uint64_t bytes,
                         int rank) {
  std::lock_guard lock(mutex_);
  std::vector<std::uint64_t>& free = free_fifos_[bytes];
  if (free.empty()) free.push_back(take(bytes, rank));
  const std::uint64_t start = free.back();
  Mapping fifo(*own_.memory, start, bytes);
  fifos_.emplace(sender.number, OpenFifo{&entry, start, bytes});
  free.pop_back();
  entry.store(start / kPage, std::memory_order_relaxed);
  return fifo;
}

void Arena::retire(ContextId context, std::vector<LocalRank> members) {
  {
    std::lock_guard lock(mutex_);
    retired_.push_back({context, std::move(members)});
  }
  collect();
}

void Arena::collect() {
  std::lock_guard lock(mutex_);
  std::erase_if(retired_, [&](const Retired& retired) {
    if (!std::ranges::all_of(retired.members, &LocalRank::has_closed)) return false;
    free(retired.context);
    return true;
  });
}

void Arena::free(ContextId context) {
  const auto [first, last] = fifos_.equal_range(context.number);
  for (auto each = first; each != last; ++each) {
    const auto [entry, start, bytes] = each->second;
    entry->store(0, std::memory_order_relaxed);
    // The hole gives the pages back, and clears the flags for the next user.
    if (!fallocate(own_.memory->get(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, start, bytes)) {
      free_fifos_[bytes].push_back(start);
    }
  }
  fifos_.erase(first, last);
  free_records_.push_back(context.record);
}

}  // namespace plait
