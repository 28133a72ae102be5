// Takes the place of library.cpp and port.cpp in a build without libfabric's headers.

#include <stdexcept>

#include "transport/fabric/port.h"

namespace plait {

namespace {

constexpr char kReason[] = "Plait was built without libfabric's headers";

}  // namespace

std::vector<Offer> find_offers(std::size_t) { throw std::runtime_error(kReason); }

std::unique_ptr<FabricPort> open_port(const Offer&, int, std::size_t) {
  throw std::runtime_error(kReason);
}

}  // namespace plait
