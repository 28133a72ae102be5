// Puts off the release of shared memory until no forked child can have it mapped.
//
// Any thread may call these. A child counts until it exits or calls `exec`, and so do its own.
#pragma once

#include <cstdint>
#include <functional>

namespace plait {

// Starts to keep track of forks, and returns the number of the next. It comes before the memory is
// mapped, and one call of `release_after_children` follows.
std::uint64_t track_forks();

// The number of the next fork. Forks count only while some memory is tracked.
std::uint64_t count_forks();

// For memory that no further child will use. Calls `release` once the children of the forks
// from `first_fork` until now are gone: at once, or later on any thread. It must not call these.
void release_after_children(std::uint64_t first_fork, std::function<void()> release);

// Makes the releases that are due, which would otherwise follow within a fraction of a second.
void release_due();

}  // namespace plait
