// Advice to the kernel on which pages are needed.
#pragma once

#include <cstddef>

namespace plait {

// For private memory of which all is about to be written. Taking a fault on each small page costs
// several times as much as a collective that fills it. This is advice, and changes no byte.
void fault_in(std::byte* data, std::size_t bytes);

// For shared memory whose contents nobody needs: frees the whole pages among these bytes, which
// then read as zeros.
void discard_shared(std::byte* data, std::size_t bytes);

}  // namespace plait
