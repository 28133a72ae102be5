#include "bindings/torch/signs.h"

#include <dlfcn.h>

namespace plait {

namespace {

// Tensor.is_neg() costs as much as the rest of a small call. The C++ function behind it is nearly
// free, and takes the handle with which a tensor's Python object begins. Neither fact is promised,
// so both are tried on samples first, and the method serves if they do not hold.
using Shortcut = bool (*)(const void* handle);

void* const* handle_of(nb::handle tensor) {
  return reinterpret_cast<void* const*>(tensor.ptr() + 1);
}

Shortcut find_shortcut() {
  void* library = dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD);
  void* symbol = library ? dlsym(library, "_ZN2at6native6is_negERKNS_6TensorE") : nullptr;
  if (!symbol) return nullptr;
  const auto shortcut = reinterpret_cast<Shortcut>(symbol);
  try {
    const nb::module_ torch = nb::module_::import_("torch");
    const nb::object plain = torch.attr("empty")(1, nb::arg("device") = "cpu");
    const nb::object negated = torch.attr("_neg_view")(plain);
    for (const nb::object& sample : {plain, negated}) {
      if (*handle_of(sample) != PyLong_AsVoidPtr(sample.attr("_cdata").ptr())) return nullptr;
      if (shortcut(handle_of(sample)) != sample.is(negated)) return nullptr;
    }
  } catch (nb::python_error& error) {
    if (!error.matches(PyExc_Exception)) throw;
    return nullptr;
  }
  return shortcut;
}

}  // namespace

bool is_negated(nb::handle tensor) {
  // Not a static's initialiser: the search may let go of the GIL, and must then hold no lock.
  static bool searched = false;
  static Shortcut shortcut = nullptr;
  if (!std::exchange(searched, true)) shortcut = find_shortcut();
  return shortcut ? shortcut(handle_of(tensor)) : tensor.attr("is_neg")().is(Py_True);
}

bool is_conjugated(nb::handle tensor) { return tensor.attr("is_conj")().is(Py_True); }

}  // namespace plait
