#include "transport/segment.h"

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

}  // namespace plait
