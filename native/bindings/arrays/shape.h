#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <string>

namespace plait {

// An array without axes counts as one row.
class Shape {
 public:
  static constexpr int kMaxAxes = 64;

  Shape() {}
  Shape(const Shape& other) { assign(other.axes()); }
  Shape& operator=(const Shape&) = delete;

  void assign(std::span<const std::int64_t> axes) {
    count_ = axes.size();
    for (int axis = 0; axis < count_; ++axis) lengths_[axis] = axes[axis];
  }

  void flatten() {
    lengths_[0] = elements();
    count_ = 1;
  }

  std::span<const std::int64_t> axes() const { return {lengths_, static_cast<size_t>(count_)}; }
  std::span<const std::int64_t> row() const { return axes().subspan(count_ > 0); }
  std::int64_t rows() const { return count_ ? lengths_[0] : 1; }
  std::int64_t elements() const { return rows() * row_elements(); }

  std::int64_t row_elements() const {
    std::int64_t product = 1;
    for (std::int64_t length : row()) product *= length;
    return product;
  }

  Shape with_rows(std::int64_t rows) const {
    Shape result = *this;
    result.count_ = std::max(count_, 1);
    result.lengths_[0] = rows;
    return result;
  }

  // Whether the two hold the same rows: alike, or one of them flat, or one of them with its rows
  // stacked along a further first axis.
  bool fits(const Shape& other) const {
    return elements() == other.elements() &&
           (count_ <= 1 || other.count_ <= 1 || std::ranges::equal(axes(), other.axes()) ||
            stacks(other) || other.stacks(*this));
  }

  std::string text() const {
    std::string result;
    for (std::int64_t length : axes()) result += ", " + std::to_string(length);
    return "(" + result.erase(0, 2) + (count_ == 1 ? ",)" : ")");
  }

 private:
  bool stacks(const Shape& other) const {
    return std::ranges::equal(row().subspan(1), other.row());
  }

  int count_ = 0;
  std::int64_t lengths_[kMaxAxes];
};

}  // namespace plait
