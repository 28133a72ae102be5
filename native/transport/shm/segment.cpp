#include "transport/shm/segment.h"

#include <cerrno>

#include "system/limits.h"

namespace plait {

namespace {

// Entries of the directory. Any other names a sender and a channel.
constexpr std::uint32_t kVacant = 0, kHeap = 1;

// Calls need staging, and can do without the heap. So under `ulimit -f` the inboxes keep half of
// the file, or if that is more, room for messages and eight channels with every rank.
constexpr std::uint64_t kReservedChannels = 9;

// Returns what the entry holds now, which is `wanted` if it was vacant.
std::uint32_t claim(const Mapping& header, std::uint64_t place, std::uint32_t wanted) {
  DirectoryEntry& entry = reinterpret_cast<DirectoryEntry*>(header.data() + sizeof(Status))[place];
  std::uint32_t found = entry.load(std::memory_order_relaxed);
  if (found != kVacant) return found;
  return entry.compare_exchange_strong(found, wanted, std::memory_order_relaxed) ? wanted : found;
}

}  // namespace

std::uint64_t place_heap(const Layout& layout, const Descriptor& memory, std::uint64_t bytes) {
  const std::uint64_t size = memory.file_size(), ceiling = std::max(size, file_size_limit());
  std::uint64_t place =
      std::min(layout.places_in(size),
               std::max(layout.places_in(ceiling / 2), kReservedChannels * layout.ranks));
  const Mapping header(memory, 0, layout.header_bytes());
  // No inbox lies beyond the file, and the directory has one entry more, so this ends within it.
  for (; layout.inbox(place) + bytes <= ceiling; ++place) {
    if (claim(header, place, kHeap) != kHeap) continue;
    Status& status = *reinterpret_cast<Status*>(header.data());
    status.heap.store(layout.inbox(place), std::memory_order_relaxed);
    return layout.inbox(place);
  }
  return 0;
}

Segment::Segment(Layout layout, Descriptor memory, Descriptor doorbell, pid_t pid, bool uses_cma)
    : layout(layout),
      memory(std::make_shared<Descriptor>(std::move(memory))),
      doorbell(std::move(doorbell)),
      pid(pid),
      uses_cma(uses_cma),
      header_(*this->memory, 0, layout.header_bytes()),
      windows_(*this->memory, status().heap, layout.buffer_bytes) {}

Mapping Segment::map_inbox(int owner, int sender, unsigned channel) const {
  const std::uint32_t wanted = kHeap + 1 + channel * layout.ranks + sender;
  const std::uint64_t places = layout.places_in(memory->file_size());
  std::uint64_t place = 0;
  for (; place < places; ++place) {
    const std::uint32_t found = claim(header_, place, wanted);
    if (found == wanted) return Mapping(*memory, layout.inbox(place), layout.inbox_bytes());
    if (found == kHeap) break;
  }
  throw LimitError(EFBIG, "the limit on the size of rank " + std::to_string(owner) +
                              "'s files leaves its shared memory " +
                              std::to_string(layout.inbox(place) >> 10) +
                              " KiB for staging buffers, and this call needs more: raise "
                              "`ulimit -f`, or use fewer channels");
}

}  // namespace plait
