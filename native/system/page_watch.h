// Learns from Linux when addresses lose their pages, with no hook in any allocator.
//
// A userfaultfd reports `munmap`, `brk`, `mremap`, a fixed `mmap` and the `madvise` calls that drop
// pages. Mappings are registered for write protection, which is never turned on, so no access ever
// faults. The thread that makes a change is held until this object's thread has read of it.
#pragma once

#include <array>
#include <cstdint>
#include <mutex>
#include <vector>

#include "system/process.h"

namespace plait {

struct PageRange {
  std::uintptr_t start, end;

  static PageRange around(const void* data, std::size_t bytes);

  std::size_t bytes() const { return end - start; }
  bool contains(PageRange other) const { return start <= other.start && other.end <= end; }
  bool overlaps(PageRange other) const { return start < other.end && other.start < end; }
};

struct Mappings {
  PageRange range;
  bool is_watchable;  // Not if they can lose pages with no report, as when a file is cut short.
};

// All of those that hold these pages. This reads /proc/self/maps.
Mappings find_mappings(PageRange);

// Any thread may use it.
class PageWatch {
 public:
  // The process's, or null if Linux refuses. It is made on first use and never ends, since a
  // mapping that is registered must always have a reader.
  static PageWatch* get();

  // Returns whether all changes to these pages will be reported. A part of a mapping must not be
  // watched before the whole, since that splits the mapping, and `mremap` fails across a split.
  bool watch(PageRange);

  // Whether every change that has taken effect has been recorded. Linux frees an address before it
  // reports that, so another thread may already be using the address again.
  bool is_settled() const;

  // Adds the changes from number `next` on, and advances that. Those that have been forgotten are
  // given as one change to all addresses.
  void read_changes(std::uint64_t& next, std::vector<PageRange>&);

 private:
  PageWatch(Descriptor events, PageRange probe) : events_(std::move(events)), probe_(probe) {}
  static PageWatch* open();
  void listen();

  const Descriptor events_;
  const PageRange probe_;  // A page of its own, for `is_settled` to ask about.

  // Nothing may allocate or free under this. The allocator may be waiting for the thread.
  std::mutex mutex_;
  std::uint64_t count_ = 0;
  std::array<PageRange, 1024> latest_;  // By number.
};

}  // namespace plait
