#include "engine/call.h"

#include <algorithm>
#include <cstdio>

namespace plait {

namespace {

using enum DataType;

constexpr ElementType kElementTypes[] = {
    {"bool", boolean, 1},
    {"int8", int8, 1},
    {"int16", int16, 2},
    {"int32", int32, 4},
    {"int64", int64, 8},
    {"uint8", uint8, 1},
    {"uint16", uint16, 2},
    {"uint32", uint32, 4},
    {"uint64", uint64, 8},
    {"float8_e4m3fn", float8_e4m3fn, 1},
    {"float8_e4m3fnuz", float8_e4m3fnuz, 1},
    {"float8_e5m2", float8_e5m2, 1},
    {"float8_e5m2fnuz", float8_e5m2fnuz, 1},
    {"bfloat16", bfloat16, 2},
    {"float16", float16, 2},
    {"float32", float32, 4},
    {"float64", float64, 8},
    {"longdouble", longdouble, sizeof(long double)},
    {"complex32", complex32, 4},
    {"complex64", complex64, 8},
    {"complex128", complex128, 16},
    {"clongdouble", clongdouble, 2 * sizeof(long double)},
};

constexpr bool in_order() {
  std::size_t index = 0;
  for (const ElementType& type : kElementTypes) {
    if (type.arithmetic != static_cast<DataType>(index++)) return false;
  }
  return static_cast<DataType>(index) == opaque;
}
static_assert(in_order());

std::string short_hex(std::uint64_t digest) {
  char text[8];
  std::snprintf(text, sizeof text, "#%06x", static_cast<unsigned>(digest >> 40));
  return text;
}

}  // namespace

const ElementType& element_type(DataType type) { return kElementTypes[static_cast<int>(type)]; }

std::string describe(const Call& call) {
  std::string text = call.name->text;
  if (!call.plan) return text + "(...), refused for a bad argument\t";
  if (call.type) {
    text += std::string("(") + call.type->name.text + "[";
    for (int axis = 0; axis < std::min<int>(call.axes, Call::kShownAxes); ++axis) {
      if (axis) text += ", ";
      text += call.shape[axis] < 0 ? "*" : std::to_string(call.shape[axis]);
    }
    text += call.axes > Call::kShownAxes ? ", ...]" : "]";
    if (call.op >= 0) text += std::string(", ") + kOperatorNames[call.op];
    if (call.root >= 0) text += ", root " + std::to_string(call.root);
    if (call.counts) text += ", counts " + short_hex(call.counts);
    if (const int precision = static_cast<int>(call.plan->precision)) {
      text += std::string(", ") + kPrecisionNames[precision];
    }
    text += ")";
  }
  if (call.follows_gpu) text += ", after the calls on a GPU " + short_hex(call.counts);
  return text + "\t" + call.plan->name + " " + short_hex(call.digest);
}

}  // namespace plait
