#include "transport/fabric/bulk_port.h"

#include <rdma/fi_cm.h>
#include <sys/random.h>

#include <cstring>
#include <map>
#include <stdexcept>

#include "system/clock.h"
#include "system/page_watch.h"
#include "transport/fabric/objects.h"

namespace plait {

namespace {

using State = BulkConnection::State;

// An endpoint's queues. One place would do, but providers keep some for their own messages.
constexpr std::size_t kQueueLength = 4;
constexpr std::size_t kMaxConnections = 1024;

// A working fabric connects in milliseconds, and packets carry the payloads meanwhile.
constexpr Duration kConnectTime = 10s;

// Reading events costs a system call, which a thread that spins need not make on every turn.
constexpr Duration kEventInterval = 200us;

class Port;

struct Connection final : BulkConnection {
  Connection(Port& port, BulkPort::Notify notify);
  ~Connection() override;

  State state() const override { return now; }

  void send(const std::byte* data, std::size_t bytes, Region memory) override {
    expected.reset();
    begin(fi_send(endpoint.get(), data, bytes, fi_mr_desc(memory.get()), 0, context()), memory);
  }

  void receive(std::byte* data, std::size_t bytes, Region memory) override {
    expected = bytes;
    begin(fi_recv(endpoint.get(), data, bytes, fi_mr_desc(memory.get()), 0, context()), memory);
  }

  // No pointer, since a completion may come after its connection is gone.
  void* context() const { return reinterpret_cast<void*>(number); }

  // The queues have room, so even FI_EAGAIN is a failure.
  void begin(ssize_t result, Region memory) {
    region = std::move(memory);
    become(result ? State::failed : State::busy);
  }

  void become(State);

  Port& port;
  const BulkPort::Notify notify;
  const std::uintptr_t number;
  const Time deadline = Clock::now() + kConnectTime;
  State now = State::connecting;
  std::optional<std::uint64_t> token;   // Until somebody has connected with it.
  std::optional<std::size_t> expected;  // The length of a receive.
  Region region;                        // It must outlive the endpoint.
  Owned<fid_ep> endpoint;
};

class Port final : public BulkPort {
 public:
  explicit Port(const Offer& offer)
      : info_(find_connected(*offer.info, kQueueLength)),
        domain_(*info_, 2 * kQueueLength * kMaxConnections) {
    check_registration();
    fi_eq_attr attributes{};
    attributes.wait_obj = FI_WAIT_UNSPEC;
    events_ = make<fid_eq>("open an event queue", [&](auto place) {
      return fi_eq_open(domain_.fabric(), &attributes, place, nullptr);
    });
    listener_ = make<fid_pep>("open a passive endpoint", [&](auto place) {
      return fi_passive_ep(domain_.fabric(), info_.get(), place, nullptr);
    });
    check_fabric(fi_pep_bind(listener_.get(), &events_->fid, 0), "bind an event queue");
    check_fabric(fi_listen(listener_.get()), "listen");
    address_bytes_ = address_.size();
    check_fabric(fi_getname(&listener_->fid, address_.data(), &address_bytes_), "name a listener");
  }

  std::unique_ptr<BulkConnection> invite(Invitation& invitation, Notify notify) override {
    auto connection = std::make_unique<Connection>(*this, std::move(notify));
    invitation = {0, address_};
    if (getrandom(&invitation.token, sizeof invitation.token, 0) < 0) throw_errno("make a token");
    connection->token = invitation.token;
    if (connections_.size() > kMaxConnections) connection->become(State::failed);
    return connection;
  }

  std::unique_ptr<BulkConnection> connect(const Invitation& invitation, Notify notify) override {
    auto connection = std::make_unique<Connection>(*this, std::move(notify));
    const auto info = with_destination(*info_, invitation.address.data(), address_bytes_);
    if (connections_.size() > kMaxConnections || !open_endpoint(*connection, *info) ||
        fi_connect(connection->endpoint.get(), info->dest_addr, &invitation.token,
                   sizeof invitation.token)) {
      connection->become(State::failed);
    }
    return connection;
  }

  // For both uses, so that Linux pins the pages as writable, and no later write replaces them.
  Region enrol(void* data, std::size_t bytes) override {
    fid_mr* region = nullptr;
    const int result =
        fi_mr_reg(domain_.get(), data, bytes, FI_SEND | FI_RECV, 0, ++keys_, 0, &region, nullptr);
    return result ? nullptr : Region(region, Close());
  }

  bool progress() override {
    if (connections_.empty()) return false;
    domain_.read_completions([&](void* context, std::optional<std::size_t> length) {
      const auto found = connections_.find(reinterpret_cast<std::uintptr_t>(context));
      if (found == connections_.end() || found->second->now != State::busy) return;
      Connection& connection = *found->second;
      const bool is_whole = length && *length == connection.expected.value_or(*length);
      report(connection, is_whole ? State::idle : State::failed);
    });
    if (connecting_) serve_connecting();
    return std::exchange(changed_, false);
  }

  FabricPort::Sleep prepare_sleep() override {
    const FabricPort::Sleep sleep = domain_.prepare_sleep();
    return connecting_ ? std::min(sleep, FabricPort::Sleep::briefly) : sleep;
  }

