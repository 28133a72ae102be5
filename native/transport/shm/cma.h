// Cross-memory attach (CMA): reading another process's private memory with process_vm_readv. It
// takes one copy, where staging takes two.
#pragma once

#include <sys/types.h>

#include <cstddef>
#include <cstdint>

namespace plait {

// False with `errno` set if it fails.
bool cma_read(pid_t pid, std::byte* target, std::uint64_t address, std::size_t bytes);

// Whether that is faster on this machine, as timed on the first call. The kernel must pin every
// page, which on some virtual machines costs more than a second copy.
bool cma_is_faster();

}  // namespace plait
