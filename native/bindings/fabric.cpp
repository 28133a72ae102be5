#include "bindings/fabric.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <cstring>

namespace plait {

namespace {

// Python lets go with `close`, so that a traceback cannot keep an endpoint open.
struct Share {
  Fabric& get() const {
    if (!fabric) raise(PyExc_ValueError, "the fabric is closed");
    return *fabric;
  }

  std::shared_ptr<Fabric> fabric;
};

void open(Share* self, const Offer& offer, int rank, int ranks, nb::bytes secret,
          std::size_t longest_message) {
  Key key;
  if (secret.size() != sizeof key) raise(PyExc_ValueError, "a key has 16 bytes");
  std::memcpy(key.data(), secret.c_str(), sizeof key);
  new (self) Share{Fabric::open(offer, rank, ranks, key, longest_message)};
}

}  // namespace

void define_fabric(nb::module_& module) {
  nb::class_<Offer>(module, "FabricOffer")
      .def_ro("provider", &Offer::provider)
      .def_ro("device", &Offer::device)
      .def_ro("host", &Offer::host)
      .def_ro("speed", &Offer::speed);
  // It keeps the GIL, so that no signal handler which Python sets meanwhile is taken for a
  // library's.
  module.def("fabric_offers", Fabric::offers);

  nb::class_<Share>(module, "Fabric")
      .def("__init__", open)
      .def(
          "open_bulk",
          [](Share& self, const Offer& offer, std::size_t min_payload, std::size_t max_registered) {
            self.get().open_bulk(offer, {min_payload, max_registered});
          })
      .def("name",
           [](Share& self) {
             const std::string name = self.get().name();
             return nb::bytes(name.data(), name.size());
           })
      .def("meet", [](Share& self, int peer,
                      nb::bytes name) { self.get().meet(peer, {name.c_str(), name.size()}); })
      .def("greet", [](Share& self, int peer) { self.get().send_hello(peer); })
      .def("has_heard", [](Share& self, int peer) { return self.get().has_heard(peer); })
      .def("forget", [](Share& self, int peer) { self.get().forget(peer); })
      .def("close", [](Share& self) { self.fabric.reset(); });
}

std::shared_ptr<Fabric> share_fabric(nb::handle object) {
  return object.is_none() ? nullptr : nb::cast<Share&>(object).fabric;
}

}  // namespace plait
