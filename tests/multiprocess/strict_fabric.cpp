// A libfabric.so.1 that passes everything on to the real one, but is as demanding as the manual
// lets a provider be: memory must be registered, bound and enabled, contexts are written to, there
// is no wait object, sends are refused now and then, and they leave late and out of order.
//
// It can also offer the real provider under other names, and have those providers' faults.
//
// It serves one endpoint for packets. Of bulk connections, it records the memory that they use. It
// aborts at the first call that breaks a rule.

#include <dlfcn.h>
#include <pthread.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

namespace {

constexpr int kModes = FI_MR_LOCAL | FI_MR_ENDPOINT | FI_MR_ALLOCATED;

struct Region {
  const char* start;
  std::size_t bytes;
  std::uint64_t access;
  bool bound = false, enabled = false;
};

struct Send {
  const void* data;
  std::size_t bytes;
  void* descriptor;
  fi_addr_t address;
  void* context;
};

struct Role {
  std::string provider, fabric;
  std::size_t max_msg_size;
  bool has_ip;
};

std::vector<Role> roles;
fi_info* actor;  // The real offer behind them.
Role opened;
bool efa_fork_safe, mr_cache;  // Like libfabric, it reads its settings once.

std::map<void*, Region> regions;  // By descriptor.
std::vector<Send> held;
fid_ep* endpoint;
std::atomic<int> send_result, region_count;
std::atomic<std::size_t> longest_delivered = SIZE_MAX, queue_length = SIZE_MAX;
std::atomic<int> max_regions = INT32_MAX;
unsigned sends;
std::atomic<unsigned> lost_sends;

void require(bool kept, const char* rule) {
  if (kept) return;
  std::fprintf(stderr, "strict libfabric: %s\n", rule);
  std::abort();
}

template <typename Function>
Function* real(const char* name) {
  static void* library = dlopen(REAL_LIBRARY, RTLD_NOW | RTLD_LOCAL | RTLD_DEEPBIND);
  return reinterpret_cast<Function*>(dlsym(library, name));
}

struct Bulk;  // For the tables of connected endpoints, which are another provider's.

template <typename Table, typename User = void>
Table original;

// Points an object at a copy of its table of functions, which the caller may change.
template <typename User = void, typename Table>
Table& patch(Table*& table) {
  static Table copy;
  copy = original<Table, User> = *table;
  return *(table = &copy);
}

Region& region_of(fid* region) { return regions.at(fi_mr_desc(reinterpret_cast<fid_mr*>(region))); }

void check_operation(const void* data, std::size_t bytes, void* descriptor, void* context,
                     std::uint64_t access) {
  const auto found = regions.find(descriptor);
  require(found != regions.end() && found->second.enabled, "the descriptor is not an enabled one");
  require(found->second.access & access, "the region is not registered for this operation");
  const auto* start = static_cast<const char*>(data);
  require(
      start >= found->second.start && start + bytes <= found->second.start + found->second.bytes,
      "the buffer is outside its region");
  std::memset(context, 0xa5, sizeof(fi_context2));
}

ssize_t send(fid_ep*, const void* data, std::size_t bytes, void* descriptor, fi_addr_t address,
             void* context) {
  check_operation(data, bytes, descriptor, context, FI_SEND);
  if (send_result) return send_result;
  if (opened.max_msg_size && bytes > opened.max_msg_size) return -FI_EMSGSIZE;
  if (++sends % 5 == 0 || lost_sends >= queue_length) return -FI_EAGAIN;
  if (bytes > longest_delivered) {
    ++lost_sends;
  } else {
    held.push_back({data, bytes, descriptor, address, context});
  }
  return 0;
}

ssize_t receive(fid_ep* self, void* data, std::size_t bytes, void* descriptor, fi_addr_t address,
                void* context) {
  check_operation(data, bytes, descriptor, context, FI_RECV);
  return original<fi_ops_msg>.recv(self, data, bytes, descriptor, address, context);
}

ssize_t read_queue(fid_cq* queue, void* entries, std::size_t count) {
  for (std::size_t i = held.size(); i--;) {
    const auto [data, bytes, descriptor, address, context] = held[i];
    if (original<fi_ops_msg>.send(endpoint, data, bytes, descriptor, address, context)) continue;
    held.erase(held.begin() + i);
  }
  return original<fi_ops_cq>.read(queue, entries, count);
}

int open_queue(fid_domain* domain, fi_cq_attr* attributes, fid_cq** queue, void* context) {
  if (attributes->wait_obj != FI_WAIT_NONE) return -FI_ENOSYS;
  const int result = original<fi_ops_domain>.cq_open(domain, attributes, queue, context);
  if (!result) patch((*queue)->ops).read = read_queue;
  return result;
}

int open_endpoint(fid_domain* domain, fi_info* info, fid_ep** place, void* context) {
  if (opened.max_msg_size) info = actor;
  const int result = original<fi_ops_domain>.endpoint(domain, info, place, context);
  if (result) return result;
  endpoint = *place;
  fi_ops_msg& table = patch(endpoint->msg);
  table.send = send;
  table.recv = receive;
  return 0;
}

int register_memory(fid* domain, const void* data, std::size_t bytes, std::uint64_t access,
                    std::uint64_t offset, std::uint64_t key, std::uint64_t flags, fid_mr** region,
                    void* context) {
  // rxm and EFA add FI_REMOTE_READ to FI_SEND, and the cache of verbs adds everything to anything.
  require(access == FI_SEND || access == FI_RECV, "the memory is open to more than it needs");
  require(opened.provider != "verbs;ofi_rxm" || !mr_cache, "the memory is open to remote writes");
  if (region_count >= max_regions) return -FI_ENOMEM;
  const int result =
      original<fi_ops_mr>.reg(domain, data, bytes, access, offset, key, flags, region, context);
  if (result) return result;
  regions[fi_mr_desc(*region)] = {static_cast<const char*>(data), bytes, access};
  ++region_count;
  fi_ops& table = patch((*region)->fid.ops);
  table.bind = [](fid* self, fid* other, std::uint64_t) {
    region_of(self).bound = other == &endpoint->fid;
    return 0;
  };
  table.control = [](fid* self, int command, void*) {
    region_of(self).enabled = command == FI_ENABLE && region_of(self).bound;
    return 0;
  };
  table.close = [](fid* self) {
    --region_count;
    return original<fi_ops>.close(self);
  };
  return 0;
}

int open_domain(fid_fabric* fabric, fi_info* info, fid_domain** domain, void* context) {
  if (opened.max_msg_size) info = actor;
  if (opened.provider == "efa" && !efa_fork_safe) {
    pthread_atfork([] { require(false, "a fork without FI_EFA_FORK_SAFE"); }, nullptr, nullptr);
  }
  const int result = original<fi_ops_fabric>.domain(fabric, info, domain, context);
  if (result) return result;
  fi_ops_domain& table = patch((*domain)->ops);
  table.cq_open = open_queue;
  table.endpoint = open_endpoint;
  patch((*domain)->mr).reg = register_memory;
  return 0;
}

std::mutex bulk_mutex;                // For these three, which the tests read.
std::map<fid*, Region> bulk_regions;  // Those that are open.
std::vector<Region> bulk_transfers;
long bulk_registration_count;
std::atomic<bool> refuses_bulk_regions;
bool next_fabric_is_bulk;

void record_transfer(const void* data, std::size_t bytes, std::uint64_t access) {
  const auto* start = static_cast<const char*>(data);
  const auto holds_it = [&](const auto& each) {
    return start >= each.second.start && start + bytes <= each.second.start + each.second.bytes;
  };
  std::lock_guard lock(bulk_mutex);
  require(std::ranges::any_of(bulk_regions, holds_it), "a payload is in no open region");
  bulk_transfers.push_back({start, bytes, access});
}

int open_connection(fid_domain* domain, fi_info* info, fid_ep** place, void* context) {
  const int result = original<fi_ops_domain, Bulk>.endpoint(domain, info, place, context);
  if (result) return result;
  fi_ops_msg& table = patch<Bulk>((*place)->msg);
  table.send = [](fid_ep* self, const void* data, std::size_t bytes, auto... rest) {
    record_transfer(data, bytes, FI_SEND);
    return original<fi_ops_msg, Bulk>.send(self, data, bytes, rest...);
  };
  table.recv = [](fid_ep* self, void* data, std::size_t bytes, auto... rest) {
    record_transfer(data, bytes, FI_RECV);
    return original<fi_ops_msg, Bulk>.recv(self, data, bytes, rest...);
  };
  return 0;
}

int register_array(fid* domain, const void* data, std::size_t bytes, std::uint64_t access,
                   std::uint64_t offset, std::uint64_t key, std::uint64_t flags, fid_mr** region,
                   void* context) {
  require(access == (FI_SEND | FI_RECV), "an array is open to remote access");
  if (refuses_bulk_regions) return -FI_ENOMEM;
  const int result = original<fi_ops_mr, Bulk>.reg(domain, data, bytes, access, offset, key, flags,
                                                   region, context);
  if (result) return result;
  patch<Bulk>((*region)->fid.ops).close = [](fid* self) {
    std::lock_guard lock(bulk_mutex);
    bulk_regions.erase(self);
    return original<fi_ops, Bulk>.close(self);
  };
  std::lock_guard lock(bulk_mutex);
  bulk_regions[&(*region)->fid] = {static_cast<const char*>(data), bytes, access};
  ++bulk_registration_count;
  return 0;
}

int open_bulk_domain(fid_fabric* fabric, fi_info* info, fid_domain** domain, void* context) {
  const int result = original<fi_ops_fabric, Bulk>.domain(fabric, info, domain, context);
  if (result) return result;
  patch<Bulk>((*domain)->ops).endpoint = open_connection;
  patch<Bulk>((*domain)->mr).reg = register_array;
  return 0;
}

void read_settings() {
  const auto is = [](const char* name, const std::string& value) {
    return std::getenv(name) && std::getenv(name) == value;
  };
  efa_fork_safe = is("FI_EFA_FORK_SAFE", "1");
  mr_cache = !is("FI_MR_CACHE_MAX_COUNT", "0");
  require(!efa_fork_safe || !is("FI_EFA_USE_HUGE_PAGE", "1"), "huge pages with FI_EFA_FORK_SAFE");
}

// Puts an offer for each role before the real ones. Like `efa-direct`, they ignore the hints.
void offer_roles(fi_info** first) {
  const auto copy_of = real<decltype(fi_dupinfo)>("fi_dupinfo");
  for (fi_info* info = *first; info && !actor; info = info->next) {
    if (info->addr_format == FI_SOCKADDR_IN && info->domain_attr->name == std::string("lo")) {
      actor = copy_of(info);
    }
  }
  for (auto role = roles.rbegin(); role != roles.rend(); ++role) {
    fi_info* info = copy_of(actor);
    std::free(std::exchange(info->fabric_attr->prov_name, strdup(role->provider.c_str())));
    std::free(std::exchange(info->fabric_attr->name, strdup(role->fabric.c_str())));
    info->ep_attr->max_msg_size = role->max_msg_size;
    if (!role->has_ip) info->addr_format = FI_FORMAT_UNSPEC;
    info->next = std::exchange(*first, info);
  }
}

}  // namespace

