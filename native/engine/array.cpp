#include "engine/array.h"

#include <algorithm>
#include <cstdlib>

#include "kernels/copy.h"

namespace plait {

namespace {

// With the size known, each copy is one load and one store.
template <std::size_t Size>
void copy_runs(std::byte* to, std::int64_t to_stride, const std::byte* from,
               std::int64_t from_stride, std::size_t run, std::size_t count) {
  for (; count; --count, to += to_stride, from += from_stride) {
    copy_bytes(to, from, Size ? Size : run);
  }
}

auto copier(std::size_t run) {
  switch (run) {
    case 1:
      return copy_runs<1>;
    case 2:
      return copy_runs<2>;
    case 4:
      return copy_runs<4>;
    case 8:
      return copy_runs<8>;
    default:
      return copy_runs<0>;
  }
}

}  // namespace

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

// Calls copy(memory, stride, bytes done so far, bytes in a run, runs) until `length` is covered.
template <typename Copy>
void Array::walk(std::uint64_t offset, std::size_t length, Copy copy) const {
  for (std::size_t done = 0; done < length;) {
    const std::uint64_t within = (offset + done) % run_;
    std::uint64_t index = (offset + done) / run_;
    const Axis inner = axis_count_ ? axes_[0] : Axis{1, 0};
    const std::uint64_t left_in_row = inner.count - index % inner.count;
    std::byte* memory = data + within;
    for (const Axis& axis : std::span(axes_, axis_count_)) {
      memory += static_cast<std::int64_t>(index % axis.count) * axis.stride;
      index /= axis.count;
    }
    const std::size_t run = std::min<std::uint64_t>(run_ - within, length - done);
    const std::size_t runs = run == run_ ? std::min(left_in_row, (length - done) / run) : 1;
    copy(memory, inner.stride, done, run, runs);
    done += run * runs;
  }
}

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
    std::byte* piece = target + before;
    walk(start, bytes, [&](std::byte* memory, auto stride, auto done, auto run, auto runs) {
      copier(run)(piece + done, run, memory, stride, run, runs);
    });
    flip(piece, start, bytes);
  });
}

void Array::scatter(std::uint64_t offset, std::size_t length, const std::byte* source) const {
  each_piece(offset, length, [&](std::uint64_t start, std::size_t before, std::size_t bytes) {
    walk(start, bytes, [&](std::byte* memory, auto stride, auto done, auto run, auto runs) {
      copier(run)(memory, stride, source + before + done, run, run, runs);
      for (std::size_t i = 0; sign_period_ && i < runs; ++i, memory += stride) {
        flip(memory, start + done + i * run, run);
      }
    });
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
  std::uint64_t digest = 0;
  const auto add = [&](std::uint64_t value) {
    digest = (digest ^ value) * 0x9e3779b97f4a7c15;  // 2^64 over the golden ratio.
    digest ^= digest >> 32;
  };
  add(run_);
  for (const Axis& axis : std::span(axes_, axis_count_)) {
    add(axis.count);
    add(axis.stride);
  }
  return digest;
}

}  // namespace plait
