#include "engine/array.h"

#include <algorithm>
#include <cstdlib>
#include <type_traits>

#include "engine/call.h"
#include "kernels/copy.h"
#include "kernels/strided.h"

namespace plait {

void Array::assign(std::byte* start, std::size_t element_bytes, std::span<const std::int64_t> shape,
                   const std::int64_t* strides) {
  assign_flat(start, element_bytes);
  for (std::int64_t count : shape) bytes *= count;
  if (bytes == 0) return assign_flat(start, 0);
  for (std::size_t i = shape.size(); i--;) {
    if (shape[i] == 1) continue;
    Axis* inner = axis_count_ ? &axes_[axis_count_ - 1] : nullptr;
    if (!inner && strides[i] == static_cast<std::int64_t>(run_)) {
      run_ *= shape[i];
    } else if (inner && strides[i] == inner->count * inner->stride) {
      inner->count *= shape[i];
    } else {
      axes_[axis_count_++] = {shape[i], strides[i]};
    }
  }
  flat = axis_count_ == 0;
}

void Array::flip_signs(unsigned first, unsigned period) {
  first_sign_ = first;
  sign_period_ = period;
  flat = false;
}

// Cuts a range of the array's logical bytes into boxes, each of which is one strided copy. The
// bytes of `Packed` are constant for a scatter.
template <typename Packed>
class Array::Walk {
 public:
  Walk(const Array& array, std::int64_t offset, std::int64_t length, Packed* packed)
      : array_(array), packed_(packed) {
    cover(array.axis_count_, array.data, -offset, offset, offset + length, 0);
  }

 private:
  static constexpr bool kScatters = std::is_const_v<Packed>;

  // Copies bytes `begin` to `end` of a block of the innermost `level` axes, for each index of the
  // first `depth` axes of the box. The block starts at `memory`, and at `at` in the packed bytes.
  void cover(unsigned level, std::byte* memory, std::int64_t at, std::int64_t begin,
             std::int64_t end, std::size_t depth) {
    if (level == 0) {
      Packed* packed = packed_ + (at + begin);
      if constexpr (kScatters) {
        return copy_strided(memory + begin, packed, end - begin, {box_, depth});
      } else {
        return copy_strided(packed, memory + begin, end - begin, {box_, depth});
      }
    }
    const std::int64_t stride = array_.axes_[level - 1].stride;
    std::int64_t row = array_.run_;  // The bytes for one index of this axis.
    bool is_finest = level > 1;
    for (const Axis& inner : std::span(array_.axes_, level - 1)) {
      row *= inner.count;
      is_finest &= std::abs(stride) < std::abs(inner.stride);
    }
    // Bytes `from` to `to` of each of the rows from `first` up to `last`.
    const auto part = [&](std::int64_t first, std::int64_t last, std::int64_t from,
                          std::int64_t to) {
      const std::int64_t count = last - first;
      if (count <= 0 || from == to) return;
      box_[depth] = kScatters ? CopyAxis{count, stride, row} : CopyAxis{count, row, stride};
      cover(level - 1, memory + first * stride, at + first * row, from, to, depth + (count > 1));
    };
    const std::int64_t first = begin / row, head = begin % row, last = end / row, tail = end % row;
    if (first == last) {
      part(first, first + 1, head, tail);
    } else if (is_finest && std::abs(stride) < kCacheLine && row >= kLongRow) {
      // The partial rows share their lines with the whole ones, so one pass should take them all.
      const std::int64_t cuts[] = {0, std::min(head, tail), std::max(head, tail), row};
      for (int i = 0; i < 3; ++i)
        part(first + (cuts[i] < head), last + (cuts[i] < tail), cuts[i], cuts[i + 1]);
    } else {
      if (head) part(first, first + 1, head, row);
      part(first + (head > 0), last, 0, row);
      part(last, last + 1, 0, tail);
    }
  }

  static constexpr std::int64_t kCacheLine = 64, kLongRow = 1024;

