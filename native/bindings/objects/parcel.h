// A pickled object as it travels: the pickle's stream, and long buffers that stay where they lie.
//
// A manifest goes first. It has the length of each of those parts, and between hosts a MAC of all.
#pragma once

#include <array>
#include <span>
#include <vector>

#include "bindings/communicator.h"

namespace plait {

struct Part {
  // What the receiver makes to hold it, which is what the unpickler is then given.
  enum class Kind : std::uint8_t { bytes, bytearray, ascii, storage, array };

  // For contiguous memory with the buffer protocol, or for a `str` of ASCII.
  static Part of(Kind, nb::handle source);

  void allocate(const Callbacks&);
  void adopt(Buffer filled, const Callbacks&);  // Only an array's memory needs no copy.
  void copy();                                  // From now on it has memory of its own.

  Kind kind = Kind::bytes;
  std::uint64_t bytes = 0;
  std::byte* data = nullptr;
  nb::object owner;
};

class Parcel {
 public:
  [[noreturn]] static void refuse();  // For lengths that cannot be right.

  // The stream is part 0, unless it travels with the manifest. Null for a part that it has not.
  Part* apart(std::size_t index);
  std::size_t parts() const { return 1 + buffers.size(); }
  bool is_whole() const { return is_inline && buffers.empty(); }

  // For a call that reads the parts after it has returned.
  void copy_mutable_parts();

  // `is_signed` tells whether the manifest has a MAC.
  std::size_t manifest_bytes(bool is_signed) const;

  // Writes the manifest, and the stream too if `is_inline`. Without room for the manifest, it
  // writes only the start, which gives its length.
  void write(std::span<std::byte>, bool is_signed) const;

  // The opposite. False if only the start was there. No part has memory until `allocate`.
  bool read(std::span<const std::byte>, bool is_signed);

  // For the parts without memory. An inline stream is copied from what `read` was given, which must
  // still be there. `filled` has the contents of the parts that travel apart, if they have come
  // already.
  void allocate(const Callbacks&, std::span<Buffer> filled = {});

  // `subject` is the numbers that tie the MAC to one call or message. A wrong MAC raises.
  void sign(const Callbacks&, nb::handle subject);
  void check(nb::handle self, int sender, nb::handle subject) const;

  Part stream;
  std::vector<Part> buffers;
  bool is_inline = false;

 private:
  nb::list signed_bytes() const;

  std::size_t unread_buffers_ = 0;  // Of a manifest whose start alone has been read.
  std::array<std::byte, 32> mac_;
};

}  // namespace plait
