#include "transport/tcp/tcp.h"

#include <algorithm>

namespace plait {

namespace {

unsigned socket_number(const Member& sender, const Member& receiver, unsigned channel) {
  return channel == kP2pChannel ? kP2pSockets + (sender.process > receiver.process) : channel;
}

bool is_open(const PeerSocket& socket) { return socket.state() == PeerSocket::State::open; }
bool has_failed(const PeerSocket& socket) { return socket.state() == PeerSocket::State::failed; }

class TcpSender final : public Sender {
 public:
  TcpSender(const Route& route, DataSockets& sockets, Backlog& backlog, Footprint& footprint)
      : Sender(route.peer, route.channel),
        connector_(sockets.connector),
        process_(route.theirs.process),
        number_(socket_number(route.own, route.theirs, channel)),
        back_number_(socket_number(route.theirs, route.own, channel)),
        socket_(connector_.socket_for(process_, number_)),
        back_(connector_.socket_for(process_, back_number_)),
        writer_(sockets.get(process_, number_).writer),
        backlog_(backlog),
        footprint_(footprint),
        outbox_{route.theirs.context.number, route.doorbell} {
    has_own_memory = false;
  }

  bool ready(Protocol) override { return writer_.has_room(outbox_); }

  std::byte* reserve(Protocol, std::size_t bytes) override {
    return footprint_.grow(local_, bytes);
  }

  void post(Protocol, const Header& header, const std::byte* payload, bool more) override {
    writer_.post(outbox_, header, payload, more, open());
    join_backlog();
  }

  void post_stable(Protocol, const Header& header, const std::byte* payload) override {
    writer_.post_stable(outbox_, header, payload, open());
    join_backlog();
  }

  bool flush() override { return !flushed() && open() && writer_.flush(outbox_); }
  bool flushed() const override { return !outbox_.batches.load(std::memory_order_acquire); }

  void allow_drains() override { writer_.allow_drains(); }

  void watch(std::vector<pollfd>& fds) const override {
    if (flushed() || writer_.broken() || !is_open(socket_) || !is_open(back_)) return;
    fds.push_back({socket_.stream.fd().get(), POLLOUT, 0});
    writer_.ask_for_drain_if_stuck();
  }

  // It was found to be waiting, and another thread has cleared its way since.
  bool in_transit(std::optional<std::uint64_t>) const override {
    return writer_.has_room(outbox_) && flushed();
  }

  bool is_cut(Duration span) const override { return socket_.is_cut(span); }
  bool broken() const override {
    return writer_.broken() || has_failed(socket_) || has_failed(back_);
  }

  // If both ranks connect at once, this one may have to accept.
  void check() const override {
    if (!is_open(socket_) || !is_open(back_)) connector_.check_incoming();
  }

  std::uint64_t sent() const override { return writer_.sent(outbox_); }
  void stop() override { writer_.close(outbox_); }
  void trim() override { local_ = {}; }

 private:
  // The way back opens first too: a receive may end with credit to send, and cannot wait.
  bool open() {
    if (is_open(socket_) && is_open(back_)) [[likely]] {
      return true;
    }
    // A shortage from before this end first asked was another communicator's, and may have passed.
    if (!std::exchange(has_asked_, true)) socket_.forget_shortage(), back_.forget_shortage();
    TcpConnector::check_outgoing(socket_);
    TcpConnector::check_outgoing(back_);
    connector_.connect(process_, number_);
    connector_.connect(process_, back_number_);
    return false;
  }

  void join_backlog() {
    if (!flushed() && std::ranges::find(backlog_, this) == backlog_.end()) backlog_.push_back(this);
  }

  bool has_asked_ = false;
  TcpConnector& connector_;
  const int process_;
  const unsigned number_, back_number_;
  PeerSocket &socket_, &back_;
  SocketWriter& writer_;
  Backlog& backlog_;
  Footprint& footprint_;
  SocketWriter::Outbox outbox_;
  Buffer local_;
};

class TcpReceiver final : public Receiver {
 public:
  TcpReceiver(const Route& route, DataSockets& sockets)
      : Receiver(route.peer, route.channel),
        connector_(sockets.connector),
        epoll_(sockets.epoll),
        data_(sockets.get(route.theirs.process, socket_number(route.theirs, route.own, channel))),
        back_(connector_.socket_for(route.theirs.process,
                                    socket_number(route.own, route.theirs, channel))),
        inbox_(data_.reader.open(route.own.context.number)) {
    has_own_memory = false;
  }

  void expect(const Header& header, std::byte* target) override { expected_ = {header, target}; }

  const Header* peek() override {
    if (found_.message) return &found_.message->header;
    if (is_awaited || !is_open(data_.socket)) return nullptr;
    found_ = data_.reader.peek(*inbox_, expected_);
    return found_.message ? &found_.message->header : nullptr;
  }

  bool report_to(Arrivals& arrivals, std::uint32_t lane) override {
    return !found_.message && is_open(data_.socket) &&
           data_.reader.report_to(*inbox_, arrivals, lane, epoll_);
  }

  const std::byte* payload() override { return found_.message->payload; }

  void copy_to(std::byte* target, std::size_t bytes) override {
    if (target != payload()) Receiver::copy_to(target, bytes);
  }
  void copy_non_temporal_to(std::byte* target, std::size_t bytes) override {
    if (target != payload()) Receiver::copy_non_temporal_to(target, bytes);
  }

  void release() override {
    data_.reader.release(*inbox_);
    found_ = {};
    expected_ = {};
    ++released_;
  }

  void watch(std::vector<pollfd>& fds) const override {
    if (is_awaited) return fds.push_back({epoll_.get(), POLLIN, 0});
    if (is_open(data_.socket) && !found_.is_broken)
      fds.push_back({data_.socket.stream.fd().get(), POLLIN, 0});
  }

  // These go by what this end has seen, since another thread may have brought a message meanwhile.
  bool in_transit(std::optional<std::uint64_t> sent) const override {
    return !broken() &&
           (sent ? released_ < *sent : data_.socket.state() != PeerSocket::State::unused);
  }
  bool broken() const override { return found_.is_broken || has_failed(data_.socket); }

  bool is_cut(Duration span) const override { return data_.socket.is_cut(span); }
  void stop() override { found_ = {}; }

  // The sender writes nothing until the way back is open too.
  void check() const override {
    if (!is_open(data_.socket) || !is_open(back_)) connector_.check_incoming();
  }

 private:
  TcpConnector& connector_;
  const Descriptor& epoll_;
  DataSocket& data_;
  const PeerSocket& back_;
  const std::shared_ptr<SocketReader::Inbox> inbox_;
  SocketReader::Expected expected_;
  SocketReader::Found found_{};
  std::uint64_t released_ = 0;
};

}  // namespace

std::unique_ptr<Sender> tcp_sender(const Route& route, DataSockets& sockets, Backlog& backlog,
                                   Footprint& footprint) {
  return std::make_unique<TcpSender>(route, sockets, backlog, footprint);
}

std::unique_ptr<Receiver> tcp_receiver(const Route& route, DataSockets& sockets) {
  return std::make_unique<TcpReceiver>(route, sockets);
}

}  // namespace plait
