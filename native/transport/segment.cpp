#include "transport/segment.h"

#include <sys/uio.h>

namespace plait {

namespace {

// A peer's heap is mapped in windows, so that no rank need tell another what it allocates.
constexpr std::uint64_t kWindow = 256 << 20;

}  // namespace

Segment::Segment(Layout layout, Descriptor memory, Descriptor doorbell, pid_t pid, bool pulls)
    : layout(layout),
      memory(std::make_shared<Descriptor>(std::move(memory))),
      doorbell(std::move(doorbell)),
      pid(pid),
      pulls(pulls),
      status_(*this->memory, 0, kPage) {}

Mapping Segment::map_inbox(int sender, unsigned channel) const {
  return Mapping(*memory, layout.inbox(sender, channel), layout.inbox_bytes());
}

std::byte* Segment::heap_at(std::uint64_t offset) {
  Mapping& window = windows_[offset / kWindow];
  if (!window.data()) {
    // Windows overlap by a message, so that none is cut in two.
    window = Mapping(*memory, offset / kWindow * kWindow, kWindow + layout.buffer_bytes);
  }
  return window.data() + offset % kWindow;
}

bool Segment::pull(std::byte* target, std::uint64_t address, std::size_t bytes) const {
  return read_process(pid, target, address, bytes);
}

bool read_process(pid_t pid, std::byte* target, std::uint64_t address, std::size_t bytes) {
  while (bytes) {
    const iovec here{target, bytes}, there{reinterpret_cast<void*>(address), bytes};
    const ssize_t count = process_vm_readv(pid, &here, 1, &there, 1, 0);
    if (count <= 0) return false;
    target += count;
    address += count;
    bytes -= count;
  }
  return true;
}

}  // namespace plait
