#include "transport/shm/heap.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/sysinfo.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <new>
#include <stdexcept>
#include <system_error>

#include "system/children.h"
#include "system/limits.h"

namespace plait {

void make_private(std::byte* data, std::size_t bytes) {
  const std::size_t page = getpagesize();
  const std::size_t before = reinterpret_cast<std::uintptr_t>(data) % page;
  const std::size_t size = (before + bytes + page - 1) / page * page;
  void* copy = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (copy == MAP_FAILED) return;
  std::memcpy(copy, data - before, size);
  if (mremap(copy, size, size, MREMAP_MAYMOVE | MREMAP_FIXED, data - before) == MAP_FAILED) {
    munmap(copy, size);
  }
}

Heap::Heap(std::shared_ptr<HeapSpace> space, int rank)
    : space_(std::move(space)), stagger_(stagger(rank)) {}

std::byte* Heap::allocate(std::size_t bytes) {
  // The kernel would grant any size, and kill the process once it came to use the pages.
  struct sysinfo machine;
  if (sysinfo(&machine) == 0 && bytes / machine.mem_unit > machine.totalram + machine.totalswap) {
    throw std::bad_alloc();
  }
  const std::shared_ptr<Descriptor> memory = space_->memory.lock();
  if (!memory) throw std::runtime_error("the communicator is closed");
  release_due();
  try {
    SharedArray array = map(*memory, whole_pages(stagger_ + std::max<std::size_t>(bytes, 1)));
    std::byte* data = array.mapping->data();
    arrays_.emplace(data, std::move(array));
    return data + stagger_;
  } catch (const std::system_error& error) {
    if (error.code() == std::errc::not_enough_memory) throw std::bad_alloc();
    throw;
  }
}

Heap::SharedArray Heap::map(const Descriptor& memory, std::uint64_t size) {
  const std::uint64_t offset = make_room(memory, size);
  if (!offset) return {0, std::make_shared<Mapping>(size)};
  const std::uint64_t first_fork = track_forks();
  try {
    auto mapping =
        std::make_shared<Mapping>(memory, space_->start + offset, size, /*inherited=*/true);
    space_->taken.emplace(offset, HeapSpace::Extent{offset + size, mapping});
    return {offset, std::move(mapping), first_fork};
  } catch (...) {
    release_after_children(first_fork, [] {});
    throw;
  }
}

// Returns the first offset with so much room, or zero if the file cannot grow to hold it.
std::uint64_t Heap::make_room(const Descriptor& memory, std::uint64_t size) {
  std::uint64_t offset = kPage;  // Zero means no offset.
  auto& taken = space_->taken;
  for (auto next = taken.begin(); next != taken.end() && next->first - offset < size;) {
    if (next->second.mapping.expired() && !next->second.is_quarantined) {
      next = taken.erase(next);
    } else {
      offset = next++->second.end;
    }
  }
  const std::uint64_t end = space_->start + offset + size;
  if (end <= memory.file_size()) return offset;
  return end <= file_size_limit() && ftruncate(memory.get(), end) == 0 ? offset : 0;
}

void Heap::free(std::byte* data) {
  SharedArray array = std::move(arrays_.extract(data - stagger_).mapped());
  // The kernel counts the users of an array outside the heap. The others are not a child's to free.
  if (!array.offset || depth_ != fork_depth) return;
  space_->taken.at(array.offset).is_quarantined = is_quarantined_;
  array.mapping->stop_inheriting();
  // Peers keep their windows, so only a hole gives the pages back.
  auto punch_hole = [file = space_->memory, at = space_->start + array.offset,
                     mapping = std::move(array.mapping)] {
    if (const std::shared_ptr<Descriptor> memory = file.lock()) {
      fallocate(memory->get(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, at, mapping->size());
    } else {
      madvise(mapping->data(), mapping->size(), MADV_REMOVE);  // Stops at pages made private.
    }
  };
  release_after_children(array.first_fork, std::move(punch_hole));
}

std::uint64_t Heap::find(const std::byte* data, std::size_t bytes) const {
  auto next = arrays_.upper_bound(data);
  if (next == arrays_.begin()) return 0;
  const auto& [base, array] = *--next;
  const std::size_t skipped = data - base;
  return array.offset && skipped + bytes <= array.mapping->size() ? array.offset + skipped : 0;
}

}  // namespace plait
