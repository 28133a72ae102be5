// Keeps memory registered from one call to the next, for as long as it has the same pages.
//
// A device works on the pages that were there when memory was registered. So a registration that
// outlived them would send old data, or put new data where the program cannot see it.
#pragma once

#include <list>
#include <map>

#include "system/clock.h"
#include "system/page_watch.h"
#include "transport/fabric/bulk_port.h"

namespace plait {

// One thread at a time may use it.
class RegistrationCache {
 public:
  // Throws if Linux will not report changes to memory.
  RegistrationCache(BulkPort&, std::size_t max_bytes);

  // For memory that the caller holds. Null if it cannot be registered, or not safely, or not now.
  Region find(const std::byte* data, std::size_t bytes);

  // Lets go of memory that has been freed, and would otherwise stay pinned.
  void sweep();

  bool empty() const { return entries_.empty(); }

 private:
  struct Entry {
    PageRange pages;
    Region region;
    Time used;
  };
  using Entries = std::list<Entry>;
  using Index = std::multimap<std::uintptr_t, Entries::iterator>;

  Index::iterator first_that_may_reach(std::uintptr_t address);
  Index::iterator erase(Index::iterator);
  bool make_room(std::size_t bytes, Time now);
  bool watch(PageRange, Time now);
  void forget(PageRange);

  BulkPort& port_;
  PageWatch* const watch_ = PageWatch::get();
  const std::size_t max_bytes_;
  std::size_t bytes_ = 0, longest_ = 0;
  Entries entries_;  // The one used longest ago is first.
  Index by_start_;   // Entries may overlap.
  Time paused_until_;

  // Mappings that were looked up of late. This only saves looking again.
  std::vector<Mappings> mappings_;
  Time mappings_expire_;

  std::uint64_t next_change_ = 0;
  std::vector<PageRange> changes_;
};

}  // namespace plait
