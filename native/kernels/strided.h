// Copies between two layouts of the same array: the packing and unpacking of strided arrays.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace plait {

// One axis of a copy, with its stride in bytes on each side.
struct CopyAxis {
  std::int64_t count, target_stride, source_stride;
};

inline constexpr std::size_t kMaxCopyAxes = 64;

// Copies `run` adjacent bytes for each index of `axes`, which come outermost first. It writes only
// those bytes, in any order and perhaps twice. It may also read a gap of a few bytes between two
// runs of the source. Source and target share no byte.
void copy_strided(std::byte* target, const std::byte* source, std::size_t run,
                  std::span<const CopyAxis> axes);

}  // namespace plait
