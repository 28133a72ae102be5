#include "transport/tcp/data_sockets.h"

#include <linux/sockios.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>

#include <thread>

namespace plait {

namespace {

constexpr Duration kLongestLinger = 1s;

bool has_undelivered(const PeerSocket& socket) {
  int bytes = 0;
  pollfd ended{socket.stream.fd().get(), POLLRDHUP, 0};
  return !ioctl(ended.fd, SIOCOUTQ, &bytes) && bytes && !::poll(&ended, 1, 0);
}

}  // namespace

DataSockets::DataSockets(TcpConnector& connector, const OpenContexts& contexts, bool is_needed)
    : connector(connector),
      epoll(is_needed ? epoll_create1(EPOLL_CLOEXEC) : -1),
      contexts_(contexts) {}

void DataSockets::poll() {
  epoll_event events[64];
  const int count = epoll_wait(epoll.get(), events, std::size(events), 0);
  for (int index = 0; index < count; ++index) {
    static_cast<SocketReader*>(events[index].data.ptr)->note_event();
  }
}

DataSocket& DataSockets::get(int process, unsigned number) {
  std::lock_guard lock(mutex_);
  if (const auto found = sockets_.find({process, number}); found != sockets_.end()) {
    return found->second;
  }
  const Notify notify = [=, this](FlowNotice::Kind kind, std::uint64_t context) {
    std::lock_guard notices_lock(notices_mutex_);
    notices_.push_back({process, {kind, number, context}});
    if (on_notice) on_notice();
  };
  PeerSocket& socket = connector.socket_for(process, number);
  return sockets_.try_emplace({process, number}, socket, contexts_, pipes_, notify).first->second;
}

std::vector<DataSocket*> DataSockets::all() {
  std::lock_guard lock(mutex_);
  std::vector<DataSocket*> found;
  for (auto& [place, socket] : sockets_) found.push_back(&socket);
  return found;
}

void DataSockets::close(std::uint64_t context) {
  for (DataSocket* socket : all()) socket->reader.close(context);
}

std::vector<std::pair<int, FlowNotice>> DataSockets::take_notices() {
  std::lock_guard lock(notices_mutex_);
  return std::exchange(notices_, {});
}

void DataSockets::obey(int process, const FlowNotice& notice) {
  if (notice.socket >= kControlSocket) throw std::runtime_error("a notice about no data socket");
  DataSocket& socket = get(process, notice.socket);
  if (notice.kind == FlowNotice::Kind::drain) return void(to_drain_.insert(&socket));
  socket.writer.set_paused(notice.context, notice.kind == FlowNotice::Kind::pause);
  if (notice.kind == FlowNotice::Kind::resume) contexts_.ring_all();
}

void DataSockets::drain() try {
  for (DataSocket* socket : std::exchange(to_drain_, {})) socket->reader.drain();
} catch (const std::bad_alloc&) {  // The sender asks again, and the stream is whole.
}

// If a socket closes with bytes unread, or more come later, the kernel drops what it has yet to
// deliver. A communicator that has failed may leave such bytes, and must not cost another its
// messages.
void DataSockets::linger() {
  const Time until = Clock::now() + kLongestLinger;
  for (DataSocket* each : all()) {
    if (each->socket.state() != PeerSocket::State::open || !contexts_.has_had_several()) continue;
    while (has_undelivered(each->socket) && Clock::now() < until) {
      each->reader.drain();
      each->writer.ask_for_drain();
      std::this_thread::sleep_for(1ms);
    }
  }
}

}  // namespace plait
