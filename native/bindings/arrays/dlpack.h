// The memory layout of DLPack 1, as far as a consumer needs it.
#pragma once

#include <cstdint>

namespace plait::dlpack {

inline constexpr std::uint32_t kMajorVersion = 1;
inline constexpr std::int32_t kCpu = 1, kCuda = 2, kPinnedForCuda = 3, kRocm = 10,
                              kPinnedForRocm = 11;
inline constexpr std::uint64_t kReadOnly = 1, kCopied = 2;

enum Code : std::uint8_t {
  kInt = 0,
  kUnsigned = 1,
  kFloat = 2,
  kBfloat = 4,
  kComplex = 5,
  kBool = 6,
  kE3m4 = 7,
  kE4m3 = 8,
  kE4m3b11fnuz = 9,
  kE4m3fn = 10,
  kE4m3fnuz = 11,
  kE5m2 = 12,
  kE5m2fnuz = 13,
  kE8m0fnu = 14,
};

struct Tensor {
  void* data;
  std::int32_t device, device_number;
  std::int32_t axes;
  Code code;
  std::uint8_t bits;
  std::uint16_t lanes;
  const std::int64_t* shape;
  const std::int64_t* strides;  // In elements. Null for row-major order.
  std::uint64_t byte_offset;
};

// What a capsule named "dltensor_versioned" holds. One named "dltensor" starts with its Tensor.
struct Versioned {
  std::uint32_t major, minor;
  void* context;
  void (*free)(Versioned*);
  std::uint64_t flags;
  Tensor tensor;
};

// What a type's `__dlpack_c_exchange_api__` holds.
struct Exchange {
  std::uint32_t major, minor;
  const Exchange* older;
  void *allocate, *export_owned, *import_owned;
  int (*describe)(void* object, Tensor*);  // May be null.
};

}  // namespace plait::dlpack
