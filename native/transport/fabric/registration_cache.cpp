#include "transport/fabric/registration_cache.h"

#include <algorithm>
#include <stdexcept>

namespace plait {

namespace {

// A device has a limited number of regions, which all of a host's processes share.
constexpr std::size_t kMaxEntries = 16384;

// An entry gives way only when it has been idle for so long. Otherwise a program that cycles
// through more than fits would register every payload anew, which costs more than a copy.
constexpr Duration kIdle = 10s;

// Nothing is registered for so long after a refusal.
constexpr Duration kPause = 10s;

// No report comes when a mapping that is not watched gives way to one that could be.
constexpr Duration kMappingsLast = 1s;

}  // namespace

RegistrationCache::RegistrationCache(BulkPort& port, std::size_t max_bytes)
    : port_(port), max_bytes_(max_bytes) {
  if (!watch_) throw std::runtime_error("Linux refuses a userfaultfd, which reports freed memory");
}

Region RegistrationCache::find(const std::byte* data, std::size_t bytes) {
  if (!watch_->is_settled()) return nullptr;
  sweep();
  const PageRange pages = PageRange::around(data, bytes);
  const Time now = Clock::now();
  for (auto each = first_that_may_reach(pages.end);
       each != by_start_.end() && each->first <= pages.start; ++each) {
    const Entries::iterator entry = each->second;
    if (!entry->pages.contains(pages)) continue;
    entry->used = now;
    entries_.splice(entries_.end(), entries_, entry);
    return entry->region;
  }

  if (now < paused_until_ || !make_room(pages.bytes(), now) || !watch(pages, now)) {
    return nullptr;
  }
  Region region = port_.enrol(reinterpret_cast<void*>(pages.start), pages.bytes());
  if (!region) {
    // Locked memory has most likely run out, and packets cannot do without it.
    forget({0, UINTPTR_MAX});
    paused_until_ = now + kPause;
    return nullptr;
  }
  by_start_.emplace(pages.start, entries_.insert(entries_.end(), {pages, region, now}));
  bytes_ += pages.bytes();
  longest_ = std::max(longest_, pages.bytes());
  return region;
}

void RegistrationCache::sweep() {
  changes_.clear();
  watch_->read_changes(next_change_, changes_);
  for (const PageRange pages : changes_) forget(pages);
}

RegistrationCache::Index::iterator RegistrationCache::first_that_may_reach(std::uintptr_t address) {
  return by_start_.lower_bound(address - std::min<std::uintptr_t>(address, longest_));
}

// A transfer that is using the region has a share in it.
RegistrationCache::Index::iterator RegistrationCache::erase(Index::iterator which) {
  bytes_ -= which->second->pages.bytes();
  entries_.erase(which->second);
  return by_start_.erase(which);
}

bool RegistrationCache::make_room(std::size_t bytes, Time now) {
  if (bytes > max_bytes_) return false;
  while (bytes_ + bytes > max_bytes_ || entries_.size() == kMaxEntries) {
    if (entries_.empty() || now - entries_.front().used < kIdle) return false;
    auto oldest = by_start_.lower_bound(entries_.front().pages.start);
    while (oldest->second != entries_.begin()) ++oldest;
    erase(oldest);
  }
  return true;
}

bool RegistrationCache::watch(PageRange pages, Time now) {
  if (now >= mappings_expire_) {
    mappings_.clear();
    mappings_expire_ = now + kMappingsLast;
  }
  auto known =
      std::ranges::find_if(mappings_, [&](const auto& each) { return each.range.contains(pages); });
  if (known == mappings_.end()) {
    known = mappings_.insert(known, find_mappings(pages));
    known->is_watchable = known->is_watchable && watch_->watch(known->range);
  }
  // Other threads may have replaced parts of a mapping as it was looked up, though not these pages.
  return known->is_watchable && watch_->watch(pages);
}

void RegistrationCache::forget(PageRange pages) {
  std::erase_if(mappings_, [&](const auto& each) { return each.range.overlaps(pages); });
  for (auto each = first_that_may_reach(pages.start);
       each != by_start_.end() && each->first < pages.end;) {
    each = each->second->pages.overlaps(pages) ? erase(each) : std::next(each);
  }
}

}  // namespace plait
