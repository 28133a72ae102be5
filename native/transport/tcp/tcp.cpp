#include "transport/tcp/tcp.h"

#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <span>

#include "system/buffer.h"

namespace plait {

namespace {

// A system call costs as much as copying tens of kilobytes. So short messages that follow each
// other leave together, and a read takes in a little more than it needs.
constexpr std::size_t kShortBytes = 16 * 1024;
constexpr std::size_t kBatchBytes = 64 * 1024;
constexpr std::size_t kReadAhead = 8 * 1024;

// Below this, a copy costs less than the further system calls that would save it.
constexpr std::size_t kZeroCopyFrom = 32 * 1024;

bool would_block() { return errno == EAGAIN || errno == EINTR; }

unsigned socket_number(int sender, int receiver, unsigned channel) {
  return channel == kP2pChannel ? kP2pSockets + (sender > receiver) : channel;
}

unsigned way_back(unsigned number) {
  return number < kP2pSockets ? number : 2 * kP2pSockets + 1 - number;
}

class TcpSender final : public Sender {
 public:
  TcpSender(int peer, unsigned channel, unsigned number, TcpConnector& connector, Pipes& pipes,
            Backlog& backlog)
      : Sender(peer, channel),
        connector_(connector),
        number_(number),
        socket_(connector.socket_for(peer, number)),
        back_(connector.socket_for(peer, way_back(number))),
        backlog_(backlog),
        splicer_(pipes) {
    has_own_memory = false;
  }

  // The verifier counts on room for two messages, which the kernel's buffers do not promise.
  bool ready(Protocol) override { return !later_.full(); }

  std::byte* reserve(Protocol, std::size_t bytes) override { return local_.at_least(bytes); }

  void post(Protocol, const Header& header, const std::byte* payload, bool more) override {
    Bytes parts[] = {std::as_bytes(std::span(&header, 1)), {payload, header.length}};
    if (!more || header.length > kShortBytes || first_.full()) write(parts);
    if (!parts[0].empty() || !parts[1].empty()) keep(parts);
  }

  void post_stable(Protocol protocol, const Header& header, const std::byte* payload) override {
    if (header.length < kZeroCopyFrom) return post(protocol, header, payload, false);
    const Bytes parts[] = {std::as_bytes(std::span(&header, 1))};
    keep(parts).stable = {payload, header.length};
    write({});
  }

  bool flush() override { return !flushed() && write({}); }
  bool flushed() const override { return first_.empty(); }

  void watch(std::vector<pollfd>& fds) const override {
    if (flushed() || broken_ || !is_open()) return;
    fds.push_back({socket_.fd.get(), POLLOUT, 0});
  }

  bool is_cut(Duration span) const override { return socket_.is_cut(span); }
  bool broken() const override {
    return broken_ || socket_.state() == PeerSocket::State::failed ||
           back_.state() == PeerSocket::State::failed;
  }

 private:
  using Bytes = std::span<const std::byte>;

  // Whole messages that the kernel has not yet taken all of. The last payload may be the caller's.
  struct Batch {
    bool empty() const { return kept.empty(); }
    bool full() const { return kept.size() >= kBatchBytes || !stable.empty(); }

    std::vector<std::byte> kept;
    std::size_t written = 0;  // Of `kept`.
    Bytes stable;
  };

  bool is_open() const {
    return socket_.state() == PeerSocket::State::open && back_.state() == PeerSocket::State::open;
  }

  Batch& keep(std::span<const Bytes> parts) {
    Batch& batch = later_.empty() && !first_.full() ? first_ : later_;
    for (const Bytes part : parts) batch.kept.insert(batch.kept.end(), part.begin(), part.end());
    if (std::ranges::find(backlog_, this) == backlog_.end()) backlog_.push_back(this);
    return batch;
  }

  // Sends the batches and then `parts`, which it leaves as the rest. Returns whether any bytes
  // left.
  bool write(std::span<Bytes> parts) {
    if (!is_open()) [[unlikely]] {
      // The way back opens first too: a receive may end with credit to send, and cannot wait.
      connector_.connect(peer, number_);
      connector_.connect(peer, way_back(number_));
      connector_.check();
      if (!is_open()) return false;
    }
    bool moved = false;
    while (!broken_) {
      const bool is_last = later_.empty() && first_.stable.empty();
      moved |= write_kept(is_last ? parts : std::span<Bytes>());
      if (first_.written < first_.kept.size()) break;
      if (!first_.stable.empty()) {
        const std::size_t count = sent(splicer_.send(socket_.fd, first_.stable));
        moved |= count;
        if (!(first_.stable = first_.stable.subspan(count)).empty()) break;
      }
      first_.kept.clear();
      first_.written = 0;
      if (is_last) break;
      std::swap(first_, later_);
    }
    return moved;
  }

  bool write_kept(std::span<Bytes> parts) {
    iovec pieces[3];
    msghdr message{};
    message.msg_iov = pieces;
    const auto add = [&](Bytes part) {
      if (part.empty()) return;
      pieces[message.msg_iovlen++] = {const_cast<std::byte*>(part.data()), part.size()};
    };
    const Bytes rest = Bytes(first_.kept).subspan(first_.written);
    add(rest);
    std::ranges::for_each(parts, add);
    if (!message.msg_iovlen) return false;
    const int flags = MSG_NOSIGNAL | (first_.stable.empty() ? 0 : MSG_MORE);
    const std::size_t count = sent(sendmsg(socket_.fd.get(), &message, flags));
    first_.written += std::min(count, rest.size());
    std::size_t beyond = count - std::min(count, rest.size());
    for (Bytes& part : parts) {
      const std::size_t taken = std::min(beyond, part.size());
      part = part.subspan(taken);
      beyond -= taken;
    }
    return count;
  }

