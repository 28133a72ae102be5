#include "transport/fabric/port.h"

#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <sys/mman.h>

#include <algorithm>
#include <deque>
#include <stdexcept>

#include "system/process.h"
#include "transport/fabric/library.h"

namespace plait {

namespace {

static_assert(offsetof(Packet, context) == 0 && sizeof(Packet::context) >= sizeof(fi_context2));

// Receives are posted for this many bytes, but there are 16 to 64 of them.
constexpr std::size_t kPostedBytes = 4 << 20;
constexpr std::size_t kMaxSends = 1024;
constexpr std::size_t kBatch = 16;  // Completions read at once.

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

struct Slot {
  Packet packet;
  std::unique_ptr<std::byte, Unmap> pages;
  Owned<fid_mr> region;
};

class LibfabricPort final : public FabricPort {
 public:
  LibfabricPort(const Offer& offer, int ranks, std::size_t packet_bytes)
      : info_(offer.info),
        packet_bytes_(packet_bytes),
        max_sends_(std::min(kMaxSends, info_->tx_attr->size)),
        max_receives_(std::min(std::clamp<std::size_t>(kPostedBytes / packet_bytes, 16, 64),
                               info_->rx_attr->size)) {
    fabric_ = make<fid_fabric>("open the fabric", [&](auto place) {
      return libfabric().fabric(info_->fabric_attr, place, nullptr);
    });
    domain_ = make<fid_domain>("open the device", [&](auto place) {
      return fi_domain(fabric_.get(), info_.get(), place, nullptr);
    });
    open_queue();
    fi_av_attr table{};
    table.type = info_->domain_attr->av_type;
    table.count = ranks;
    addresses_ = make<fid_av>("open an address vector", [&](auto place) {
      return fi_av_open(domain_.get(), &table, place, nullptr);
    });
    endpoint_ = make<fid_ep>("open an endpoint", [&](auto place) {
      return fi_endpoint(domain_.get(), info_.get(), place, nullptr);
    });
    check_fabric(fi_ep_bind(endpoint_.get(), &addresses_->fid, 0), "bind an address vector");
    check_fabric(fi_ep_bind(endpoint_.get(), &queue_->fid, FI_TRANSMIT | FI_RECV), "bind a queue");
    check_fabric(fi_enable(endpoint_.get()), "enable an endpoint");
    post_receives();
  }

  // Closing the endpoint ends its operations, so it goes before their memory. Some providers with
  // FI_MR_ENDPOINT refuse that while regions are bound to it.
  ~LibfabricPort() override {
    fid_ep* endpoint = endpoint_.release();
    if (fi_close(&endpoint->fid) != -FI_EBUSY) return;
    for (Slot& slot : slots_) slot.region.reset();
    fi_close(&endpoint->fid);
  }

  std::string name() const override {
    std::string name(kLongestName, '\0');
    std::size_t length = name.size();
    check_fabric(fi_getname(&endpoint_->fid, name.data(), &length), "name an endpoint");
    name.resize(length);
    return name;
  }

  std::uint64_t resolve(const std::string& name) override {
    // The provider decides how much of it to read.
    const std::string padded = name + std::string(kLongestName, '\0');
    fi_addr_t address = FI_ADDR_NOTAVAIL;
    const int count = fi_av_insert(addresses_.get(), padded.data(), 1, &address, 0, nullptr);
    check_fabric(count ? count : -FI_EADDRNOTAVAIL, "use the peer's address");
    return address;
  }

  std::size_t packet_bytes() const override { return packet_bytes_; }

  Packet& take() override { return take_spare(true); }

  void give_back(Packet& packet) override { spare_[packet.for_sending].push_back(&packet); }

  Verdict send(Packet& packet, std::uint64_t address) override {
    if (sends_ == max_sends_) return Verdict::busy;
    const ssize_t result =
        fi_send(endpoint_.get(), packet.data, packet.length, packet.descriptor, address, &packet);
    if (result) return result == -FI_EAGAIN ? Verdict::busy : Verdict::refused;
    packet.posted = true;
    ++sends_;
    return Verdict::accepted;
  }

  std::span<const Completion> progress() override {
    completions_.clear();
    fi_cq_msg_entry entries[kBatch];
    const ssize_t count = fi_cq_read(queue_.get(), entries, kBatch);
    if (count == -FI_EAVAIL) {
      read_error();
    } else if (count != -FI_EAGAIN && count != -FI_EINTR) {
      check_fabric(count, "read completions");
    }
    for (ssize_t i = 0; i < count; ++i) {
      complete(*static_cast<Packet*>(entries[i].op_context), entries[i].len, false);
    }
    post_receives();
    return completions_;
  }

