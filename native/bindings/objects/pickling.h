// Makes a parcel of an object, and an object of a parcel, with Python's `pickle`.
#pragma once

#include "bindings/objects/parcel.h"

namespace plait {

// `method` is the caller's name, for errors. The parcel's buffers are the object's own memory.
void pickle(const Callbacks&, const Name& method, nb::handle object, Parcel&);

// The object takes over the buffers' memory.
nb::object unpickle(const Callbacks&, const Parcel&);

// Finds all that these need, since a finaliser cannot import.
void set_up_pickling();

}  // namespace plait
