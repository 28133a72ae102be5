#include "transport/fabric/library.h"

#include <dlfcn.h>
#include <netdb.h>
#include <signal.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <new>
#include <stdexcept>
#include <utility>

#include "transport/fabric/port.h"

namespace plait {

namespace {

// From 1.18 on, EFA uses the device's RDMA reads without being told to.
constexpr std::uint32_t kOldestApi = FI_VERSION(1, 9), kNewestApi = FI_VERSION(1, 18);

// Libraries that come with some providers take over SIGINT, SIGTERM and SIGSEGV as they load.
class KeptSignals {
 public:
  KeptSignals() {
    for (int number = 1; number < kCount; ++number) sigaction(number, nullptr, &before_[number]);
  }

  ~KeptSignals() {
    for (int number = 1; number < kCount; ++number) {
      struct sigaction now{};
      sigaction(number, nullptr, &now);
      if (now.sa_handler != before_[number].sa_handler) {
        sigaction(number, &before_[number], nullptr);
      }
    }
  }

 private:
  static constexpr int kCount = 32;
  struct sigaction before_[kCount]{};
};

template <typename Function>
void look_up(void* library, const char* name, Function& function) {
  function = reinterpret_cast<Function>(dlsym(library, name));
  if (!function) throw std::runtime_error(std::string("libfabric has no ") + name);
}

Libfabric load() {
  void* library = dlopen("libfabric.so.1", RTLD_NOW | RTLD_LOCAL);
  if (!library) throw std::runtime_error(std::string("libfabric cannot be loaded: ") + dlerror());
  Libfabric functions;
  look_up(library, "fi_version", functions.version);
  look_up(library, "fi_getinfo", functions.getinfo);
  look_up(library, "fi_dupinfo", functions.dupinfo);
  look_up(library, "fi_freeinfo", functions.freeinfo);
  look_up(library, "fi_fabric", functions.fabric);
  look_up(library, "fi_strerror", functions.strerror);
  if (functions.version() < kOldestApi) throw std::runtime_error("libfabric is older than 1.9");
  return functions;
}

// Only the library knows how long its structures are, so only it may allocate them.
std::shared_ptr<fi_info> copy_of(const fi_info* info) {
  fi_info* copy = libfabric().dupinfo(info);
  if (!copy) throw std::bad_alloc();
  return {copy, libfabric().freeinfo};
}

// The library frees what its structures point to.
void* copy_for_library(const void* data, std::size_t bytes) {
  void* copy = std::calloc(bytes + 1, 1);  // So that a text is ended.
  if (!copy) throw std::bad_alloc();
  return std::memcpy(copy, data, bytes);
}

char* copy_for_library(std::string_view text) {
  return static_cast<char*>(copy_for_library(text.data(), text.size()));
}

std::uint32_t api_version() {
  return std::min<std::uint32_t>(
      {kNewestApi, libfabric().version(), FI_VERSION(FI_MAJOR_VERSION, FI_MINOR_VERSION)});
}

std::shared_ptr<fi_info> needs(fi_ep_type type) {
  std::shared_ptr<fi_info> hints = copy_of(nullptr);
  hints->caps = FI_MSG;
  hints->ep_attr->type = type;
  hints->tx_attr->op_flags = FI_TRANSMIT_COMPLETE;
  hints->domain_attr->threading = FI_THREAD_DOMAIN;
  hints->domain_attr->resource_mgmt = FI_RM_ENABLED;
  // EFA claims automatic progress without having it, so Plait relies on it nowhere.
  hints->domain_attr->data_progress = FI_PROGRESS_MANUAL;
  // The last two concern remote access only, which Plait never asks for.
  hints->domain_attr->mr_mode = FI_MR_LOCAL | FI_MR_ALLOCATED | FI_MR_PROV_KEY | FI_MR_VIRT_ADDR;
  return hints;
}

std::string host_of(const fi_info& info) {
  const bool is_ip = info.addr_format == FI_SOCKADDR || info.addr_format == FI_SOCKADDR_IN ||
                     info.addr_format == FI_SOCKADDR_IN6;
  char host[NI_MAXHOST];
  const auto* address = static_cast<const sockaddr*>(info.src_addr);
  if (!is_ip) return {};
  if (!address ||
      getnameinfo(address, info.src_addrlen, host, sizeof host, nullptr, 0, NI_NUMERICHOST)) {
    return "0.0.0.0";  // It might listen anywhere.
  }
  return host;
}

}  // namespace

const Libfabric& libfabric() {
  static const Libfabric functions = load();
  return functions;
}

void check_fabric(long result, const char* action) {
  if (result >= 0) return;
  throw std::runtime_error(std::string("libfabric cannot ") + action + ": " +
                           libfabric().strerror(-result));
}

std::vector<Offer> find_offers(std::size_t packet_bytes) {
  const KeptSignals signals;  // Providers start in the first `fi_getinfo`.
  const std::shared_ptr<fi_info> hints = needs(FI_EP_RDM);
  hints->mode = FI_CONTEXT | FI_CONTEXT2;
  hints->ep_attr->max_msg_size = packet_bytes;
  hints->domain_attr->mr_mode |= FI_MR_ENDPOINT;
  fi_info* first = nullptr;
  const int result = libfabric().getinfo(api_version(), nullptr, nullptr, 0, hints.get(), &first);
  if (result == -FI_ENODATA) return {};
  check_fabric(result, "list its providers");
  const std::shared_ptr<fi_info> list(first, libfabric().freeinfo);

  std::vector<Offer> offers;
  for (const fi_info* info = first; info; info = info->next) {
    // The hint is not enough: in libfabric 2.1 to 2.5, `efa-direct` answers it with its MTU.
    if (info->ep_attr->max_msg_size < packet_bytes) continue;
    const fi_link_attr* link = info->nic ? info->nic->link_attr : nullptr;
    const char* device = info->domain_attr->name;
    offers.push_back({info->fabric_attr->prov_name, device ? device : "", host_of(*info),
                      link ? static_cast<double>(link->speed) : 0, copy_of(info)});
  }
  return offers;
}

std::shared_ptr<fi_info> find_connected(const fi_info& offer, std::size_t queue_length) {
  if (!offer.src_addr) throw std::runtime_error("the provider has no address to listen on");
  const std::shared_ptr<fi_info> hints = needs(FI_EP_MSG);
  const std::string_view layers = offer.fabric_attr->prov_name;  // As in "verbs;ofi_rxm".
  hints->fabric_attr->prov_name = copy_for_library(layers.substr(0, layers.find(';')));
  hints->domain_attr->name = copy_for_library(offer.domain_attr->name);
  hints->addr_format = offer.addr_format;
  hints->src_addr = copy_for_library(offer.src_addr, hints->src_addrlen = offer.src_addrlen);
  hints->tx_attr->size = hints->rx_attr->size = queue_length;
  fi_info* first = nullptr;
  check_fabric(libfabric().getinfo(api_version(), nullptr, nullptr, 0, hints.get(), &first),
               "find connected endpoints");
  return {first, libfabric().freeinfo};
}

std::shared_ptr<fi_info> with_destination(const fi_info& info, const void* address,
                                          std::size_t bytes) {
  std::shared_ptr<fi_info> copy = copy_of(&info);
  std::free(std::exchange(copy->dest_addr, copy_for_library(address, bytes)));
  copy->dest_addrlen = bytes;
  return copy;
}

}  // namespace plait
