// Advice to the kernel on which pages are needed.
#pragma once

#include <cstddef>
#include <cstdint>

namespace plait {

inline constexpr std::size_t kHugePage = 2 << 20;

// For memory of which all is about to be written. Taking a fault on each small page costs
// several times as much as a collective that fills it. This is advice, and changes no byte.
void fault_in(std::byte* data, std::size_t bytes);

// For shared memory whose contents nobody needs: frees the whole pages among these bytes, which
// then read as zeros. Returns whether the kernel did so.
bool discard_shared(std::byte* data, std::size_t bytes);

// Whether these bytes are in memory, judging by one page in each huge page.
bool seems_resident(const std::byte* data, std::size_t bytes);

// Asks for a huge page at each first touch, where the system's settings allow that.
void prefer_huge_pages(std::byte* data, std::size_t bytes);

// A free address at which this part of a file can be mapped with the file's huge pages, or null.
void* address_for_huge_pages(std::uint64_t position, std::size_t bytes);

}  // namespace plait
