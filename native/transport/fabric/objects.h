// libfabric's objects, as both kinds of port use them.
#pragma once

#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <sys/mman.h>

#include <optional>

#include "system/process.h"
#include "transport/fabric/library.h"
#include "transport/fabric/port.h"

namespace plait {

struct Close {
  void operator()(auto* object) const { fi_close(&object->fid); }
};

template <typename Object>
using Owned = std::unique_ptr<Object, Close>;

// `open` is given the place for the new object.
template <typename Object>
Owned<Object> make(const char* action, auto open) {
  Object* object = nullptr;
  check_fabric(open(&object), action);
  return Owned<Object>(object);
}

struct Unmap {
  std::size_t bytes;
  void operator()(std::byte* pages) const { munmap(pages, bytes); }
};

using Pages = std::unique_ptr<std::byte, Unmap>;

inline Pages map_pages(std::size_t bytes) {
  void* pages = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (pages == MAP_FAILED) throw_errno("map a buffer for libfabric");
  return {static_cast<std::byte*>(pages), Unmap{bytes}};
}

// An open device, and a queue for the completions of its endpoints.
class Domain {
 public:
  Domain(fi_info& info, std::size_t max_completions) {
    fabric_ = make<fid_fabric>("open the fabric", [&](auto place) {
      return libfabric().fabric(info.fabric_attr, place, nullptr);
    });
    domain_ = make<fid_domain>("open the device", [&](auto place) {
      return fi_domain(fabric_.get(), &info, place, nullptr);
    });
    open_queue(max_completions);
  }

  fid_fabric* fabric() const { return fabric_.get(); }
  fid_domain* get() const { return domain_.get(); }
  int descriptor() const { return descriptor_; }

  void bind_queue(fid_ep* endpoint) const {
    check_fabric(fi_ep_bind(endpoint, &queue_->fid, FI_TRANSMIT | FI_RECV), "bind a queue");
  }

  // Calls `complete(context, length)` for a few operations that have ended. One that has failed has
  // no length, and its context may be the provider's own.
  void read_completions(auto complete) {
    fi_cq_msg_entry entries[16];
    const ssize_t count = fi_cq_read(queue_.get(), entries, std::size(entries));
    if (count == -FI_EAVAIL) {
      // A newer library may fill in a longer structure than these headers know.
      struct {
        fi_cq_err_entry entry;
        std::byte room[64];
      } error{};
      if (fi_cq_readerr(queue_.get(), &error.entry, 0) != 1) return;
      complete(error.entry.op_context, std::optional<std::size_t>());
    } else if (count != -FI_EAGAIN && count != -FI_EINTR) {
      check_fabric(count, "read completions");
    }
    for (ssize_t i = 0; i < count; ++i) {
      complete(entries[i].op_context, std::optional(entries[i].len));
    }
  }

  FabricPort::Sleep prepare_sleep() {
    using enum FabricPort::Sleep;
    if (descriptor_ < 0) return briefly;
    fid* queue = &queue_->fid;
    const int result = fi_trywait(fabric_.get(), &queue, 1);
    return !result ? on_descriptor : result == -FI_EAGAIN ? not_yet : briefly;
  }

 private:
  void open_queue(std::size_t size) {
    fi_cq_attr attributes{};
    attributes.size = size;
    attributes.format = FI_CQ_FORMAT_MSG;
    attributes.wait_obj = FI_WAIT_FD;
    const auto open = [&](fid_cq** place) {
      return fi_cq_open(domain_.get(), &attributes, place, nullptr);
    };
    if (fid_cq* queue = nullptr; open(&queue) == 0) {
      queue_.reset(queue);
      if (fi_control(&queue->fid, FI_GETWAIT, &descriptor_)) descriptor_ = -1;
    } else {
      attributes.wait_obj = FI_WAIT_NONE;
      queue_ = make<fid_cq>("open a completion queue", open);
    }
  }

  // These close from the last to the first.
  Owned<fid_fabric> fabric_;
  Owned<fid_domain> domain_;
  Owned<fid_cq> queue_;
  int descriptor_ = -1;  // The provider's, which closes it.
};

}  // namespace plait