  int descriptor() const override { return domain_.descriptor(); }

 private:
  friend Connection;

  // Another library may have started libfabric or libibverbs in a way that is unsafe for arrays,
  // whatever the environment says now. So this looks at what registering a page does.
  void check_registration() {
    const std::size_t page = PageRange::around(nullptr, 1).bytes();
    const Pages two = map_pages(2 * page);
    const Region first = enrol(two.get(), page), again = enrol(two.get(), page);
    if (!first || !again) throw std::runtime_error("libfabric cannot register memory");
    // A cache gives one region twice. With it, verbs opens every region to remote reads and writes.
    if (first == again) {
      throw std::runtime_error("libfabric's own registration cache is on");
    }
    // MADV_DONTFORK splits the mapping. A child would crash on whatever shares an array's pages.
    const PageRange mapping = find_mappings(PageRange::around(two.get(), page)).range;
    if (!mapping.contains(PageRange::around(two.get(), 2 * page))) {
      throw std::runtime_error("libibverbs would keep registered memory from forked children");
    }
  }

  bool open_endpoint(Connection& connection, fi_info& info) try {
    connection.endpoint = make<fid_ep>("open an endpoint", [&](auto place) {
      return fi_endpoint(domain_.get(), &info, place, nullptr);
    });
    domain_.bind_queue(connection.endpoint.get());
    return !fi_ep_bind(connection.endpoint.get(), &events_->fid, 0) &&
           !fi_enable(connection.endpoint.get());
  } catch (const std::runtime_error&) {
    return false;
  }

  void report(Connection& connection, State state) {
    connection.become(state);
    connection.notify();
    changed_ = true;
  }

  void serve_connecting() {
    const Time now = Clock::now();
    if (now < next_events_) return;
    next_events_ = now + kEventInterval;
    // The bound keeps a flood of requests from holding this thread.
    for (int count = 0; count < 64 && read_event(); ++count) {
    }
    for (const auto& [_, each] : connections_) {
      if (each->now == State::connecting && now > each->deadline) report(*each, State::failed);
    }
  }

  // A connection's end is not looked for here. It may be reported before the last completion, and
  // control sockets say why a peer has gone.
  bool read_event() {
    alignas(fi_eq_cm_entry) std::byte buffer[sizeof(fi_eq_cm_entry) + 256];
    const auto& entry = *reinterpret_cast<fi_eq_cm_entry*>(buffer);
    std::uint32_t event;
    const ssize_t length = fi_eq_read(events_.get(), &event, buffer, sizeof buffer, 0);
    if (length == -FI_EAVAIL) {
      fi_eq_err_entry error{};
      if (fi_eq_readerr(events_.get(), &error, 0) < 0) return false;
      settle(error.fid, State::failed);
    } else if (length < 0) {
      return false;
    } else if (event == FI_CONNECTED) {
      settle(entry.fid, State::idle);
    } else if (event == FI_CONNREQ) {
      const std::shared_ptr<fi_info> info(entry.info, libfabric().freeinfo);
      answer(*info, {entry.data, length - sizeof entry});
    }
    return true;
  }

  void settle(const fid* endpoint, State state) {
    for (const auto& [_, each] : connections_) {
      const bool is_it = each->endpoint && &each->endpoint->fid == endpoint;
      if (is_it && each->now == State::connecting) report(*each, state);
    }
  }

  // InfiniBand pads what the caller has said.
  void answer(fi_info& request, std::span<const std::uint8_t> said) {
    std::uint64_t token;
    if (said.size() >= sizeof token) {
      std::memcpy(&token, said.data(), sizeof token);
      for (const auto& [_, each] : connections_) {
        if (each->now != State::connecting || each->token != token) continue;
        each->token.reset();
        // The request is the endpoint's, once there is one.
        const bool accepted =
            open_endpoint(*each, request) && !fi_accept(each->endpoint.get(), nullptr, 0);
        if (!accepted) report(*each, State::failed);
        return;
      }
    }
    fi_reject(listener_.get(), request.handle, nullptr, 0);
  }

  const std::shared_ptr<fi_info> info_;
  // These close from the last to the first.
  Domain domain_;
  Owned<fid_eq> events_;
  Owned<fid_pep> listener_;

  decltype(Invitation::address) address_{};
  std::size_t address_bytes_ = 0;
  std::map<std::uintptr_t, Connection*> connections_;  // By number.
  std::uintptr_t numbers_ = 0;
  std::uint64_t keys_ = 0;  // For a provider that does not choose them.
  std::size_t connecting_ = 0;
  Time next_events_;
  bool changed_ = false;
};

Connection::Connection(Port& port, BulkPort::Notify notify)
    : port(port), notify(std::move(notify)), number(++port.numbers_) {
  port.connections_[number] = this;
  ++port.connecting_;
}

Connection::~Connection() {
  become(State::failed);
  port.connections_.erase(number);
}

void Connection::become(State next) {
  if (std::exchange(now, next) == State::connecting) --port.connecting_;
  if (next == State::failed) endpoint.reset();
  if (next != State::busy) region.reset();
}

}  // namespace

std::unique_ptr<BulkPort> open_bulk_port(const Offer& offer) {
  return std::make_unique<Port>(offer);
}

}  // namespace plait
