// Takes the place of the files that call libfabric, in a build without libfabric's headers.

#include <stdexcept>

#include "transport/fabric/bulk_port.h"

namespace plait {

namespace {

constexpr char kReason[] = "Plait was built without libfabric's headers";

}  // namespace

std::vector<Offer> find_offers(std::size_t) { throw std::runtime_error(kReason); }

std::unique_ptr<FabricPort> open_port(const Offer&, int, std::size_t) {
  throw std::runtime_error(kReason);
}

std::unique_ptr<BulkPort> open_bulk_port(const Offer&) { throw std::runtime_error(kReason); }

}  // namespace plait
