#include "control/sockets.h"

#include <algorithm>
#include <cerrno>

#include "control/control.h"
#include "control/control_thread.h"

namespace plait {

namespace {

// Closed communicators whose members may yet ask how they ended. A job may close any number.
constexpr std::size_t kMaxLastWords = 4096;

}  // namespace

std::vector<int> first_control_peers(int rank, int size) {
  std::vector<int> peers;
  for (std::int64_t stride = 1; stride < size; stride *= 4) {
    peers.push_back((rank + stride) % size);
    peers.push_back((rank + size - stride) % size);
  }
  return peers;
}

ControlSockets::ControlSockets(ConnectionPool& pool, std::vector<Stream> sockets,
                               const std::string& status_socket)
    : pool_(pool), sockets_(sockets.size()), status_server_(pool.size() > 1 ? status_socket : "") {
  for (int process = 0; process < pool.size(); ++process) {
    Socket& socket = sockets_.at(process);
    socket.stream = std::move(sockets[process]);
    socket.has_socket = socket.stream || process == pool.process;
    if (!socket.has_socket) socket.pending = &pool.connector.socket_for(process, kControlSocket);
  }
  if (pool.size() == 1) return;
  pool.sockets.on_notice = [] { ControlThread::get().wake(); };
  ControlThread::get().add(*this);
  const auto lock = ControlThread::hold();
  for (int process = 0; process < pool.size(); ++process) introduce(process);
}

ControlSockets::~ControlSockets() {
  if (pool_.size() == 1) return;
  pool_.sockets.linger();
  ControlThread::get().remove(*this);
}

// From this frame on, the peer may take this process's silence for its host's.
void ControlSockets::introduce(int process) {
  send(process, {}, encode(Report{{}, own_identity()}));
}

void ControlSockets::attach(std::uint64_t context, Control& control) {
  controls_.emplace(context, &control);
  const auto [first, last] = early_.equal_range(context);
  for (auto each = first; each != last; ++each) {
    auto& [process, frame] = each->second;
    if (!control.take(process, frame)) end(process, Ending::reset, Clock::now());
  }
  std::erase_if(early_, [&](const auto& each) {
    return each.first == context || pool_.contexts.has_closed(each.first);
  });
}

void ControlSockets::detach(std::uint64_t context, std::vector<std::string> last_words) {
  controls_.erase(context);
  if (!last_words.empty()) last_words_.emplace(context, std::move(last_words));
  if (last_words_.size() > kMaxLastWords) last_words_.erase(last_words_.begin());
}

void ControlSockets::connect(int process) {
  if (std::exchange(sockets_[process].has_socket, true)) return;
  pool_.connector.connect(process, kControlSocket);
  tell_controls(process);
}

void ControlSockets::tell_controls(int process, bool has_opened) {
  for (const auto& [context, control] : controls_) control->review(process, has_opened);
}

void ControlSockets::send(int process, Addressing addressing, std::span<const std::string> frames) {
  Socket& socket = sockets_[process];
  // An earlier attempt may have met a shortage.
  if (socket.pending && socket.has_socket) pool_.connector.connect(process, kControlSocket);
  if (!socket.stream && !(socket.pending && socket.pending->state() != PeerSocket::State::unused))
    return;
  const bool was_waiting = socket.has_unsent();
  for (const std::string& frame : frames) {
    if (!frame.empty()) socket.unsent += address(addressing, frame);
  }
  if (!socket.stream) return;
  write(socket);
  if (!was_waiting && socket.has_unsent()) ControlThread::get().wake();
}

void ControlSockets::write(Socket& socket) {
  if (!socket.has_unsent()) return;
  const ssize_t sent = socket.unsent.empty()
                           ? socket.stream.flush()
                           : socket.stream.send(socket.unsent.data(), socket.unsent.size());
  // A socket's end is noticed by reading it, after whatever the peer said last. The kernel reports
  // an error only once, though, and the read would then take it for an orderly close.
  socket.has_erred |= sent < 0 && errno != EAGAIN;
  socket.unsent.erase(0, sent >= 0 ? sent : socket.has_erred ? socket.unsent.size() : 0);
}

void ControlSockets::watch(std::vector<pollfd>& fds) const {
  for (const Socket& socket : sockets_) {
    const short events = socket.has_unsent() ? POLLIN | POLLOUT : POLLIN;
    if (socket.stream) fds.push_back({socket.stream.fd().get(), events, 0});
  }
  pool_.connector.watch(fds);
  status_server_.watch(fds);
}

void ControlSockets::serve() {
  if (pool_.connector.serve()) pool_.contexts.ring_all();
  for (int process = 0; process < pool_.size(); ++process) {
    if (sockets_[process].pending) take_socket(process);
    if (sockets_[process].stream) read(process);
    while (sockets_[process].stream.has_buffered()) read(process);
  }
  send_notices();
  pool_.sockets.drain();  // Any pause that comes of it wakes this thread again.
  status_server_.serve([&](StatusQuestion question) { return answer_client(question); });
}

void ControlSockets::send_notices() {
  for (const auto& [process, notice] : pool_.sockets.take_notices()) {
    if (notice.kind == FlowNotice::Kind::drain && is_backed_up(process)) continue;
    connect(process);
    send(process, {}, encode(notice));
  }
}

void ControlSockets::take_socket(int process) {
  Socket& socket = sockets_[process];
  const PeerSocket::State state = socket.pending->state();
  if (state == PeerSocket::State::failed) {
    end(process, Ending::unreached, Clock::now() + kHearsayGrace);
  } else if (state == PeerSocket::State::open) {
    socket.stream = std::move(std::exchange(socket.pending, nullptr)->stream);
    socket.has_socket = true;
    socket.trusted_from = Clock::now() + kHearsayGrace;
    ++socket.reads;
    introduce(process);
    tell_controls(process, true);
  }
}

void ControlSockets::end(int process, Ending ending, Time from) {
  Socket& socket = sockets_[process];
  from = std::max(from, socket.trusted_from);
  socket = {Peer{true, ending, from, socket.reads, std::move(socket.identity)}, {}, {}, {}};
  if (ending != Ending::closed) pool_.is_suspect = true;
  pool_.note_departure(process);
  tell_controls(process);
}

void ControlSockets::read(int process) {
  Socket& socket = sockets_[process];
  write(socket);
  char bytes[16384];
  const ssize_t count = socket.stream.recv(bytes, sizeof bytes);
  if (count < 0 && errno == EAGAIN) return;
  if (count <= 0) {
    const bool closed = (count == 0 && !socket.has_erred) || pool_.endpoints[process].segment;
    return end(process, closed ? Ending::closed : Ending::reset, Clock::now());
  }
  ++socket.reads;
  socket.received.append(bytes, count);
  try {
    while (auto next = take_addressed(socket.received)) {
      dispatch(process, next->first, std::move(next->second));
    }
  } catch (const std::exception&) {
    end(process, Ending::reset, Clock::now());
  }
}

void ControlSockets::dispatch(int process, Addressing addressing, std::string frame) {
  if (addressing.to) sockets_[process].trusted_from = {};
  if (!addressing.to) {
    std::optional<Frame> news = decode(frame, pool_.size());
    if (auto* report = std::get_if<Report>(&*news)) {
      sockets_[process].identity = std::move(report->status);
      tell_controls(process);
    } else if (const auto* notice = std::get_if<FlowNotice>(&*news)) {
      pool_.sockets.obey(process, *notice);
    }
  } else if (const auto found = controls_.find(addressing.to); found != controls_.end()) {
    if (!found->second->take(process, frame)) throw std::runtime_error("a malformed frame");
  } else if (!pool_.contexts.has_closed(addressing.to)) {
    early_.emplace(addressing.to, Early{process, std::move(frame)});
    introduce(process);  // As the answer to a heartbeat.
  } else if (is_goodbye(frame)) {
    pool_.arena.collect();
  } else {
    const Addressing back{addressing.from, addressing.to};
    if (const auto said = last_words_.find(addressing.to); said != last_words_.end()) {
      send(process, back, said->second);
    }
    send(process, back, encode(Goodbye{.is_belated = true}));
  }
}

std::string ControlSockets::answer_client(StatusQuestion question) {
  if (const auto found = controls_.find(question.context); found != controls_.end()) {
    return found->second->answer_client(question.probes);
  }
  Listing listing;
  for (const auto& [context, control] : controls_) listing.entries.push_back(control->entry());
  return encode(listing);
}

}  // namespace plait
