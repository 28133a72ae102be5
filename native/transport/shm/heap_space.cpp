#include "transport/shm/heap_space.h"

#include <fcntl.h>
#include <sys/sysinfo.h>
#include <unistd.h>

#include <algorithm>
#include <new>
#include <stdexcept>
#include <system_error>

#include "system/clock.h"
#include "system/limits.h"
#include "system/pages.h"
#include "transport/shm/fifo.h"

namespace plait {

namespace {

// So much is kept for as long as no communicator closes. More is kept only while it is being
// reused: what lies idle for a whole period is freed.
constexpr std::uint64_t kAlwaysKept = 32 << 20;
constexpr Duration kTrimPeriod = 1s;

// A new region has room for more blocks, up to this part of what its tenant has already. So the
// number of mappings, which Linux limits, grows with the logarithm of the number of arrays.
constexpr std::uint64_t kGrowthParts = 8;

// Under `ulimit -v`, an empty region stays mapped only if the heap takes at most this part of what
// the program has left.
constexpr std::uint64_t kAddressParts = 4;

// NumPy's threshold. In a shorter array, a huge page's first touch would commit too much beside it.
constexpr std::uint64_t kHugeFrom = 2 * kHugePage;

constexpr Range kOffsets{kPage, std::uint64_t{1} << 62};  // Zero means no offset.

std::uint64_t machine_bytes() {
  struct sysinfo machine;
  if (sysinfo(&machine) != 0) return kUnlimited;
  return (std::uint64_t{machine.totalram} + machine.totalswap) * machine.mem_unit;
}

std::uint64_t max_kept() {
  static const std::uint64_t bytes = std::min<std::uint64_t>(256 << 20, machine_bytes() / 32);
  return bytes & -kPage;
}

Range range_of(const std::byte* data, std::size_t bytes) {
  const auto start = reinterpret_cast<std::uintptr_t>(data);
  return {start, start + bytes};
}

Range range_of(const HeapRegion& region) {
  return range_of(region.mapping.data(), region.mapping.size());
}

std::byte* at(std::uint64_t address) { return reinterpret_cast<std::byte*>(address); }

std::uintptr_t owner(const Tenant& tenant) { return reinterpret_cast<std::uintptr_t>(&tenant); }

}  // namespace

HeapSpace::HeapSpace(std::weak_ptr<Descriptor> memory, std::uint64_t start)
    : memory_(std::move(memory)), start_(start) {
  offsets_.add(kOffsets, kOffsets);
}

std::optional<HeapBlock> HeapSpace::take(Tenant& tenant, std::uint64_t bytes) {
  std::lock_guard lock(mutex_);
  const std::optional<Range> kept = kept_.best_fit(bytes, owner(tenant));
  const std::optional<Range> room = kept ? kept : free_.best_fit(bytes, owner(tenant));
  if (!room) return std::nullopt;
  HeapBlock block = cut(region_at(room->start), room->start, bytes);
  block.is_recycled = kept.has_value();
  return block;
}

HeapBlock HeapSpace::grow(const std::shared_ptr<Tenant>& tenant, std::uint64_t bytes) {
  // The kernel would grant any size, and kill the process once it came to use the pages.
  if (bytes > machine_bytes()) throw std::bad_alloc();
  const std::shared_ptr<Descriptor> memory = memory_.lock();
  if (!memory) throw std::runtime_error("the communicator is closed");

  std::lock_guard lock(mutex_);
  const auto roomy = [&] {
    const std::uint64_t left = address_space_left();
    const std::uint64_t step = std::min(tenant->unsealed_bytes, left) / kGrowthParts;
    return whole_pages(std::max(bytes, step / bytes * bytes));
  };
  std::uint64_t size = roomy();
  HeapRegion* region = map_in_file(*memory, tenant, size, size >= kHugePage ? kHugePage : kPage);
  if (!region) {
    // A limit is in the way, and regions that hold only kept pages count against it.
    trim_to(0);
    region = map_in_file(*memory, tenant, size = roomy(), kPage);
  }
  if (!region) region = map_in_file(*memory, tenant, whole_pages(bytes), kPage);
  if (!region) region = &add(Mapping(size), 0, tenant);
  if (bytes >= kHugeFrom) prefer_huge_pages(region->mapping.data(), region->mapping.size());
  return cut(*region, range_of(*region).start, bytes);
}

HeapBlock HeapSpace::cut(HeapRegion& region, std::uint64_t address, std::uint64_t bytes) {
  free_.remove({address, address + bytes});
  kept_.remove({address, address + bytes});
  idle_bytes_ = std::min(idle_bytes_, kept_.total());
  ++region.blocks;
  region.tenant->closings = closings_;
  return {&region, {at(address), bytes}, false};
}

// Null if the file cannot grow to hold it, or the address space cannot.
HeapRegion* HeapSpace::map_in_file(const Descriptor& memory, const std::shared_ptr<Tenant>& tenant,
                                   std::uint64_t bytes, std::uint64_t alignment) {
  const auto aligned = [&](Range room) { return room.start + -(start_ + room.start) % alignment; };
  Range room = offsets_.best_fit(bytes).value();
  if (aligned(room) + bytes > room.end) room = offsets_.best_fit(bytes + alignment).value();
  const std::uint64_t offset = aligned(room), position = start_ + offset, end = position + bytes;
  if (bytes > address_space_left()) return nullptr;
  if (end > memory.file_size() && (end > file_size_limit() || ftruncate(memory.get(), end) != 0)) {
    return nullptr;
  }
  Mapping mapping(memory, position, bytes, address_for_huge_pages(position, bytes));
  offsets_.remove({offset, offset + bytes});
  return &add(std::move(mapping), offset, tenant);
}

HeapRegion& HeapSpace::add(Mapping mapping, std::uint64_t offset,
                           const std::shared_ptr<Tenant>& tenant) {
  const Range range = range_of(mapping.data(), mapping.size());
  HeapRegion& region =
      regions_.emplace(range.start, HeapRegion{std::move(mapping), offset, tenant}).first->second;
  free_.add(range, range, owner(*tenant));
  tenant->unsealed.insert(&region);
  tenant->unsealed_bytes += range.size();
  mapped_bytes_ += range.size();
  return region;
}

HeapRegion& HeapSpace::region_at(std::uint64_t address) {
  return std::prev(regions_.upper_bound(address))->second;
}

void HeapSpace::give_back(const HeapBlock& block) {
  std::lock_guard lock(mutex_);
  HeapRegion& region = *block.region;
  const Range range = range_of(block.pages.data(), block.pages.size());
  --region.blocks;
  if (!region.is_sealed) free_.add(range, range_of(region), owner(*region.tenant));
  if (!may_keep(region)) return region.blocks ? discard(region, range) : unmap(region);
  kept_.add(range, range_of(region), owner(*region.tenant));
  trim_to(max_kept());
  if (kept_.total() > kAlwaysKept) start_trimming();
}

bool HeapSpace::may_keep(const HeapRegion& region) const {
  if (region.is_sealed || !region.offset || region.tenant->closings != closings_) return false;
  return region.blocks || mapped_bytes_ <= address_space_left() / kAddressParts;
}

void HeapSpace::seal(Tenant& tenant) {
  std::lock_guard lock(mutex_);
  for (HeapRegion* region : std::set(tenant.unsealed)) {
    if (!region->blocks) continue;
    while (const std::optional<Range> kept = kept_.first_in(range_of(*region))) {
      kept_.remove(*kept);
      discard(*region, *kept);
    }
    withdraw(*region);
  }
}

void HeapSpace::note_closing() {
  if (depth_ != fork_depth) return;
  std::lock_guard lock(mutex_);
  ++closings_;
  trim_to(0);
  closed_.notify_one();
}

void HeapSpace::withdraw(HeapRegion& region) {
  if (std::exchange(region.is_sealed, true)) return;
  free_.remove(range_of(region));
  kept_.remove(range_of(region));
  region.tenant->unsealed.erase(&region);
  region.tenant->unsealed_bytes -= region.mapping.size();
}

void HeapSpace::unmap(HeapRegion& region) {
  const Range range = range_of(region);
  withdraw(region);
  // Peers keep their windows, so only a hole gives the pages back.
  if (!punch_hole(region, range)) discard_shared(at(range.start), range.size());
  if (region.offset && !region.tenant->is_quarantined) {
    offsets_.add({region.offset, region.offset + range.size()}, kOffsets);
  }
  mapped_bytes_ -= range.size();
  regions_.erase(range.start);
}

// Where the addresses may be used again, the pages must go by way of the mapping: only that tells
// RDMA's registration cache. That way stops at pages made private, whose regions are sealed.
void HeapSpace::discard(HeapRegion& region, Range range) {
  if (!discard_shared(at(range.start), range.size()) && region.is_sealed) punch_hole(region, range);
}

bool HeapSpace::punch_hole(const HeapRegion& region, Range range) {
  const std::shared_ptr<Descriptor> memory = memory_.lock();
  const std::uint64_t position = start_ + region.offset + (range.start - range_of(region).start);
  return memory && region.offset &&
         fallocate(memory->get(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, position,
                   range.size()) == 0;
}

void HeapSpace::trim_to(std::uint64_t bytes) {
  while (kept_.total() > bytes) {
    // Blocks are cut from a range's start, so its end is the part that has been idle.
    Range range = kept_.oldest();
    range.start = range.end - std::min(range.size(), kept_.total() - bytes);
    kept_.remove(range);
    HeapRegion& region = region_at(range.start);
    region.blocks || kept_.first_in(range_of(region)) ? discard(region, range) : unmap(region);
  }
}

void HeapSpace::start_trimming() {
  if (is_trimming_) return;
  try {
    start_thread("plait-trim", [this, alive = shared_from_this()] {
      std::unique_lock lock(mutex_);
      while ((idle_bytes_ = kept_.total()) > kAlwaysKept) {
        if (closed_.wait_for(lock, kTrimPeriod, [&] { return !kept_.total(); })) break;
        trim_to(std::max(kept_.total() - std::min(idle_bytes_, kept_.total()), kAlwaysKept));
      }
      is_trimming_ = false;
    }).detach();
    is_trimming_ = true;
  } catch (const std::system_error&) {
    trim_to(kAlwaysKept);
  }
}

}  // namespace plait
