#include "transport/tcp.h"

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <deque>

#include "system/buffer.h"

namespace plait {

namespace {

// The room that the verifier counts on, which the kernel's buffers do not promise.
constexpr std::size_t kCapacity = 2;

bool would_block() { return errno == EAGAIN || errno == EINTR; }

class TcpSender final : public Sender {
 public:
  TcpSender(int rank, int peer, unsigned channel, const Address& address, Backlog& backlog)
      : Sender(peer, channel),
        address_(address),
        hello_{address.key, static_cast<std::uint32_t>(rank), channel},
        backlog_(backlog) {}

  bool ready(Protocol) override { return unsent_.size() < kCapacity; }

  std::byte* reserve(Protocol, std::size_t bytes) override { return local_.at_least(bytes); }

  void post(Protocol, const Header& header, const std::byte* payload) override {
    const bool first = !socket_;
    if (first) dial();
    iovec parts[] = {{&hello_, first ? sizeof hello_ : 0},
                     {const_cast<Header*>(&header), sizeof header},
                     {const_cast<std::byte*>(payload), header.length}};
    std::size_t sent = unsent_.empty() ? write(parts, std::size(parts)) : 0;

    std::vector<char> rest;
    for (const auto& [base, length] : parts) {
      const std::size_t skipped = std::min(sent, length);
      rest.insert(rest.end(), static_cast<char*>(base) + skipped,
                  static_cast<char*>(base) + length);
      sent -= skipped;
    }
    if (rest.empty()) return;
    if (unsent_.empty()) backlog_.push_back(this);
    unsent_.push_back(std::move(rest));
  }

  bool flush() override {
    std::vector<char>& oldest = unsent_.front();
    iovec part{oldest.data() + flushed_, oldest.size() - flushed_};
    const std::size_t sent = write(&part, 1);
    if ((flushed_ += sent) == oldest.size()) {
      unsent_.pop_front();
      flushed_ = 0;
    }
    return sent;
  }

  bool flushed() const override { return unsent_.empty(); }

  void watch(std::vector<pollfd>& fds) const override {
    if (!unsent_.empty() && !broken_) fds.push_back({socket_.get(), POLLOUT, 0});
  }

  bool broken() const override { return broken_; }

 private:
  void dial() {
    addrinfo hints{}, *found = nullptr;
    hints.ai_flags = AI_NUMERICHOST | AI_NUMERICSERV;
    hints.ai_socktype = SOCK_STREAM;
    if (getaddrinfo(address_.host.c_str(), std::to_string(address_.port).c_str(), &hints, &found)) {
      throw std::runtime_error(address_.host + " is not an address");
    }
    const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owned(found, freeaddrinfo);
    socket_ = Descriptor(socket(found->ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
    if (!socket_) throw_errno("open a socket");
    const int on = 1;
    setsockopt(socket_.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
    broken_ = connect(socket_.get(), found->ai_addr, found->ai_addrlen) && errno != EINPROGRESS;
  }

  std::size_t write(iovec* parts, std::size_t count) {
    if (broken_) return 0;
    msghdr message{};
    message.msg_iov = parts;
    message.msg_iovlen = count;
    const ssize_t sent = sendmsg(socket_.get(), &message, MSG_NOSIGNAL);
    if (sent >= 0) return sent;
    broken_ = !would_block();
    return 0;
  }

  const Address address_;
  Hello hello_;
  Backlog& backlog_;
  Descriptor socket_;
  Buffer local_;
  std::deque<std::vector<char>> unsent_;
  std::size_t flushed_ = 0;  // Of the oldest unsent message.
  bool broken_ = false;
};

class TcpReceiver final : public Receiver {
 public:
  TcpReceiver(int peer, unsigned channel, Listener& listener, std::size_t longest_message)
      : Receiver(peer, channel), listener_(listener), longest_(longest_message) {}

  const Header* peek() override {
    if (!socket_ && !(socket_ = listener_.take(peer, channel))) return nullptr;
    if (!read(reinterpret_cast<std::byte*>(&header_), sizeof header_, header_read_)) return nullptr;
    if (header_.length > longest_) broken_ = true;
    if (broken_ || !read(local_.at_least(header_.length), header_.length, payload_read_)) {
      return nullptr;
    }
    return &header_;
  }

  const std::byte* payload() override { return local_.data(); }

  void release() override { header_read_ = payload_read_ = 0; }

  void watch(std::vector<pollfd>& fds) const override {
    if (in_transit()) fds.push_back({socket_.get(), POLLIN, 0});
  }

  bool opened() const override { return static_cast<bool>(socket_); }
  bool in_transit() const override { return socket_ && !broken_; }
  bool broken() const override { return broken_; }

 private:
  bool read(std::byte* target, std::size_t bytes, std::size_t& done) {
    if (done < bytes && !broken_) {
      const ssize_t count = recv(socket_.get(), target + done, bytes - done, 0);
      if (count > 0) {
        done += count;
      } else {
        broken_ = count == 0 || !would_block();
      }
    }
    return done == bytes;
  }

  Listener& listener_;
  const std::size_t longest_;
  Descriptor socket_;
  Header header_;
  Buffer local_;
  std::size_t header_read_ = 0, payload_read_ = 0;
  bool broken_ = false;
};

}  // namespace

std::unique_ptr<Sender> tcp_sender(int rank, int peer, unsigned channel, const Address& address,
                                   Backlog& backlog) {
  return std::make_unique<TcpSender>(rank, peer, channel, address, backlog);
}

std::unique_ptr<Receiver> tcp_receiver(int peer, unsigned channel, Listener& listener,
                                       std::size_t longest_message) {
  return std::make_unique<TcpReceiver>(peer, channel, listener, longest_message);
}

}  // namespace plait
