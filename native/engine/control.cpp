#include "engine/control.h"

#include <sys/eventfd.h>
#include <sys/socket.h>

#include <cerrno>

namespace plait {

namespace {

// A peer that left before it had a link could not say why. Others get this long to pass that on.
constexpr Duration kHearsayGrace = 200ms;

}  // namespace

// Runs while the process has a communicator with peers.
class Control::Thread {
 public:
  static Thread& get() {
    // A forked child starts afresh, and never touches its parent's.
    static std::atomic<Thread*> current = new Thread;
    Thread* thread = current.load();
    if (thread->depth_ != fork_depth) current.compare_exchange_strong(thread, new Thread);
    return *current.load();
  }

  void add(Control& control) {
    std::scoped_lock lock(membership_, mutex);
    if (controls_.empty()) {
      doorbell_ = Descriptor(eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC));
      if (!doorbell_) throw_errno("make an eventfd");
      thread_ = start_thread("plait-control", [this] { run(); });
    }
    controls_.push_back(&control);
    wake();
  }

  void remove(Control& control) {
    std::lock_guard membership(membership_);
    std::unique_lock lock(mutex);
    if (!std::erase(controls_, &control)) return;
    wake();
    if (!controls_.empty()) return;
    lock.unlock();
    thread_.join();
    doorbell_.reset();
  }

  void wake() { ring(doorbell_); }

  std::mutex mutex;

 private:
  void run() {
    std::vector<pollfd> fds;
    std::unique_lock lock(mutex);
    while (!controls_.empty()) {
      fds.assign({{doorbell_.get(), POLLIN, 0}});
      for (const Control* control : controls_) control->watch(fds);
      lock.unlock();
      poll(fds.data(), fds.size(), -1);
      lock.lock();
      // Members may have changed meanwhile. Frames are rare, so trying every link costs little.
      clear(doorbell_);
      for (Control* control : controls_) control->serve();
    }
  }

  const unsigned depth_ = fork_depth;
  std::mutex membership_;
  std::vector<Control*> controls_;
  Descriptor doorbell_;
  std::thread thread_;
};

Control::Control(Wiring& wiring, std::vector<Descriptor> sockets,
                 std::function<Report(std::uint64_t)> report)
    : wiring_(wiring), report_(std::move(report)) {
  for (Descriptor& socket : sockets) {
    const int peer = links_.size();
    const bool linked = socket || peer == wiring.rank;
    news_.linked.push_back(linked);
    Line* line = linked ? nullptr : &wiring.switchboard.line(peer, kLinkLine);
    links_.push_back({std::move(socket), {}, {}, line});
  }
  news_.left.resize(links_.size());
  news_.reports.resize(links_.size());
  if (links_.size() > 1) Thread::get().add(*this);
}

Control::~Control() { Thread::get().remove(*this); }

void Control::reach(int peer) {
  std::lock_guard lock(Thread::get().mutex);
  if (news_.linked[peer]) return;
  news_.linked[peer] = changed_ = true;
  wiring_.switchboard.dial(peer, kLinkLine);
}

void Control::probe(std::uint64_t subject) {
  const std::string bytes = encode(Probe{subject});
  std::lock_guard lock(Thread::get().mutex);
  for (Link& link : links_) {
    if (link.unsent.empty()) send(link, bytes);  // Else the peer is frozen, and they would pile up.
  }
}

void Control::forget_reports() {
  std::lock_guard lock(Thread::get().mutex);
  news_.reports.assign(links_.size(), std::nullopt);
  changed_ = true;
}

void Control::announce(const Failure& failure) {
  std::lock_guard lock(Thread::get().mutex);
  spread(failure);
}

void Control::spread(const Failure& failure) {
  announced_ = encode(failure);
  for (Link& link : links_) send(link, announced_);
}

void Control::refresh(News& news) {
  std::lock_guard lock(Thread::get().mutex);
  if (std::exchange(changed_, false)) news = news_;
}

void Control::send(Link& link, const std::string& bytes) {
  if (link.line && link.line->state() != Line::State::unused) link.unsent += bytes;
  if (!link.socket) return;
  const bool was_waiting = !link.unsent.empty();
  link.unsent += bytes;
  const ssize_t sent = ::send(link.socket.get(), link.unsent.data(), link.unsent.size(),
                              MSG_NOSIGNAL | MSG_DONTWAIT);
  // A closed link is noticed by reading it, after whatever the peer said last.
  link.unsent.erase(0, sent >= 0 ? sent : errno == EAGAIN ? 0 : link.unsent.size());
  if (!was_waiting && !link.unsent.empty()) Thread::get().wake();
}

void Control::watch(std::vector<pollfd>& fds) const {
  for (const Link& link : links_) {
    const short events = link.unsent.empty() ? POLLIN : POLLIN | POLLOUT;
    if (link.socket) fds.push_back({link.socket.get(), events, 0});
  }
  wiring_.switchboard.watch(fds);
}

void Control::serve() {
  bool news = wiring_.switchboard.serve();
  for (std::size_t peer = 0; peer < links_.size(); ++peer) news |= serve(peer);
  changed_ |= news;
  if (news) ring(wiring_.own().doorbell);
}

bool Control::take_line(int peer) {
  Link& link = links_[peer];
  const Line::State state = link.line->state();
  if (state == Line::State::open) {
    link.socket = std::move(std::exchange(link.line, nullptr)->socket);
    news_.linked[peer] = true;
    if (!announced_.empty()) send(link, announced_);
    if (!link.unsent.empty()) send(link, {});
  } else if (state == Line::State::failed) {
    link = {};
    wiring_.note_departure(peer);
    news_.left[peer] = Clock::now() + kHearsayGrace;
  }
  return !link.line;
}

bool Control::serve(int peer) {
  Link& link = links_[peer];
  if (link.line) return take_line(peer);
  if (!link.socket) return false;
  if (!link.unsent.empty()) send(link, {});
  char bytes[4096];
  const ssize_t count = recv(link.socket.get(), bytes, sizeof bytes, MSG_DONTWAIT);
  if (count < 0 && errno == EAGAIN) return false;

  bool news = false, open = count > 0;
  if (open) link.received.append(bytes, count);
  try {
    while (std::optional<Frame> frame = decode(link.received, links_.size())) {
      if (const auto* probe = std::get_if<Probe>(&*frame)) {
        send(link, encode(report_(probe->subject)));
        continue;
      }
      news = true;
      if (auto* report = std::get_if<Report>(&*frame)) {
        news_.reports[peer] = std::move(*report);
      } else if (auto& failure = std::get<Failure>(*frame); failure.sequence < failed_from()) {
        failed_from_.store(failure.sequence, std::memory_order_relaxed);
        spread(failure);
        news_.failure = std::move(failure);
      }
    }
  } catch (const std::exception&) {
    open = false;
  }
  if (!open) {
    link = {};
    wiring_.note_departure(peer);
    news_.left[peer] = Clock::now();
  }
  return news || !open;
}

}  // namespace plait
