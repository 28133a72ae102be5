// Low precision on the wire: the arithmetic of a step that reads or makes quantized chunks.
//
// A quantized chunk of n elements holds their n codes, and then a scale for each scale block: 32
// consecutive elements, or the fewer that are left at the end.
#pragma once

#include "kernels/reduce.h"

namespace plait {

// Adds the sources from left to right in float32, and divides. With a quantized target, it
// quantizes the result into that, and a plain target gets that dequantized. Without one,
// the plain target gets the result, rounded once.
//
// Pointers need no alignment. The plain target may be exactly one of the plain sources; no other
// overlap occurs.
struct Conversion {
  const std::byte* const* sources;   // At least one.
  const std::uint8_t* is_quantized;  // For each source.
  std::size_t source_count;
  std::byte* quantized_target;  // One of these two may be null.
  std::byte* plain_target;
  std::size_t elements;
  std::uint32_t divisor;
};

// For one type of data in one precision.
struct Codec {
  void (*convert)(const Conversion&);
  std::size_t plain_bytes, code_bytes;  // Of an element.
  std::size_t scale_bytes;              // Of a scale block.
};

// For the best instruction set of this CPU. Null for `exact`, and unless the type is float32,
// bfloat16 or float16.
const Codec* find_codec(DataType, Precision);

// The same arithmetic, with codes that are twice as long as an element and have float32's range,
// for partial sums that must not overflow: float32 for float16, and bfloat16 for float8. Null for
// other types.
const Codec* find_widening_codec(DataType);

}  // namespace plait