  Sleep prepare_sleep() override {
    if (descriptor_ < 0 || receives_ < max_receives_) return Sleep::briefly;
    fid* queue = &queue_->fid;
    const int result = fi_trywait(fabric_.get(), &queue, 1);
    return !result ? Sleep::on_descriptor : result == -FI_EAGAIN ? Sleep::not_yet : Sleep::briefly;
  }

  int descriptor() const override { return descriptor_; }

 private:
  static constexpr std::size_t kLongestName = 256;

  void open_queue() {
    fi_cq_attr attributes{};
    attributes.size = max_sends_ + max_receives_;  // So it cannot overrun.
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

  Packet& take_spare(bool for_sending) {
    std::vector<Packet*>& spare = spare_[for_sending];
    if (spare.empty()) return add_slot(for_sending);
    Packet* packet = spare.back();
    spare.pop_back();
    return *packet;
  }

  // Whole pages that no child inherits: after a copy on write, the device would fill the wrong
  // ones.
  Packet& add_slot(bool for_sending) {
    void* pages =
        mmap(nullptr, packet_bytes_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (pages == MAP_FAILED) throw_errno("map a buffer for libfabric");
    Slot slot{{}, {static_cast<std::byte*>(pages), Unmap{packet_bytes_}}, {}};
    slot.packet.data = slot.pages.get();
    slot.packet.for_sending = for_sending;
    madvise(pages, packet_bytes_, MADV_DONTFORK);
    if (info_->domain_attr->mr_mode & FI_MR_LOCAL) {
      // rxm and EFA add remote read to FI_SEND, so what a rank has received is kept apart.
      slot.region = enrol(pages, for_sending ? FI_SEND : FI_RECV);
      slot.packet.descriptor = fi_mr_desc(slot.region.get());
    }
    return slots_.emplace_back(std::move(slot)).packet;
  }

  Owned<fid_mr> enrol(void* pages, std::uint64_t access) {
    const int mode = info_->domain_attr->mr_mode;
    if (mode & FI_MR_ALLOCATED) std::fill_n(static_cast<char*>(pages), packet_bytes_, 0);
    const std::uint64_t key = slots_.size() + 1;  // Unique, where the provider does not choose it.
    Owned<fid_mr> region = make<fid_mr>("register memory (see `ulimit -l`)", [&](auto place) {
      return fi_mr_reg(domain_.get(), pages, packet_bytes_, access, 0, key, 0, place, nullptr);
    });
    if (mode & FI_MR_ENDPOINT) {
      check_fabric(fi_mr_bind(region.get(), &endpoint_->fid, 0), "bind registered memory");
      check_fabric(fi_mr_enable(region.get()), "enable registered memory");
    }
    return region;
  }

  void post_receives() {
    for (; receives_ < max_receives_; ++receives_) {
      Packet& packet = take_spare(false);
      const ssize_t result = fi_recv(endpoint_.get(), packet.data, packet_bytes_, packet.descriptor,
                                     FI_ADDR_UNSPEC, &packet);
      if (result == -FI_EAGAIN) return give_back(packet);
      check_fabric(result, "post a receive");
      packet.posted = true;
    }
  }

  // A provider also reports errors of its own operations, whose context is no packet.
  void read_error() {
    // A newer library may fill in a longer structure than these headers know.
    struct {
      fi_cq_err_entry entry;
      std::byte room[64];
    } error{};
    if (fi_cq_readerr(queue_.get(), &error.entry, 0) != 1) return;
    for (Slot& slot : slots_) {
      if (&slot.packet == error.entry.op_context) complete(slot.packet, 0, true);
    }
  }

  void complete(Packet& packet, std::size_t length, bool failed) {
    if (!std::exchange(packet.posted, false)) return;
    if (packet.for_sending) {
      --sends_;
      completions_.push_back({&packet, true, failed});
    } else {
      --receives_;
      // It was too long, and so a stranger's, or else its sender learns of the failure too.
      if (failed) return give_back(packet);
      packet.length = length;
      completions_.push_back({&packet, false, false});
    }
  }

  const std::shared_ptr<fi_info> info_;
  const std::size_t packet_bytes_, max_sends_, max_receives_;
  // These close from the last to the first.
  Owned<fid_fabric> fabric_;
  Owned<fid_domain> domain_;
  Owned<fid_cq> queue_;
  Owned<fid_av> addresses_;
  std::deque<Slot> slots_;
  Owned<fid_ep> endpoint_;

  int descriptor_ = -1;  // The provider's, which closes it.
  std::size_t sends_ = 0, receives_ = 0;
  std::vector<Packet*>
      spare_[2];  // By `for_sending`. The last is the likeliest to be in the cache.
  std::vector<Completion> completions_;
};

}  // namespace

std::unique_ptr<FabricPort> open_port(const Offer& offer, int ranks, std::size_t packet_bytes) {
  return std::make_unique<LibfabricPort>(offer, ranks, packet_bytes);
}

}  // namespace plait