  const Array& array_;
  Packed* packed_;
  CopyAxis box_[kMaxCopyAxes];
};

void Array::flip(std::byte* piece, std::uint64_t offset, std::size_t length) const {
  if (!sign_period_) return;
  const std::size_t first = (first_sign_ + sign_period_ - offset % sign_period_) % sign_period_;
  for (std::size_t i = first; i < length; i += sign_period_) piece[i] ^= std::byte{0x80};
}

void Array::pick_rows(const std::int64_t* rows, std::uint64_t row_bytes) {
  rows_ = rows;
  row_bytes_ = row_bytes;
  shared = 0;
  flat = false;
}

// Calls visit(offset in the whole array, bytes done so far, bytes) until `length` is covered.
template <typename Visit>
void Array::each_piece(std::uint64_t offset, std::size_t length, Visit visit) const {
  if (length == 0) return;
  if (!rows_) return visit(offset, 0, length);
  const std::int64_t* row = rows_ + offset / row_bytes_;
  for (std::size_t done = 0, within = offset % row_bytes_; done < length; ++row, within = 0) {
    const std::size_t bytes = std::min<std::uint64_t>(row_bytes_ - within, length - done);
    visit(*row * row_bytes_ + within, done, bytes);
    done += bytes;
  }
}

void Array::gather(std::uint64_t offset, std::size_t length, std::byte* target) const {
  each_piece(offset, length, [&](std::uint64_t start, std::size_t before, std::size_t bytes) {
    Walk<std::byte>(*this, start, bytes, target + before);
    flip(target + before, start, bytes);
  });
}

void Array::scatter(std::uint64_t offset, std::size_t length, const std::byte* source) const {
  each_piece(offset, length, [&](std::uint64_t start, std::size_t before, std::size_t bytes) {
    if (!sign_period_) return void(Walk<const std::byte>(*this, start, bytes, source + before));
    std::byte flipped[8192];
    for (std::size_t done = 0; done < bytes; done += sizeof flipped) {
      const std::size_t part = std::min(sizeof flipped, bytes - done);
      copy_bytes(flipped, source + before + done, part);
      flip(flipped, start + done, part);
      Walk<const std::byte>(*this, start + done, part, flipped);
    }
  });
}

bool Array::same_view(const Array& other) const {
  return data == other.data && run_ == other.run_ && sign_period_ == other.sign_period_ &&
         first_sign_ == other.first_sign_ &&
         std::equal(axes_, axes_ + axis_count_, other.axes_, other.axes_ + other.axis_count_);
}

std::pair<const std::byte*, const std::byte*> Array::bounds() const {
  const std::byte *low = data, *high = data + run_;
  for (const Axis& axis : std::span(axes_, axis_count_)) {
    (axis.stride < 0 ? low : high) += (axis.count - 1) * axis.stride;
  }
  return {low, high};
}

bool Array::overlaps(const Array& other) const {
  if (bytes == 0 || other.bytes == 0) return false;
  const auto [low, high] = bounds();
  const auto [other_low, other_high] = other.bounds();
  return low < other_high && other_low < high;
}

bool Array::overlaps_itself() const {
  if (axis_count_ == 0) return false;
  Axis sorted[std::extent_v<decltype(axes_)>];
  std::transform(axes_, axes_ + axis_count_, sorted,
                 [](Axis axis) { return Axis{axis.count, std::abs(axis.stride)}; });
  std::sort(sorted, sorted + axis_count_, [](Axis a, Axis b) { return a.stride < b.stride; });
  std::int64_t reach = run_;
  for (const Axis& axis : std::span(sorted, axis_count_)) {
    if (axis.stride < reach) return true;
    reach += (axis.count - 1) * axis.stride;
  }
  return false;
}

// Positive strides that span just `bytes` leave a gap only if they also overlap.
bool Array::is_permutation() const {
  if (axis_count_ == 0 || sign_period_ || rows_) return false;
  const auto [low, high] = bounds();
  return low == data && high == data + bytes && !overlaps_itself();
}

// `assign` merges all axes that can be merged, so a layout has only one description.
std::uint64_t Array::layout_digest() const {
  std::uint64_t digest = mix(0, run_);
  for (const Axis& axis : std::span(axes_, axis_count_)) {
    digest = mix(mix(digest, axis.count), axis.stride);
  }
  return digest;
}

}  // namespace plait