  std::size_t sent(ssize_t result) {
    broken_ = result < 0 && !would_block();
    return std::max<ssize_t>(result, 0);
  }

  TcpConnector& connector_;
  const unsigned number_;
  const PeerSocket &socket_, &back_;
  Backlog& backlog_;
  Buffer local_;
  Batch first_, later_;
  Splicer splicer_;
  bool broken_ = false;
};

class TcpReceiver final : public Receiver {
 public:
  TcpReceiver(int peer, unsigned channel, unsigned number, TcpConnector& connector,
              std::size_t longest_message)
      : Receiver(peer, channel),
        connector_(connector),
        socket_(connector.socket_for(peer, number)),
        back_(connector.socket_for(peer, way_back(number))),
        longest_(longest_message) {
    has_own_memory = false;
  }

  void expect(const Header& header, std::byte* target) override {
    expected_ = header;
    target_ = target;
  }

  const Header* peek() override {
    // The sender writes nothing until the way back is open too.
    if (socket_.state() != PeerSocket::State::open || back_.state() != PeerSocket::State::open)
        [[unlikely]] {
      connector_.check();
      if (socket_.state() != PeerSocket::State::open) return nullptr;
    }
    if (!has_header_) {
      if (!fill(sizeof header_, target_ ? 0 : expected_.length)) return nullptr;
      std::memcpy(&header_, buffer_.data() + begin_, sizeof header_);
      begin_ += sizeof header_;
      has_header_ = true;
      header_.form = Form::staged;
    }
    if (header_.length > longest_) [[unlikely]] {
      broken_ = true;
      return nullptr;
    }
    if (!landing_ && target_ && end_ - begin_ < header_.length && header_.agrees(expected_)) {
      landing_ = target_;
      std::memcpy(landing_, buffer_.data() + begin_, landed_ = end_ - begin_);
      begin_ = end_;
    }
    if (!landing_) return fill(header_.length, 0) ? &header_ : nullptr;
    if (landed_ < header_.length) landed_ += read(landing_ + landed_, header_.length - landed_);
    return landed_ == header_.length ? &header_ : nullptr;
  }

  const std::byte* payload() override { return landing_ ? landing_ : buffer_.data() + begin_; }

  void copy_to(std::byte* target, std::size_t bytes) override {
    if (target != landing_) Receiver::copy_to(target, bytes);
  }
  void copy_non_temporal_to(std::byte* target, std::size_t bytes) override {
    if (target != landing_) Receiver::copy_non_temporal_to(target, bytes);
  }

  void release() override {
    if (!landing_) begin_ += header_.length;
    has_header_ = false;
    landing_ = target_ = nullptr;
    expected_.length = 0;
  }

  void watch(std::vector<pollfd>& fds) const override {
    if (socket_.state() != PeerSocket::State::open || broken_) return;
    fds.push_back({socket_.fd.get(), POLLIN, 0});
  }

  bool is_cut(Duration span) const override { return socket_.is_cut(span); }
  bool in_transit() const override {
    return socket_.state() != PeerSocket::State::unused && !broken();
  }
  bool broken() const override { return broken_ || socket_.state() == PeerSocket::State::failed; }

 private:
  static constexpr std::size_t kPayloadStart = 64;  // On a cache line.

  // Returns whether the buffer holds `bytes`, after reading up to `likely` more if it must.
  bool fill(std::size_t bytes, std::size_t likely) {
    const std::size_t held = end_ - begin_;
    if (held >= bytes) return true;
    const std::size_t start = kPayloadStart - (has_header_ ? 0 : sizeof header_);
    const std::size_t stop = start + bytes + likely + kReadAhead;
    if (stop > room_) {
      Buffer larger;
      std::copy_n(buffer_.data() + begin_, held, larger.at_least(room_ = stop) + start);
      buffer_ = std::move(larger);
    } else if (begin_ != start) {
      std::memmove(buffer_.data() + start, buffer_.data() + begin_, held);
    }
    begin_ = start;
    end_ = start + held;
    end_ += read(buffer_.data() + end_, stop - end_);
    return end_ - begin_ >= bytes;
  }

  std::size_t read(std::byte* target, std::size_t bytes) {
    if (broken_) return 0;
    const ssize_t count = recv(socket_.fd.get(), target, bytes, 0);
    if (count > 0) return count;
    broken_ = count == 0 || !would_block();
    return 0;
  }

  TcpConnector& connector_;
  const PeerSocket &socket_, &back_;
  const std::size_t longest_;
  Header header_, expected_{};
  bool has_header_ = false, broken_ = false;
  std::byte* target_ = nullptr;   // Where the expected payload may go.
  std::byte* landing_ = nullptr;  // Where this one is going, if not to the buffer.
  std::size_t landed_ = 0;
  Buffer buffer_;
  std::size_t room_ = 0, begin_ = 0, end_ = 0;
};

}  // namespace

std::unique_ptr<Sender> tcp_sender(int rank, int peer, unsigned channel, TcpConnector& connector,
                                   Pipes& pipes, Backlog& backlog) {
  return std::make_unique<TcpSender>(peer, channel, socket_number(rank, peer, channel), connector,
                                     pipes, backlog);
}

std::unique_ptr<Receiver> tcp_receiver(int rank, int peer, unsigned channel,
                                       TcpConnector& connector, std::size_t longest_message) {
  return std::make_unique<TcpReceiver>(peer, channel, socket_number(peer, rank, channel), connector,
                                       longest_message);
}

}  // namespace plait
