#pragma once

#include <chrono>
#include <ctime>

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

inline double to_seconds(Duration span) { return std::chrono::duration<double>(span).count(); }

inline timespec to_timespec(Duration span) { return {span / 1s, (span % 1s) / 1ns}; }

}  // namespace plait
