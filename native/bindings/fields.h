// Reads the attributes of a Python record, each as the type that its reader wants.
#pragma once

#include "bindings/python.h"

namespace plait {

struct Fields {
  struct Field {
    template <typename T>
    operator T() const {
      if constexpr (std::is_enum_v<T>) {
        return static_cast<T>(nb::cast<int>(nb::int_(value)));
      } else {
        return nb::cast<T>(value);
      }
    }
    nb::object value;
  };

  Field operator()(const char* name) const { return {record.attr(name)}; }

  nb::handle record;
};

}  // namespace plait
