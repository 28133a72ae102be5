// The shared memory that carries one communicator's messages to one peer, on one channel.
#pragma once

#include <atomic>
#include <cstdint>

#include "transport/transport.h"

namespace plait {

// Mapped parts start at multiples of this, the largest page size of any platform.
inline constexpr std::uint64_t kPage = 64 * 1024;

constexpr std::uint64_t whole_pages(std::uint64_t bytes) {
  return (bytes + kPage - 1) / kPage * kPage;
}

inline constexpr unsigned kSlots = 8;            // Messages that a FIFO holds.
inline constexpr unsigned kBuffers = 4;          // For those that are staged.
static_assert(kBuffers >= kConnectionCapacity);  // The verifier counts on room for so many.

// Every flag has one writer, and holds the number of a message on its connection. Numbers start at
// one and have 64 bits, so a stale flag never looks fresh. The writer stores a flag with release
// after the bytes that it covers, and the reader loads it with acquire before them.
using Flag = std::atomic<std::uint64_t>;
static_assert(Flag::is_always_lock_free);

// Processors fetch lines in pairs, so what different cores write stays 128 bytes apart.
struct alignas(128) Slot {
  Flag flag;
  Header header;
  union {
    std::byte payload[24];
    struct {
      std::uint64_t source, reply;
    } loan;
    struct {
      std::uint32_t offset;
      bool is_last;  // Of the messages in its buffer.
    } staged;
  };
  // For a payload that is a little longer. Calls this short touch only a FIFO's first page.
  alignas(128) std::byte longer_payload[256];
};

// The staging buffers follow, and then a spare one for a declined loan.
struct Fifo {
  alignas(128) Flag consumed;  // The receiver has finished with these messages.
  // Under that flag, for the last message in each buffer: the one that its sender has instead.
  std::uint8_t handed_back[kSlots];
  // The receiver cannot reach the memory of this loan, and has finished with the spare buffer.
  alignas(128) Flag declined;
  alignas(128) Flag restaged;  // The sender has copied this loan to the spare buffer.
  Slot slots[kSlots];
  // For each slot, the payload of `ll` that is too long for it. Each has a page, or the reader's
  // prefetcher would take the lines that the next message has claimed.
  alignas(4096) std::byte longest_payloads[kSlots][kLlMessageBytes];

  // Where the payload of a message of `ll` lies. The slot's flag covers it.
  std::byte* payload_of(std::uint64_t message, std::size_t length) {
    Slot& slot = slots[message % kSlots];
    if (length <= sizeof slot.payload) return slot.payload;
    return length <= sizeof slot.longer_payload ? slot.longer_payload
                                                : longest_payloads[message % kSlots];
  }
};
static_assert(offsetof(Fifo, longest_payloads) == 4096);

// Where in 4 KiB the arrays of one loop should start: 0, 2048, 1024, 3072 and so on. AMD's L1 cache
// tags a line by a hash of its address, and two at the same offset with equal hashes keep evicting
// each other. That made one pair of shared arrays in a hundred three to five times slower.
constexpr std::size_t stagger(unsigned number) {
  std::size_t offset = 0;
  for (std::size_t step = 2048; step >= 64; step /= 2, number /= 2) offset += number % 2 * step;
  return offset;
}

// A staging buffer starts so far into its first page. Large ordinary arrays start at the beginning
// of a page, or nearly.
inline constexpr std::size_t kBufferLead = stagger(1);

// From the start of a FIFO.
inline constexpr std::size_t kFirstBuffer = sizeof(Fifo) + kBufferLead;

// No two buffers share a page, or a trim could not give back the one that short messages use.
constexpr std::size_t buffer_stride(std::size_t buffer_bytes) {
  return (kBufferLead + buffer_bytes + 4095) & -4096;
}

constexpr std::uint64_t fifo_bytes(std::size_t buffer_bytes) {
  return whole_pages(sizeof(Fifo) + (kBuffers + 1) * buffer_stride(buffer_bytes));
}

}  // namespace plait
