// Memory that an allocator has just taken from the kernel.
#pragma once

#include <cstddef>

namespace plait {

// For private memory of which all is about to be written. Taking a fault on each small page costs
// several times as much as a collective that fills it. This is advice, and changes no byte.
void fault_in(std::byte* data, std::size_t bytes);

}  // namespace plait
