#include "transport/tcp/reader.h"

#include <sys/epoll.h>

#include <algorithm>
#include <cstring>

namespace plait {

namespace {

// A system call costs as much as copying tens of kilobytes, so a read takes in a little more than
// it needs.
constexpr std::size_t kReadAhead = 8 * 1024;

constexpr std::size_t kPayloadStart = 64;  // On a cache line.

// A sender goes on while its receiver holds less than this. The verifier counts on the room.
constexpr std::size_t kMessageOverhead = 128;
constexpr std::size_t kResumeBelow = kConnectionCapacity * (kLongestTcpMessage + kMessageOverhead);
constexpr std::size_t kPauseFrom = 2 * kResumeBelow;

// With this much in all of a process's inboxes, each gets only the room that it must have.
constexpr std::size_t kCrowdedFrom = 64 << 20;
std::atomic<std::size_t> bytes_in_process = 0;

bool holds_enough(const SocketReader::Inbox& inbox, std::size_t limit) {
  return inbox.bytes >= limit || (inbox.messages.size() >= kConnectionCapacity &&
                                  bytes_in_process.load(std::memory_order_relaxed) >= kCrowdedFrom);
}

void count(SocketReader::Inbox& inbox, std::ptrdiff_t bytes) {
  inbox.bytes += bytes;
  bytes_in_process.fetch_add(bytes, std::memory_order_relaxed);
}

// The control thread has other things to do. A sender that is still held up asks again.
constexpr std::size_t kMaxDrainedBytes = 4 << 20;

void ring(SocketReader::Inbox& inbox) {
  if (inbox.arrivals) std::exchange(inbox.arrivals, nullptr)->add(inbox.lane);
  inbox.doorbell->ring();
}

}  // namespace

const std::shared_ptr<SocketReader::Inbox>& SocketReader::find(std::uint64_t context) {
  static const std::shared_ptr<Inbox> kNone;
  if (const auto found = inboxes_.find(context); found != inboxes_.end()) return found->second;
  Doorbell* doorbell = contexts_.find(context);
  if (!doorbell) return kNone;
  return inboxes_[context] = std::make_shared<Inbox>(Inbox{context, doorbell});
}

std::shared_ptr<SocketReader::Inbox> SocketReader::open(std::uint64_t context) {
  std::lock_guard lock(mutex_);
  const std::shared_ptr<Inbox>& inbox = find(context);
  return inbox ? inbox : std::make_shared<Inbox>(Inbox{context, nullptr});
}

void SocketReader::close(std::uint64_t context) {
  std::lock_guard lock(mutex_);
  const auto found = inboxes_.find(context);
  if (found == inboxes_.end()) return;
  Inbox& inbox = *found->second;
  if (has_header_ && addressee_ == &inbox) {
    addressee_ = nullptr;
    if (landing_) landing_ = aside_.at_least(wire_.header.length);
  }
  if (!inbox.messages.empty() && borrower_ == &inbox.messages.front()) borrower_ = nullptr;
  if (inbox.is_paused) notify_(FlowNotice::Kind::resume, context);
  std::erase(waiters_, &inbox);
  count(inbox, -inbox.bytes);
  inbox = {context, nullptr};
  inboxes_.erase(found);
}

SocketReader::Found SocketReader::peek(Inbox& inbox, const Expected& expected) {
  std::lock_guard lock(mutex_);
  if (!inbox.messages.empty()) return {&inbox.messages.front(), false};
  if (!inbox.doorbell) return {nullptr, false};
  while (read_message(&inbox, expected)) {
    if (inbox.messages.empty()) continue;
    // What was read ahead may be another's, and `poll` will not show it.
    if (begin_ != end_ || socket_.stream.has_buffered()) wake_waiters();
    return {&inbox.messages.front(), false};
  }
  if (!std::exchange(inbox.is_waiting, true)) waiters_.push_back(&inbox);
  return {nullptr, broken_};
}

void SocketReader::release(Inbox& inbox) {
  std::lock_guard lock(mutex_);
  const Message& message = inbox.messages.front();
  if (borrower_ == &message) borrower_ = nullptr;
  count(inbox, -(message.header.length + kMessageOverhead));
  inbox.messages.pop_front();
  if (inbox.is_paused && !holds_enough(inbox, kResumeBelow)) {
    inbox.is_paused = false;
    notify_(FlowNotice::Kind::resume, inbox.context);
  }
}

bool SocketReader::report_to(Inbox& inbox, Arrivals& arrivals, std::uint32_t lane,
                             const Descriptor& epoll) {
  std::lock_guard lock(mutex_);
  if (!inbox.is_waiting || !inbox.messages.empty() || broken_) return false;
  if (!is_armed_) {
    epoll_event event{EPOLLIN | EPOLLONESHOT, {.ptr = this}};
    const int change = is_in_epoll_ ? EPOLL_CTL_MOD : EPOLL_CTL_ADD;
    if (epoll_ctl(epoll.get(), change, socket_.stream.fd().get(), &event)) return false;
    is_in_epoll_ = is_armed_ = true;
  }
  inbox.arrivals = &arrivals;
  inbox.lane = lane;
  return true;
}

void SocketReader::note_event() {
  std::lock_guard lock(mutex_);
  is_armed_ = false;
  wake_waiters();
}

void SocketReader::drain() {
  std::lock_guard lock(mutex_);
  if (socket_.state() != PeerSocket::State::open) return;
  for (std::size_t bytes = 0; read_message(nullptr, {});) {
    if ((bytes += wire_.header.length + kMessageOverhead) > kMaxDrainedBytes) return wake_waiters();
  }
}

void SocketReader::wake_waiters() {
  for (Inbox* waiter : waiters_) {
    waiter->is_waiting = false;
    ring(*waiter);
  }
  waiters_.clear();
}

// Returns whether a message has ended, whoever's it is. `own` is empty, or null.
bool SocketReader::read_message(Inbox* own, const Expected& expected) {
  if (!has_header_) {
    if (!fill(sizeof wire_, expected.target ? 0 : expected.header.length)) return false;
    std::memcpy(&wire_, buffer_.data() + begin_, sizeof wire_);
    if (wire_.header.length > kLongestTcpMessage) [[unlikely]] {
      broken_ = true;
      return false;
    }
    begin_ += sizeof wire_;
    has_header_ = true;
    wire_.header.form = Form::staged;
    addressee_ = own && own->context == wire_.context ? own : find(wire_.context).get();
  }
  const std::size_t length = wire_.header.length;
  if (!landing_ && addressee_ && length) {
    const bool is_here = end_ - begin_ >= length;
    if (addressee_ != own || (is_here && borrower_)) {
      land(aside_.at_least(length));
    } else if (!is_here && expected.target && wire_.header.agrees(expected.header)) {
      land(expected.target);
    }
  }
  if (landing_ && landed_ < length) landed_ += read(landing_ + landed_, length - landed_);
  if (landing_ ? landed_ < length : !fill(length, 0)) return false;
  deliver(own);
  return true;
}

void SocketReader::land(std::byte* target) {
  landed_ = std::min<std::size_t>(end_ - begin_, wire_.header.length);
  std::memcpy(landing_ = target, buffer_.data() + begin_, landed_);
  begin_ += landed_;
}

void SocketReader::deliver(const Inbox* own) {
  const Header& header = wire_.header;
  if (addressee_) {
    Inbox& inbox = *addressee_;
    Message& message =
        inbox.messages.emplace_back(Message{header, landing_ ? landing_ : buffer_.data() + begin_});
    message.memory = std::move(aside_);
    if (!landing_ && header.length) borrower_ = &message;
    if (&inbox != own) ring(inbox);
    count(inbox, header.length + kMessageOverhead);
    if (!inbox.is_paused && holds_enough(inbox, kPauseFrom)) {
      inbox.is_paused = true;
      notify_(FlowNotice::Kind::pause, inbox.context);
    }
  }
  if (!landing_) begin_ += header.length;
  aside_ = {};
  landing_ = nullptr;
  has_header_ = false;
}

// Returns whether the buffer holds `bytes`, after reading up to `likely` more if it must.
bool SocketReader::fill(std::size_t bytes, std::size_t likely) {
  const std::size_t held = end_ - begin_;
  if (held >= bytes) return true;
  const std::size_t start = kPayloadStart - (has_header_ ? 0 : sizeof wire_);
  const std::size_t stop = start + bytes + likely + kReadAhead;
  if (stop > room_ || borrower_) {
    Buffer other;
    std::copy_n(buffer_.data() + begin_, held, other.at_least(stop) + start);
    room_ = stop;
    if (borrower_) std::exchange(borrower_, nullptr)->memory = std::move(buffer_);
    buffer_ = std::move(other);
  } else if (begin_ != start) {
    std::memmove(buffer_.data() + start, buffer_.data() + begin_, held);
  }
  begin_ = start;
  end_ = start + held;
  end_ += read(buffer_.data() + end_, stop - end_);
  return end_ - begin_ >= bytes;
}

std::size_t SocketReader::read(std::byte* target, std::size_t bytes) {
  if (broken_) return 0;
  const ssize_t got = socket_.stream.recv(target, bytes);
  if (got > 0) return got;
  if (got < 0 && errno == EFAULT && landing_ && landing_ != aside_.data()) {
    // The caller's array, which is no fault of the socket's. See SocketWriter::taken.
    std::byte* room = aside_.at_least(wire_.header.length);
    std::copy_n(std::exchange(landing_, room), landed_, room);
    return read(room + landed_, bytes);
  }
  broken_ = got == 0 || !would_block();
  return 0;
}

}  // namespace plait
