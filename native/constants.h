// Written by generate_constants.py, which says where each of these is defined.
// clang-format off
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <string_view>

namespace plait {

enum class Protocol : std::uint8_t {
  ll = 0,
  simple = 2,
};

enum class Precision : std::uint8_t {
  exact = 0,
  fp8 = 1,
  int8 = 2,
  bf16 = 3,
};

enum class Where : std::uint8_t {
  input = 0,
  output = 1,
  scratch = 2,
  wire = 3,
  back = 4,
};

enum class Action : std::uint8_t {
  move = 0,
  lend = 1,
  reclaim = 2,
};

enum class Rounding : std::uint8_t {
  any = 0,
  seldom = 1,
  once = 2,
  wide = 3,
};

enum class Collective : std::uint8_t {
  all_reduce = 0,
  reduce = 1,
  broadcast = 2,
  all_gather = 3,
  gather = 4,
  reduce_scatter = 5,
  scatter = 6,
  all_to_all = 7,
  custom = 8,
};

enum class Operator : std::uint8_t {
  sum = 0,
  prod = 1,
  min = 2,
  max = 3,
  avg = 4,
  band = 5,
  bor = 6,
  bxor = 7,
};

enum class NetworkTransport : std::uint8_t {
  fabric = 0,
  tcp = 1,
};

inline constexpr const char* kCollectiveNames[] = {
  "all_reduce",
  "reduce",
  "broadcast",
  "all_gather",
  "gather",
  "reduce_scatter",
  "scatter",
  "all_to_all",
  "custom",
};

inline constexpr const char* kOperatorNames[] = {
  "sum",
  "prod",
  "min",
  "max",
  "avg",
  "band",
  "bor",
  "bxor",
};

inline constexpr const char* kNetworkTransportNames[] = {
  "fabric",
  "tcp",
};

inline constexpr const char* kPrecisionNames[] = {
  "exact",
  "fp8",
  "int8",
  "bf16",
};

inline constexpr std::size_t kChannelLimit = 64;
inline constexpr std::size_t kLlMessageBytes = 4096;
inline constexpr std::size_t kWhereBits = 3;
inline constexpr std::size_t kScaleBlock = 32;
inline constexpr std::size_t kChunkMultiple = 64;
inline constexpr std::size_t kQuantizedChunkMultiple = 128;
inline constexpr std::size_t kConnectionCapacity = 2;
inline constexpr std::size_t kKernelBlocks = 32;
inline constexpr std::size_t kKernelStopAt = 0;
inline constexpr std::size_t kKernelRefusedAt = 8;
inline constexpr std::size_t kKernelReportsAt = 128;
inline constexpr std::size_t kKernelReportBytes = 16;
inline constexpr std::size_t kKernelForeign = 32768;
inline constexpr std::size_t kTraceWritersByte = 1;

inline constexpr std::chrono::seconds kLatestWarning{60};
inline constexpr std::chrono::seconds kHeartbeatTimeout{8};

inline constexpr std::string_view kTokenPrefix = "plait 2 ";
inline constexpr std::string_view kNoReceiver = "plait 2 no such receiver";

}  // namespace plait
