#include "transport/tcp/destination.h"

#include <poll.h>

#include <algorithm>
#include <list>
#include <mutex>
#include <string_view>
#include <thread>

#include "transport/tcp/socket_setup.h"

namespace plait {

namespace {

// The kernel passes on a connection only once bytes have arrived, and a peer sends its token in
// one piece. So whoever has to be waited for is most likely a stranger.
constexpr std::size_t kMaxCallers = 64;

// In a flood, the thread lets go of its mutex after this many.
constexpr int kAcceptsInTurn = 64;

constexpr int kShortageMilliseconds = 50;  // Between attempts to accept.

bool has_caller(const Listener& listener) {
  pollfd waiting{listener.socket.get(), POLLIN, 0};
  return poll(&waiting, 1, 0) > 0;
}

}  // namespace

// Runs while the process has a destination.
class ListenerThread {
 public:
  static ListenerThread& get() {
    // A forked child starts afresh, and never touches its parent's.
    static std::atomic<ListenerThread*> current = new ListenerThread;
    ListenerThread* thread = current.load();
    if (thread->depth_ != fork_depth) current.compare_exchange_strong(thread, new ListenerThread);
    return *current.load();
  }

  void add(Destination& destination, const std::vector<std::string>& hosts,
           const std::vector<int>& ports) {
    std::scoped_lock lock(membership_, mutex);
    Listeners listeners = listen_on(hosts, ports, listeners_);
    destination.port_ = listeners.at(0)->port;
    if (destinations_.empty()) {
      doorbell_ = make_doorbell();
      thread_ = start_thread("plait-listener", [this] { run(); });
    }
    for (const auto& listener : listeners) {
      if (!std::ranges::count(listeners_, listener)) listeners_.push_back(listener);
    }
    destination.listeners_ = std::move(listeners);
    destinations_.push_back(&destination);
    ring(doorbell_);
  }

  void remove(Destination& destination) {
    std::lock_guard membership(membership_);
    std::unique_lock lock(mutex);
    std::erase(destinations_, &destination);
    destination.listeners_.clear();
    std::erase_if(listeners_, [](const auto& listener) { return listener.use_count() == 1; });
    callers_.remove_if([](const Caller& caller) { return caller.listener.expired(); });
    ring(doorbell_);
    if (!destinations_.empty()) return;
    lock.unlock();
    thread_.join();
    doorbell_.reset();
  }

  std::mutex mutex;

 private:
  // A connection whose token has yet to arrive.
  struct Caller {
    Descriptor socket;
    std::weak_ptr<Listener> listener;
    Token token{};
    std::size_t received = 0;
  };

  void run() {
    std::vector<pollfd> fds;
    bool is_short = false;
    std::unique_lock lock(mutex);
    while (!destinations_.empty()) {
      fds.assign({{doorbell_.get(), POLLIN, 0}});
      for (const Caller& caller : callers_) fds.push_back({caller.socket.get(), POLLIN, 0});
      for (const auto& listener : listeners_) {
        if (!is_short) fds.push_back({listener->socket.get(), POLLIN, 0});
      }
      lock.unlock();
      poll(fds.data(), fds.size(), is_short ? kShortageMilliseconds : -1);
      lock.lock();
      clear(doorbell_);
      callers_.remove_if([&](Caller& caller) { return hear(caller); });
      int shortage = 0;
      for (const auto& listener : listeners_) shortage = std::max(shortage, accept(listener));
      if (std::exchange(is_short, shortage) || shortage) report(shortage);
    }
  }

  // Returns the `errno` of a shortage that keeps a caller waiting, or 0.
  int accept(const std::shared_ptr<Listener>& listener) {
    for (int turn = 0; turn < kAcceptsInTurn; ++turn) {
      const int fd =
          accept4(listener->socket.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC);
      if (fd < 0) {
        // The kernel reports a shortage whether or not anyone is connecting.
        const int error = errno;
        if (!is_shortage(error) || !has_caller(*listener)) return 0;
        if (callers_.empty()) return error;
        callers_.pop_front();
      } else if (Caller caller{Descriptor(fd), listener}; !hear(caller)) {
        if (callers_.size() == kMaxCallers) callers_.pop_front();
        callers_.push_back(std::move(caller));
      }
    }
    return 0;
  }

  void report(int shortage) {
    for (Destination* destination : destinations_) {
      destination->shortage_.store(shortage, std::memory_order_relaxed);
      if (shortage) ring(destination->doorbell_);
    }
  }

  // Returns whether this thread has finished with the caller.
  bool hear(Caller& caller) {
    const ssize_t count = recv(caller.socket.get(), caller.token.data() + caller.received,
                               caller.token.size() - caller.received, 0);
    if (count <= 0) return count == 0 || errno != EAGAIN;
    const std::string_view heard(caller.token.data(), caller.received += count);
    if (!kTokenPrefix.starts_with(heard.substr(0, kTokenPrefix.size()))) return true;
    if (heard.size() < caller.token.size()) return false;
    deliver(caller);
    return true;
  }

  void deliver(Caller& caller) {
    const auto found = std::ranges::find_if(destinations_, [&](const Destination* destination) {
      return destination->token_ == caller.token &&
             std::ranges::count(destination->listeners_, caller.listener.lock());
    });
    if (found == destinations_.end()) {
      // Closing a socket with bytes unread resets it, which could cost the caller the answer.
      char unread[4096];
      recv(caller.socket.get(), unread, sizeof unread, 0);
      send(caller.socket.get(), kNoReceiver.data(), kNoReceiver.size(), MSG_NOSIGNAL);
    } else if (Destination& destination = **found;
               destination.queue_.size() < destination.backlog_) {
      destination.queue_.push_back(std::move(caller.socket));
      ring(destination.doorbell_);
    }
  }

  const unsigned depth_ = fork_depth;
  std::mutex membership_;
  std::vector<Destination*> destinations_;
  Listeners listeners_;
  std::list<Caller> callers_;  // The oldest first.
  Descriptor doorbell_;
  std::thread thread_;
};

Destination::Destination(const std::vector<std::string>& hosts, const std::vector<int>& ports,
                         std::size_t backlog)
    : backlog_(backlog) {
  ListenerThread::get().add(*this, hosts, ports);
}

Destination::~Destination() {
  // In a forked child, the parent's thread keeps its share of the listeners for ever. So none is
  // destroyed, which would shut down whatever has its descriptor's number by then.
  if (depth_ == fork_depth) ListenerThread::get().remove(*this);
}

void Destination::expect(const Token& token) {
  std::lock_guard lock(ListenerThread::get().mutex);
  token_ = token;
}

Descriptor Destination::accept() {
  std::lock_guard lock(ListenerThread::get().mutex);
  if (queue_.empty()) {
    clear(doorbell_);
    return {};
  }
  Descriptor socket = std::move(queue_.front());
  queue_.pop_front();
  return socket;
}

}  // namespace plait
