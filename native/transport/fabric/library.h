// libfabric, loaded at run time. Its other functions are inline calls through its objects.
#pragma once

#include <rdma/fabric.h>
#include <rdma/fi_errno.h>

#include <memory>

namespace plait {

struct Libfabric {
  decltype(&fi_version) version;
  decltype(&fi_getinfo) getinfo;
  decltype(&fi_dupinfo) dupinfo;
  decltype(&fi_freeinfo) freeinfo;
  decltype(&fi_fabric) fabric;
  decltype(&fi_strerror) strerror;
};

// Loads it on the first call, for good: providers leave hooks and destructors behind.
const Libfabric& libfabric();

// Throws if a function of libfabric has returned an error.
void check_fabric(long result, const char* action);

// Connected endpoints on the same device and address as an offer. Throws if there are none.
std::shared_ptr<fi_info> find_connected(const fi_info& offer, std::size_t queue_length);

std::shared_ptr<fi_info> with_destination(const fi_info&, const void* address, std::size_t bytes);

}  // namespace plait
