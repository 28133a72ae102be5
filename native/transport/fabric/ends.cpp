// The engine's view of a fabric's connections.

#include <cstring>

#include "transport/fabric/fabric.h"

namespace plait {

// Neither end `tracks_transit`: nothing marks the end of what a departed peer sent. All of it had
// reached this host before the peer left, and the watchdog allows time for the provider to pass it
// on.

class FabricSender final : public Sender {
 public:
  FabricSender(Fabric& fabric, const Route& route, Backlog& backlog)
      : Sender(route.peer, route.channel),
        fabric_(fabric),
        duplex_(fabric.flow_.open(route)),
        backlog_(backlog) {}

  bool ready(Protocol) override {
    std::lock_guard lock(fabric_.mutex_);
    if (!duplex_->has_room()) fabric_.drive();
    return duplex_->has_room();
  }

  std::byte* reserve(Protocol, std::size_t bytes) override {
    if (bytes > fabric_.longest_message_) throw std::logic_error("a message exceeds its packet");
    if (!next_) {
      std::lock_guard lock(fabric_.mutex_);
      fabric_.take_over();
      next_ = &fabric_.flow_.port().take();
    }
    return payload_of(*next_);
  }

  void post(Protocol protocol, const Header& header, const std::byte* payload, bool) override {
    std::byte* place = reserve(protocol, header.length);
    if (header.length && payload != place) std::memcpy(place, payload, header.length);
    std::lock_guard lock(fabric_.mutex_);
    fabric_.take_over();
    fabric_.stirred_ = true;
    fabric_.flow_.send(*duplex_, *std::exchange(next_, nullptr), header);
    if (unflushed_++ == 0) backlog_.push_back(this);
  }

  // A peer may take its last message and leave before the provider has acknowledged it. So, as in
  // shared memory, what was sent to a rank that has left counts as delivered.
  bool flush() override {
    std::lock_guard lock(fabric_.mutex_);
    if (duplex_->travelling) fabric_.drive();
    const std::uint32_t left = fabric_.flow_.peer(duplex_->peer).gone ? 0 : duplex_->travelling;
    return std::exchange(unflushed_, left) != left;
  }

  bool flushed() const override { return unflushed_ == 0; }

  void watch(std::vector<pollfd>& fds) const override { fabric_.watch(fds); }
  bool tracks_transit() const override { return false; }
  bool in_transit(std::optional<std::uint64_t>) const override { return !flushed(); }

  void stop() override {
    std::lock_guard lock(fabric_.mutex_);
    if (next_) fabric_.flow_.port().give_back(*std::exchange(next_, nullptr));
  }

  bool broken() const override {
    std::lock_guard lock(fabric_.mutex_);
    return fabric_.flow_.peer(duplex_->peer).broken;
  }

  bool is_cut(Duration span) const override {
    std::lock_guard lock(fabric_.mutex_);
    return fabric_.flow_.is_cut(duplex_->peer, span);
  }

 private:
  Fabric& fabric_;
  const std::shared_ptr<Duplex> duplex_;
  Backlog& backlog_;
  Packet* next_ = nullptr;
  // Only the progress engine changes this, so it is positive exactly while this is in the backlog.
  std::uint32_t unflushed_ = 0;
};

class FabricReceiver final : public Receiver {
 public:
  FabricReceiver(Fabric& fabric, const Route& route)
      : Receiver(route.peer, route.channel), fabric_(fabric), duplex_(fabric.flow_.open(route)) {}

  const Header* peek() override {
    if (!current_) {
      std::lock_guard lock(fabric_.mutex_);
      if (!duplex_->next()) fabric_.drive();
      current_ = duplex_->next();
    }
    return current_ ? &envelope_of(*current_).header : nullptr;
  }

  const std::byte* payload() override { return payload_of(*current_); }

  void release() override {
    std::lock_guard lock(fabric_.mutex_);
    fabric_.take_over();
    current_ = nullptr;
    fabric_.flow_.release(*duplex_);
  }

  void watch(std::vector<pollfd>& fds) const override { fabric_.watch(fds); }
  bool tracks_transit() const override { return false; }

  bool broken() const override {
    std::lock_guard lock(fabric_.mutex_);
    return fabric_.flow_.peer(duplex_->peer).broken;
  }

  void stop() override { current_ = nullptr; }

  // The sender may be waiting for word of this end's releases.
  bool is_cut(Duration span) const override {
    std::lock_guard lock(fabric_.mutex_);
    return fabric_.flow_.is_cut(duplex_->peer, span);
  }

 private:
  Fabric& fabric_;
  const std::shared_ptr<Duplex> duplex_;
  Packet* current_ = nullptr;  // Nothing else touches it until it is released.
};

std::unique_ptr<Sender> Fabric::sender(const Route& route, Backlog& backlog) {
  std::lock_guard lock(mutex_);
  return std::make_unique<FabricSender>(*this, route, backlog);
}

std::unique_ptr<Receiver> Fabric::receiver(const Route& route) {
  std::lock_guard lock(mutex_);
  return std::make_unique<FabricReceiver>(*this, route);
}

}  // namespace plait
