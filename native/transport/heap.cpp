#include "transport/heap.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/sysinfo.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <new>
#include <stdexcept>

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

Heap::Heap(const Segment& own, int rank)
    : memory_(own.memory),
      start_(own.layout.heap()),
      stagger_(stagger(rank)),
      file_bytes_(start_) {}

std::byte* Heap::allocate(std::size_t bytes) {
  // The kernel would grant any size, and kill the process once it came to use the pages.
  struct sysinfo machine;
  if (sysinfo(&machine) == 0 && bytes / machine.mem_unit > machine.totalram + machine.totalswap) {
    throw std::bad_alloc();
  }
  const std::shared_ptr<Descriptor> memory = memory_.lock();
  if (!memory) throw std::runtime_error("the communicator is closed");
  const std::uint64_t size =
      (stagger_ + std::max<std::size_t>(bytes, 1) + kPage - 1) / kPage * kPage;
  std::uint64_t offset = start_;
  for (const auto& [start, end] : taken_) {
    if (start - offset >= size) break;
    offset = end;
  }
  if (offset + size > file_bytes_) {
    if (ftruncate(memory->get(), offset + size) != 0) throw_errno("grow shared memory");
    file_bytes_ = offset + size;
  }
  Mapping mapping(*memory, offset, size, /*inherited=*/true);
  std::byte* data = mapping.data();
  arrays_.emplace(data, SharedArray{offset, std::move(mapping)});
  taken_.emplace(offset, offset + size);
  return data + stagger_;
}

void Heap::free(std::byte* data) {
  const auto array = arrays_.extract(data - stagger_);
  const auto& [offset, mapping] = array.mapped();
  taken_.erase(offset);
  // Peers keep their windows, so only a hole gives the pages back. They are not a child's to give.
  if (depth_ != fork_depth) return;
  if (const std::shared_ptr<Descriptor> memory = memory_.lock()) {
    fallocate(memory->get(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, offset, mapping.size());
  } else {
    madvise(mapping.data(), mapping.size(), MADV_REMOVE);  // Stops at pages made private.
  }
}

std::uint64_t Heap::find(const std::byte* data, std::size_t bytes) const {
  auto next = arrays_.upper_bound(data);
  if (next == arrays_.begin()) return 0;
  const auto& [base, array] = *--next;
  const std::size_t skipped = data - base;
  return skipped + bytes <= array.mapping.size() ? array.offset + skipped : 0;
}

}  // namespace plait
