#include "transport/shm/heap.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <new>
#include <system_error>

#include "system/children.h"
#include "system/pages.h"

namespace plait {

namespace {

// Shorter arrays share pages, and are never lent. Copying one costs less than a loan would.
constexpr std::size_t kOwnPagesFrom = 1024;
constexpr std::size_t kCacheLine = 64;

// An array that comes so soon after a used one of its length was freed is taken for its successor.
constexpr Duration kSuccession = 1s;

std::size_t round_up(std::size_t bytes, std::size_t unit) {
  return (bytes + unit - 1) / unit * unit;
}

}  // namespace

void make_private(std::byte* data, std::size_t bytes) {
  const std::size_t page = getpagesize();
  const std::size_t before = reinterpret_cast<std::uintptr_t>(data) % page;
  const std::size_t size = round_up(before + bytes, page);
  void* copy = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (copy == MAP_FAILED) return;
  std::memcpy(copy, data - before, size);
  if (mremap(copy, size, size, MREMAP_MAYMOVE | MREMAP_FIXED, data - before) == MAP_FAILED) {
    munmap(copy, size);
  }
}

Heap::Heap(std::shared_ptr<HeapSpace> space, int rank)
    : space_(std::move(space)), stagger_(stagger(rank)) {}

Heap::~Heap() {
  // A child must not destroy the space, which another thread may have been changing at the fork.
  if (depth_ != fork_depth) new std::shared_ptr(space_);
}

std::byte* Heap::allocate(std::size_t bytes) try {
  seal_if_exposed();
  if (bytes < kOwnPagesFrom) return pack(round_up(std::max<std::size_t>(bytes, 1), kCacheLine));
  LiveBlock& block = take(round_up(stagger_ + bytes, getpagesize()));
  ++block.arrays;
  std::byte* data = block.pages.data() + stagger_;
  // Huge pages pay only if they come before the first touch, and only a successor is sure enough to
  // be written. It commits no more than it would have by reusing all of the other's pages.
  if (bytes == last_used_.call_bytes) {
    last_used_.call_bytes = 0;
    if (!block.is_recycled && Clock::now() - last_used_.freed < kSuccession) fault_in(data, bytes);
  }
  return data;
} catch (const std::system_error& error) {
  if (error.code() == std::errc::not_enough_memory) throw std::bad_alloc();
  throw;
}

std::byte* Heap::pack(std::size_t bytes) {
  if (!packing_ || packing_->packed_bytes + bytes > packing_->pages.size()) {
    packing_ = &take(getpagesize());
  }
  ++packing_->arrays;
  return &packing_->pages[std::exchange(packing_->packed_bytes, packing_->packed_bytes + bytes)];
}

// A child or a late borrower can reach the regions that are in use.
void Heap::seal_if_exposed() {
  const std::uint64_t forks = count_forks();
  if (forks == std::exchange(forks_, forks) && !tenant_->is_quarantined) return;
  space_->seal(*tenant_);
  packing_ = nullptr;
}

Heap::LiveBlock& Heap::take(std::size_t bytes) {
  const std::uint64_t first_fork = track_forks();
  std::optional<HeapBlock> block;
  try {
    if (!(block = space_->take(*tenant_, bytes))) {
      release_due();
      block = space_->grow(tenant_, bytes);
    }
    if (!block->region->live_blocks) block->region->mapping.start_inheriting();
  } catch (...) {
    if (block) space_->give_back(*block);
    release_after_children(first_fork, [] {});
    throw;
  }
  ++block->region->live_blocks;
  return blocks_.emplace(block->pages.data(), LiveBlock{*block, first_fork}).first->second;
}

void Heap::free(std::byte* data) {
  const auto found = std::prev(blocks_.upper_bound(data));
  if (--found->second.arrays) return;
  if (packing_ == &found->second) packing_ = nullptr;
  const LiveBlock block = blocks_.extract(found).mapped();
  HeapRegion& region = *block.region;
  --region.live_blocks;
  if (depth_ != fork_depth) {  // The pages are not a child's to free.
    if (!region.live_blocks) region.mapping = {};
    return;
  }
  seal_if_exposed();
  if (!region.live_blocks) region.mapping.stop_inheriting();
  if (block.longest_call >= kHugePage && !block.is_recycled &&
      seems_resident(data, block.longest_call)) {
    last_used_ = {block.longest_call, Clock::now()};
  }
  release_after_children(block.first_fork, [space = space_, block] { space->give_back(block); });
}

std::uint64_t Heap::find(const std::byte* data, std::size_t bytes) const {
  auto next = blocks_.upper_bound(data);
  if (next == blocks_.begin()) return 0;
  const auto& [base, block] = *--next;
  if (data - base + bytes > block.pages.size() || block.packed_bytes) return 0;
  block.longest_call = std::max(block.longest_call, bytes);
  const HeapRegion& region = *block.region;
  return region.offset ? region.offset + (data - region.mapping.data()) : 0;
}

}  // namespace plait
