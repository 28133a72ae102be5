// A caller's array as the engine sees it: bytes in logical (row-major) order, wherever they lie.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace plait {

class Array {
 public:
  Array() {}  // Leaves the axes uninitialised, even in a vector.

  // Strides are in bytes.
  void assign(std::byte* start, std::size_t element_bytes, std::span<const std::int64_t> shape,
              const std::int64_t* strides);
  void assign(const Array& other) {
    if (!other.flat) return void(*this = other);
    assign_flat(other.data, other.bytes);
    shared = other.shared;
  }
  void assign_flat(std::byte* start, std::uint64_t length) {
    data = start;
    bytes = run_ = length;
    shared = axis_count_ = sign_period_ = first_sign_ = 0;
    rows_ = nullptr;
    flat = true;
  }

  // For a lazily negated or conjugated array: the sign of some of its floats is the opposite of
  // what memory holds. Those are every `period` bytes, the first at byte `first`.
  void flip_signs(unsigned first, unsigned period);

  // From now on, `gather` and `scatter` see these rows, in this order. They must outlast the array.
  void pick_rows(const std::int64_t* rows, std::uint64_t row_bytes);

  void gather(std::uint64_t offset, std::size_t length, std::byte* target) const;
  void scatter(std::uint64_t offset, std::size_t length, const std::byte* source) const;

  // The last two may also say yes of arrays that only interleave.
  bool same_view(const Array& other) const;
  bool overlaps(const Array& other) const;
  bool overlaps_itself() const;

  // Whether the elements fill the `bytes` from `data` on, as they are but not in logical order: a
  // transpose, or a channels-last image.
  bool is_permutation() const;
  // A hash of where each logical byte lies relative to `data`.
  std::uint64_t layout_digest() const;

  std::byte* data = nullptr;
  std::uint64_t bytes = 0;
  std::uint64_t shared = 0;  // Its offset in the heap, or zero. It counts only if it is flat.
  bool flat = true;          // Logical order is memory's, and steps can work on it where it is.

 private:
  struct Axis {
    std::int64_t count, stride;
    bool operator==(const Axis&) const = default;
  };

  template <typename Packed>
  class Walk;

  template <typename Visit>
  void each_piece(std::uint64_t offset, std::size_t length, Visit visit) const;
  void flip(std::byte* piece, std::uint64_t offset, std::size_t length) const;
  std::pair<const std::byte*, const std::byte*> bounds() const;

  // Runs of adjacent bytes, repeated along the axes, the innermost first. Every axis has at least
  // two elements, so a 64-bit length leaves room for no more than these.
  std::uint64_t run_ = 0;
  unsigned axis_count_ = 0;
  unsigned first_sign_ = 0, sign_period_ = 0;
  const std::int64_t* rows_ = nullptr;
  std::uint64_t row_bytes_;
  Axis axes_[64];
};

}  // namespace plait
