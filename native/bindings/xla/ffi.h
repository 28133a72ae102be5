// The memory layout of XLA's foreign function interface, as far as a handler on the CPU needs it.
// With it the engine builds without JAX. A test compares it with the header that jaxlib installs.
#pragma once

#include <cstddef>
#include <cstdint>

namespace plait::xla {

inline constexpr int kMajorVersion = 0, kMinorVersion = 3;
inline constexpr int kMetadata = 1, kAborted = 10;

struct Error;
struct Future;

struct Extension {
  std::size_t size;
  int type;
  Extension* next;
};

// How most structures start.
struct Head {
  std::size_t size;
  Extension* extension = nullptr;
};

struct Version {
  Head head;
  int major, minor;
};

struct Metadata {
  std::size_t size;
  Version version;
  std::uint32_t traits;
};

struct MetadataRequest {
  Extension extension;
  Metadata* metadata;
};

struct Buffer {
  Head head;
  int type;
  std::byte* data;
};

struct Buffers {
  Head head;
  std::int64_t count;
  int* kinds;
  Buffer** items;
};

struct Scalar {
  int type;
  const void* value;
};

struct Attributes {
  Head head;
  std::int64_t count;
  int* kinds;
  void* names;
  Scalar** items;
};

struct NewError {
  Head head;
  const char* message;
  int code;
};

// For all three functions of a future. Only the one that fails it reads `error`.
struct FutureArguments {
  Head head;
  Future* future;
  Error* error;
};

struct Api {
  Head head;
  Version version;
  const void* internal;
  Error* (*create_error)(NewError*);
  void* unused[12];
  Error* (*create_future)(FutureArguments*);
  Error* (*fulfil_future)(FutureArguments*);
  Error* (*fail_future)(FutureArguments*);
};

struct CallFrame {
  Head head;
  const Api* api;
  void* context;
  int stage;
  Buffers operands, results;
  Attributes attributes;
  Future* future;  // Set by a handler that ends later.
};

}  // namespace plait::xla
