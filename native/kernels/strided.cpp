// Chooses the two axes that a strided copy works on at once, and the loop for them.
#include "kernels/strided.h"

#include <algorithm>
#include <cstdlib>

#include "kernels/planes.h"

namespace plait::kernels {
namespace {

// Shorter loops cost more to enter than to run.
constexpr std::int64_t kShortAxis = 8, kSmallPlane = 16;
// As many steps of a fine axis fit a first-level cache.
constexpr std::int64_t kLongStrip = 128;

PlaneCopier run_copier(std::size_t run) {
  if (run == 1) return copy_runs<move_exactly<1>>;
  if (run == 2) return copy_runs<move_exactly<2>>;
  if (run == 3) return copy_runs<move_ends<2>>;
  if (run == 4) return copy_runs<move_exactly<4>>;
  if (run < 8) return copy_runs<move_ends<4>>;
  if (run == 8) return copy_runs<move_exactly<8>>;
  if (run < 16) return copy_runs<move_ends<8>>;
  if (run == 16) return copy_runs<move_exactly<16>>;
  if (run <= 32) return copy_runs<move_ends<16>>;
  if (run <= 64) return copy_runs<move_ends<32>, 1>;
  return copy_runs<copy_bytes, 1>;
}

template <class T, int Channels>
PlaneCopier channel_copier(const Plane& plane) {
  constexpr std::int64_t kSize = sizeof(T);
  const auto& [inner, outer, run] = plane;
  const bool adjacent = outer.source_stride == kSize;
  if (inner.source_stride == Channels * kSize && inner.count > 2 * kPixels<T>) {
    if (adjacent && outer.count <= Channels) return deinterleave<T, Channels, false>;
    return deinterleave<T, Channels, true>;
  }
  const bool fills_pixels = inner.count == Channels && outer.target_stride == Channels * kSize;
  return adjacent && fills_pixels && outer.count >= kPixels<T> ? interleave<T, Channels> : nullptr;
}

template <class T>
PlaneCopier vector_copier(const Plane& plane) {
  constexpr std::int64_t kSize = sizeof(T);
  const auto& [inner, outer, run] = plane;
  if (inner.source_stride == -kSize) return inner.count * kSize >= 16 ? reverse<T> : nullptr;
  if (const PlaneCopier copier = channel_copier<T, 2>(plane)) return copier;
  if (const PlaneCopier copier = channel_copier<T, 3>(plane)) return copier;
  if (const PlaneCopier copier = channel_copier<T, 4>(plane)) return copier;
  if (!plane.transposes()) return nullptr;
  const std::int64_t side = std::min(inner.count, outer.count) * kSize;
  if (side >= 16) return transpose<T, 16>;
  if constexpr (kSize <= 2) {
    if (side >= 8) return transpose<T, 8>;
  }
  return nullptr;
}

// Null if no vector loop fits the plane.
PlaneCopier vector_copier(const Plane& plane) {
  if (plane.inner.target_stride != static_cast<std::int64_t>(plane.run)) return nullptr;
  if (plane.run == 1) return vector_copier<std::uint8_t>(plane);
  if (plane.run == 2) return vector_copier<std::uint16_t>(plane);
  if (plane.run == 4) return vector_copier<std::uint32_t>(plane);
  if (plane.run == 8) return vector_copier<std::uint64_t>(plane);
  return nullptr;
}

class StridedCopy {
 public:
  StridedCopy(std::byte* target, const std::byte* source, std::size_t run,
              std::span<const CopyAxis> axes)
      : target_(target), source_(source), others_(axes.size()) {
    std::ranges::copy(axes, axes_);
    plane_.run = run;
    plane_.inner = take(finest(&CopyAxis::target_stride));
    if (plane_.inner.target_stride < 0) turn(plane_.inner);
    plane_.outer = take(finest(&CopyAxis::source_stride));
    if (plane_.transposes() && plane_.outer.source_stride < 0) turn(plane_.outer);
    strip_ = plane_.inner.count;
    const bool is_small = plane_.inner.count * plane_.outer.count < kSmallPlane;
    if (!is_small && (copier_ = vector_copier(plane_))) return;
    copier_ = run_copier(run);
    if (plane_.inner.count < kShortAxis && lengthen_inner()) {
      strip_ = kLongStrip;
    } else if (plane_.transposes() && !is_fine(plane_.inner)) {
      strip_ = std::max<std::int64_t>(kShortAxis, kLine / run);
    }
  }

