#include "transport/tcp/data_sockets.h"

#include <linux/sockios.h>
#include <sys/ioctl.h>

#include <thread>

namespace plait {

namespace {

constexpr Duration kLongestLinger = 1s;

bool has_unsent(const PeerSocket& socket) {
  int bytes = 0;
  pollfd ended{socket.fd.get(), POLLRDHUP, 0};
  return !ioctl(ended.fd, SIOCOUTQNSD, &bytes) && bytes && !poll(&ended, 1, 0);
}

}  // namespace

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
  if (notice.kind == FlowNotice::Kind::drain) return socket.reader.drain();
  socket.writer.set_paused(notice.context, notice.kind == FlowNotice::Kind::pause);
  if (notice.kind == FlowNotice::Kind::resume) contexts_.ring_all();
}

// If a socket closes with bytes unread, or more come later, the kernel drops what it has yet to
// send. A communicator that has failed may leave such bytes, and must not cost another its
// messages.
void DataSockets::linger() {
  const Time until = Clock::now() + kLongestLinger;
  for (DataSocket* each : all()) {
    if (each->socket.state() != PeerSocket::State::open || !contexts_.has_had_several()) continue;
    while (has_unsent(each->socket) && Clock::now() < until) {
      each->reader.drain();
      each->writer.ask_for_drain();
      std::this_thread::sleep_for(1ms);
    }
  }
}

}  // namespace plait
