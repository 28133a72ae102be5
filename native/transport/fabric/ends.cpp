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
        backlog_(backlog) {
    has_own_memory = !fabric.bulk_;
  }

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
    fabric_.flow_.send(*duplex_, *std::exchange(next_, nullptr), header);
    note_sent();
  }

  // A call that fails closes the connection, and a receive that has not ended by then never does.
  bool tracks_stable() const override { return true; }

  void post_stable(Protocol protocol, const Header& header, const std::byte* payload) override {
    if (!request(header, payload)) post(protocol, header, payload, false);
  }

  void post_held(const Header& header, const std::byte* payload, std::size_t) override {
    post_stable(Protocol::simple, header, payload);
  }

  // A peer may take its last message and leave before the provider has acknowledged it. So, as in
  // shared memory, what was sent to a rank that has left counts as delivered.
  bool flush() override {
    std::lock_guard lock(fabric_.mutex_);
    Duplex::Outgoing& outgoing = duplex_->outgoing;
    if (duplex_->travelling || !outgoing.held.empty()) fabric_.drive();
    const bool is_gone = fabric_.flow_.peer(duplex_->peer).gone;
    if (is_gone) outgoing = {};
    if (!outgoing.held.empty()) fabric_.bulk_->advance_sends(fabric_.flow_, *duplex_);
    const std::uint32_t left = is_gone ? 0 : duplex_->travelling + outgoing.held.size();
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
    return fabric_.flow_.peer(duplex_->peer).broken || duplex_->outgoing.has_failed();
  }

  bool is_cut(Duration span) const override {
    std::lock_guard lock(fabric_.mutex_);
    return fabric_.flow_.is_cut(duplex_->peer, span);
  }

 private:
  bool request(const Header& header, const std::byte* payload) {
    if (!fabric_.bulk_) return false;
    std::lock_guard lock(fabric_.mutex_);
    fabric_.take_over();
    if (!fabric_.bulk_->request(fabric_.flow_, *duplex_, header, payload)) return false;
    note_sent();
    return true;
  }

  void note_sent() {
    fabric_.stirred_ = true;
    if (unflushed_++ == 0) backlog_.push_back(this);
  }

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
      : Receiver(route.peer, route.channel), fabric_(fabric), duplex_(fabric.flow_.open(route)) {
    has_own_memory = !fabric.bulk_;
  }

  void expect(const Header& header, std::byte* target) override {
    expected_ = header;
    target_ = target;
    unplaced_ = nullptr;
  }

  const Header* peek() override {
    if (!current_) look();
    return current_ ? &envelope_of(*current_).header : nullptr;
  }

  const Header* unplaced() const override { return unplaced_; }

  const std::byte* payload() override { return payload_; }

  void copy_to(std::byte* target, std::size_t bytes) override {
    if (target != payload_) Receiver::copy_to(target, bytes);
  }
  void copy_non_temporal_to(std::byte* target, std::size_t bytes) override {
    if (target != payload_) Receiver::copy_non_temporal_to(target, bytes);
  }

  void release() override {
    std::lock_guard lock(fabric_.mutex_);
    fabric_.take_over();
    current_ = nullptr;
    expected_.reset();
    fabric_.flow_.release(*duplex_);
  }

  void watch(std::vector<pollfd>& fds) const override { fabric_.watch(fds); }
  bool tracks_transit() const override { return false; }

  bool broken() const override {
    std::lock_guard lock(fabric_.mutex_);
    return fabric_.flow_.peer(duplex_->peer).broken || duplex_->incoming.has_failed();
  }

  void stop() override { current_ = nullptr, unplaced_ = nullptr; }

  // The sender may be waiting for word of this end's releases.
  bool is_cut(Duration span) const override {
    std::lock_guard lock(fabric_.mutex_);
    return fabric_.flow_.is_cut(duplex_->peer, span);
  }

 private:
  void look() {
    std::lock_guard lock(fabric_.mutex_);
    const auto is_rts = [](const Packet* packet) {
      return envelope_of(*packet).kind == PacketKind::rts;
    };
    if (!duplex_->next() || is_rts(duplex_->next())) fabric_.drive();
    Bulk* bulk = fabric_.bulk_.get();
    if (bulk && duplex_->incoming.invitation) {
      fabric_.take_over();
      bulk->accept_invitation(*duplex_);
    }
    Packet* packet = duplex_->next();
    if (!packet) return;
    const Header& header = envelope_of(*packet).header;
    payload_ = payload_of(*packet);
    // A header that is not the expected one is shown at once, and its payload is never asked for.
    if (is_rts(packet) && (!expected_ || header.agrees(*expected_))) {
      unplaced_ = expected_ ? nullptr : &header;
      payload_ = expected_ && bulk ? bulk->receive(fabric_.flow_, *duplex_, target_) : nullptr;
    }
    if (payload_) current_ = packet;
  }

  Fabric& fabric_;
  const std::shared_ptr<Duplex> duplex_;
  std::optional<Header> expected_;
  std::byte* target_ = nullptr;
  const Header* unplaced_ = nullptr;
  const std::byte* payload_ = nullptr;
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
