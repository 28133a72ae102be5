#include "transport/fabric/port.h"

#include <rdma/fi_cm.h>
#include <sys/mman.h>

#include <algorithm>
#include <deque>
#include <stdexcept>

#include "transport/fabric/objects.h"

namespace plait {

namespace {

static_assert(offsetof(Packet, context) == 0 && sizeof(Packet::context) >= sizeof(fi_context2));

// Receives are posted for this many bytes, but there are 16 to 64 of them.
constexpr std::size_t kPostedBytes = 4 << 20;
constexpr std::size_t kMaxSends = 1024;

struct Slot {
  Packet packet;
  Pages pages;
  Owned<fid_mr> region;
};

class LibfabricPort final : public FabricPort {
 public:
  LibfabricPort(const Offer& offer, int ranks, std::size_t packet_bytes)
      : info_(offer.info),
        packet_bytes_(packet_bytes),
        max_sends_(std::min(kMaxSends, info_->tx_attr->size)),
        max_receives_(std::min(std::clamp<std::size_t>(kPostedBytes / packet_bytes, 16, 64),
                               info_->rx_attr->size)),
        domain_(*info_, max_sends_ + max_receives_) {  // So its queue cannot overrun.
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
    domain_.bind_queue(endpoint_.get());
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
    domain_.read_completions([&](void* context, std::optional<std::size_t> length) {
      if (length) return complete(*static_cast<Packet*>(context), *length, false);
      for (Slot& slot : slots_) {
        if (&slot.packet == context) complete(slot.packet, 0, true);
      }
    });
    post_receives();
    return completions_;
  }

  Sleep prepare_sleep() override {
    return receives_ < max_receives_ ? Sleep::briefly : domain_.prepare_sleep();
  }

  int descriptor() const override { return domain_.descriptor(); }

 private:
  static constexpr std::size_t kLongestName = 256;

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
    Slot slot{{}, map_pages(packet_bytes_), {}};
    std::byte* pages = slot.packet.data = slot.pages.get();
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
  Domain domain_;
  Owned<fid_av> addresses_;
  std::deque<Slot> slots_;
  Owned<fid_ep> endpoint_;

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