  void run() { repeat(target_, source_, 0); }

 private:
  // Whether neighbours on the axis have the same or adjacent lines on both sides.
  static bool is_fine(const CopyAxis& axis) {
    return std::abs(axis.target_stride) <= 2 * kLine && std::abs(axis.source_stride) <= 2 * kLine;
  }

  // Of the axes outside the plane, the one with the shortest stride on a side, or null.
  CopyAxis* finest(std::int64_t CopyAxis::* stride) {
    const auto length = [=](const CopyAxis& axis) {
      return static_cast<std::uint64_t>(std::abs(axis.*stride)) - 1;  // A broadcast comes last.
    };
    return others_ ? std::ranges::min_element(axes_, axes_ + others_, {}, length) : nullptr;
  }

  CopyAxis take(CopyAxis* axis) {
    if (!axis) return {1, 0, 0};
    const CopyAxis taken = *axis;
    for (--others_; axis != axes_ + others_; ++axis) axis[0] = axis[1];
    return taken;
  }

  // Goes along the axis from its other end.
  void turn(CopyAxis& axis) {
    target_ += (axis.count - 1) * axis.target_stride;
    source_ += (axis.count - 1) * axis.source_stride;
    axis = {axis.count, -axis.target_stride, -axis.source_stride};
  }

  // Trades a short inner axis for a longer one that goes from one small block to the next.
  bool lengthen_inner() {
    const auto suits = [&](const CopyAxis& axis) {
      return axis.count >= kShortAxis && is_fine(axis);
    };
    if (suits(plane_.outer)) return std::swap(plane_.inner, plane_.outer), true;
    if (others_ == 0 || !suits(axes_[others_ - 1])) return false;
    std::swap(plane_.inner, axes_[others_ - 1]);
    strips_at_ = others_ - 1;
    return true;
  }

  void repeat(std::byte* target, const std::byte* source, std::size_t depth) {
    if (depth != std::min(strips_at_, others_)) return descend(target, source, depth);
    const CopyAxis whole = plane_.inner;
    for (std::int64_t first = 0; first < whole.count; first += strip_) {
      plane_.inner.count = std::min(strip_, whole.count - first);
      descend(target + first * whole.target_stride, source + first * whole.source_stride, depth);
    }
    plane_.inner = whole;
  }

  void descend(std::byte* target, const std::byte* source, std::size_t depth) {
    if (depth == others_) return copier_(target, source, plane_);
    const CopyAxis axis = axes_[depth];
    for (std::int64_t i = 0; i < axis.count; ++i)
      repeat(target + i * axis.target_stride, source + i * axis.source_stride, depth + 1);
  }

  std::byte* target_;
  const std::byte* source_;
  Plane plane_;
  PlaneCopier copier_;
  // The inner axis is cut into strips of this length, whose lines stay in the cache. The loop over
  // them lies within the first `strips_at_` axes.
  std::int64_t strip_;
  std::size_t strips_at_ = kMaxCopyAxes;
  std::size_t others_;  // How many axes are outside the plane.
  CopyAxis axes_[kMaxCopyAxes];
};

}  // namespace
}  // namespace plait::kernels

void plait::copy_strided(std::byte* target, const std::byte* source, std::size_t run,
                         std::span<const CopyAxis> axes) {
  if (!axes.empty() && axes.back().target_stride == axes.back().source_stride &&
      axes.back().target_stride == static_cast<std::int64_t>(run)) {
    return copy_strided(target, source, run * axes.back().count, axes.first(axes.size() - 1));
  }
  if (axes.empty()) return copy_bytes(target, source, run);
  kernels::StridedCopy(target, source, run, axes).run();
}
