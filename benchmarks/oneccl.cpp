// oneCCL's all-reduce for ctypes. Its makers publish no Python binding for the CPU.

#include <algorithm>
#include <cstddef>
#include <oneapi/ccl.hpp>
#include <optional>

namespace {
ccl::shared_ptr_class<ccl::kvs> store;
std::optional<ccl::communicator> world;
}  // namespace

extern "C" {

size_t oneccl_address_bytes() { return ccl::kvs::address_max_size; }

// Rank 0 makes the store, and the caller broadcasts its address.
void oneccl_make_store(char* address) {
  ccl::init();
  store = ccl::create_main_kvs();
  std::ranges::copy(store->get_address(), address);
}

void oneccl_connect(int rank, int size, const char* address) {
  if (!store) {
    ccl::init();
    ccl::kvs::address_type copy;
    std::copy_n(address, copy.size(), copy.begin());
    store = ccl::create_kvs(copy);
  }
  world = ccl::create_communicator(size, rank, store);
}

void oneccl_all_reduce(float* x, size_t count) {
  ccl::allreduce(x, x, count, ccl::reduction::sum, *world).wait();
}

void oneccl_close() {
  world.reset();
  store.reset();
}
}
