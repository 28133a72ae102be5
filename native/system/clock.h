#pragma once

#include <chrono>

namespace plait {

using Clock = std::chrono::steady_clock;
using Time = Clock::time_point;
using Duration = Clock::duration;
using namespace std::chrono_literals;

// Infinity becomes a century, which can still be added to a time.
inline Duration from_seconds(double seconds) {
  constexpr double kCentury = 3.2e9;
  const std::chrono::duration<double> span(seconds < kCentury ? seconds : kCentury);
  return std::chrono::duration_cast<Duration>(span);
}

}  // namespace plait