extern "C" {

// For the tests: from now on, every send finds no route yet, or fails.
void stall_sends() { send_result = -FI_EAGAIN; }
void fail_sends() { send_result = -FI_EHOSTUNREACH; }
void resume_sends() { send_result = 0; }

// Longer sends are accepted, and never complete. They stay in the queue that all peers share.
void lose_sends_over(int bytes) { longest_delivered = bytes; }
int count_lost_sends() { return static_cast<int>(lost_sends); }
void limit_queue(int length) { queue_length = length; }

void limit_regions(int count) { max_regions = count; }

void refuse_bulk_regions() { refuses_bulk_regions = true; }

long bulk_registrations() {
  std::lock_guard lock(bulk_mutex);
  return bulk_registration_count;
}

long bulk_registered_bytes() {
  std::lock_guard lock(bulk_mutex);
  long total = 0;
  for (const auto& [_, region] : bulk_regions) total += region.bytes;
  return total;
}

// Since the last call, the bytes that were sent from this memory or received into it.
long bulk_bytes_within(const char* start, long bytes) {
  std::lock_guard lock(bulk_mutex);
  long total = 0;
  for (const Region& each : std::exchange(bulk_transfers, {})) {
    if (each.start >= start && each.start + each.bytes <= start + bytes) total += each.bytes;
  }
  return total;
}

void play(const char* provider, const char* fabric, int max_msg_size, int has_ip) {
  roles.push_back({provider, fabric, static_cast<std::size_t>(max_msg_size), has_ip != 0});
}

const char* opened_fabric() { return opened.fabric.c_str(); }
int open_regions() { return region_count; }

std::uint32_t fi_version() { return real<decltype(fi_version)>("fi_version")(); }
const char* fi_strerror(int error) { return real<decltype(fi_strerror)>("fi_strerror")(error); }
fi_info* fi_dupinfo(const fi_info* info) { return real<decltype(fi_dupinfo)>("fi_dupinfo")(info); }
void fi_freeinfo(fi_info* info) { real<decltype(fi_freeinfo)>("fi_freeinfo")(info); }

int fi_getinfo(std::uint32_t version, const char* node, const char* service, std::uint64_t flags,
               const fi_info* hints, fi_info** first) {
  if (hints->ep_attr->type == FI_EP_MSG) {
    const int result =
        real<decltype(fi_getinfo)>("fi_getinfo")(version, node, service, flags, hints, first);
    next_fabric_is_bulk = !result;
    return result;
  }
  require((hints->domain_attr->mr_mode & kModes) == kModes && hints->mode & FI_CONTEXT2,
          "the hints lack a mode");
  if (!actor) read_settings();
  const int result =
      real<decltype(fi_getinfo)>("fi_getinfo")(version, node, service, flags, hints, first);
  for (fi_info* info = result ? nullptr : *first; info; info = info->next) {
    info->domain_attr->mr_mode |= kModes;
    info->mode |= FI_CONTEXT2;
  }
  if (!result) offer_roles(first);
  return result;
}

int fi_fabric(fi_fabric_attr* attributes, fid_fabric** fabric, void* context) {
  if (std::exchange(next_fabric_is_bulk, false)) {
    const int result = real<decltype(fi_fabric)>("fi_fabric")(attributes, fabric, context);
    if (!result) patch<Bulk>((*fabric)->ops).domain = open_bulk_domain;
    return result;
  }
  for (const Role& role : roles) {
    if (role.fabric == attributes->name) opened = role;
  }
  if (opened.max_msg_size) attributes = actor->fabric_attr;
  const int result = real<decltype(fi_fabric)>("fi_fabric")(attributes, fabric, context);
  if (!result) patch((*fabric)->ops).domain = open_domain;
  return result;
}
}
