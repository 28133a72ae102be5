// Takes in an array of any library by the cheapest door that it has, without copying.
#pragma once

#include "bindings/arrays/shape.h"
#include "bindings/python.h"
#include "engine/array.h"
#include "engine/call.h"

namespace plait {

struct View {
  View() {}  // Leaves the shape uninitialised, even in a vector.

  // Describes `object` here and in `array`. `role` is the argument's name, for errors.
  void open(nb::handle object, const char* role, Array& array);

  // Takes on another's description, to stand for a list in which that is this rank's array.
  void assign(const View& other) {
    object = other.object;
    type = other.type;
    gpu = other.gpu;
    is_tensor = other.is_tensor;
    shape.assign(other.shape.axes());
  }

  // For a call that outlasts its statement: an array can be given other memory, and drop this.
  void hold_memory();
  void release_memory();

  // What the caller did to a tensor between those two, from harmless to worst.
  enum class Change {
    none,
    replaced,  // It is written, and has other storage now, so it misses the result.
    resized,   // Its storage freed the memory that the call was reading or writing.
  };
  Change change();

  nb::object object;
  nb::object keeper;  // Whatever else keeps the memory alive.
  const ElementType* type = nullptr;
  bool writable = false, hides_fields = false, is_tensor = false;
  bool is_written = false;
  int gpu = -1;  // The number of the GPU that has the memory. The engine must not touch that.
  Shape shape;

 private:
  std::uintptr_t storage_address_ = 0;  // While the memory is held.
  std::uintptr_t tensor_address_ = 0;   // Likewise, if it is written.
  Change change_ = Change::none;
};

bool is_scalar(nb::handle);

// The one Name with this text.
const Name& intern(const std::string& text);

// For a text of which a program can make ever more. Null once there are many.
const Name* intern_if_room(const std::string& text);

}  // namespace plait
