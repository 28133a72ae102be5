#include "transport/tcp/writer.h"

#include <algorithm>

namespace plait {

namespace {

// A system call costs as much as copying tens of kilobytes, so short messages that follow each
// other leave together.
constexpr std::size_t kShortBytes = 16 * 1024;
constexpr std::size_t kBatchBytes = 64 * 1024;

// Below this, a copy costs less than the further system calls that would save it.
constexpr std::size_t kZeroCopyFrom = 32 * 1024;

// More than the kernels at both ends hold of one socket, unless they are tuned for long lines.
constexpr std::uint64_t kMaxSocketBytes = 64 << 20;

// All contexts that are stuck on a socket would ask.
constexpr Duration kBetweenDrains = 1ms;

// In the place of a payload whose call has failed. The kernel may read it at any later time.
std::byte zeros[kLongestTcpMessage];

}  // namespace

// The verifier counts on room for two messages, which the kernel's buffers do not promise.
bool SocketWriter::has_room(const Outbox& outbox) {
  std::lock_guard lock(mutex_);
  return (outbox.batches < kConnectionCapacity || outbox.bytes < 2 * kBatchBytes) &&
         !paused_.contains(outbox.context);
}

void SocketWriter::note_post(const Outbox& outbox, const Header& header) {
  const std::uint64_t before = std::exchange(latest_context_, outbox.context);
  if (before && before != outbox.context) posted_since_switch_ = 0;
  if (posted_since_switch_) *posted_since_switch_ += sizeof(WireHeader) + header.length;
}

void SocketWriter::post(Outbox& outbox, const Header& header, const std::byte* payload, bool more,
                        bool is_open) {
  const WireHeader wire{outbox.context, header};
  Bytes parts[] = {std::as_bytes(std::span(&wire, 1)), {payload, header.length}};
  std::lock_guard lock(mutex_);
  note_post(outbox, header);
  if (is_open && (!more || header.length > kShortBytes || outbox.bytes >= kBatchBytes)) {
    write(&outbox, parts);
  }
  if (parts[0].empty() && parts[1].empty() && !socket_.stream.has_unsent()) {
    ++outbox.sent;
  } else {
    keep(outbox, parts).has_begun |= parts[0].size() < sizeof wire;
  }
}

void SocketWriter::post_stable(Outbox& outbox, const Header& header, const std::byte* payload,
                               bool is_open) {
  if (header.length < kZeroCopyFrom) return post(outbox, header, payload, false, is_open);
  const WireHeader wire{outbox.context, header};
  const Bytes parts[] = {std::as_bytes(std::span(&wire, 1))};
  std::lock_guard lock(mutex_);
  note_post(outbox, header);
  Batch& batch = keep(outbox, parts);
  batch.stable = {payload, header.length};
  batch.bytes += header.length;
  outbox.bytes += header.length;
  if (is_open) write(&outbox, {});
}

SocketWriter::Batch& SocketWriter::keep(Outbox& outbox, std::span<const Bytes> parts) try {
  if (queue_.empty() || queue_.back().owner != &outbox || queue_.back().bytes >= kBatchBytes ||
      !queue_.back().stable.empty()) {
    if (spare_.empty()) spare_.emplace_back();
    queue_.splice(queue_.end(), spare_, spare_.begin());
    queue_.back().owner = &outbox;
    ++outbox.batches;
  }
  Batch& batch = queue_.back();
  for (const Bytes part : parts) {
    batch.kept.insert(batch.kept.end(), part.begin(), part.end());
    batch.bytes += part.size();
    outbox.bytes += part.size();
  }
  ++batch.messages;
  return batch;
} catch (const std::bad_alloc&) {
  broken_ = true;  // Or the peer would take later bytes for the rest of this message.
  throw;
}

bool SocketWriter::flush(const Outbox& outbox) {
  std::lock_guard lock(mutex_);
  return write(&outbox, {});
}

// Sends the batches and then `parts`, which it leaves as the rest. Returns whether any bytes left.
bool SocketWriter::write(const Outbox* own, std::span<Bytes> parts) {
  const auto has_parts = [&] { return !std::ranges::all_of(parts, &Bytes::empty); };
  Stream& stream = socket_.stream;
  bool moved = stream.has_unsent() && taken(stream.flush());
  while (!broken_ && !stream.has_unsent()) {
    if (queue_.empty()) return (has_parts() && write_kept({}, parts, false)) || moved;
    Batch& batch = queue_.front();
    const bool is_last = queue_.size() == 1 && batch.stable.empty();
    const Bytes rest = Bytes(batch.kept).subspan(batch.written);
    std::size_t count = 0;
    if (!rest.empty()) {
      count = write_kept(rest, is_last ? parts : std::span<Bytes>(), !batch.stable.empty());
      batch.written += std::min(count, rest.size());
    }
    if (batch.written == batch.kept.size() && !batch.stable.empty()) {
      const ssize_t result = splicer_.send(stream, batch.stable);
      if (result < 0 && errno == EFAULT) {
        batch.kept.insert(batch.kept.end(), batch.stable.begin(), batch.stable.end());
        batch.stable = {};
      }
      const std::size_t spliced = taken(result);
      batch.stable = batch.stable.subspan(spliced);
      count += spliced;
    }
    moved |= count;
    batch.has_begun |= count;
    if (batch.written < batch.kept.size() || !batch.stable.empty() || stream.has_unsent()) break;
    end_batch(own);
    if (is_last && !rest.empty()) break;
  }
  return moved;
}

std::size_t SocketWriter::write_kept(Bytes kept, std::span<Bytes> parts, bool has_more) {
  iovec pieces[3];
  std::size_t used = 0;
  const auto add = [&](Bytes part) {
    if (part.empty()) return;
    pieces[used++] = {const_cast<std::byte*>(part.data()), part.size()};
  };
  add(kept);
  std::ranges::for_each(parts, add);
  const std::size_t count = taken(socket_.stream.send({pieces, used}, has_more));
  std::size_t beyond = count - std::min(count, kept.size());
  for (Bytes& part : parts) {
    const std::size_t gone = std::min(beyond, part.size());
    part = part.subspan(gone);
    beyond -= gone;
  }
  return count;
}

void SocketWriter::end_batch(const Outbox* own) {
  Batch& batch = queue_.front();
  if (Outbox* owner = batch.owner) {
    owner->bytes -= batch.bytes;
    owner->sent += batch.messages;
    owner->batches.fetch_sub(1, std::memory_order_release);
    if (owner != own) owner->doorbell.ring();
  }
  batch.kept.clear();
  batch = {.kept = std::move(batch.kept)};
  if (spare_.size() < kConnectionCapacity)
    return spare_.splice(spare_.end(), queue_, queue_.begin());
  queue_.pop_front();
}

// Memory that the kernel cannot read is no fault of the socket's. It is copied, as on any other
// transport, which works or else ends the process with the signal that any reader would get.
std::size_t SocketWriter::taken(ssize_t result) {
  if (result < 0 && !would_block() && errno != EFAULT) broken_ = true;
  has_moved_ |= result > 0;
  return std::max<ssize_t>(result, 0);
}

void SocketWriter::allow_drains() {
  std::lock_guard lock(mutex_);
  posted_since_switch_ = 0;
}

void SocketWriter::ask_for_drain_if_stuck() {
  std::lock_guard lock(mutex_);
  if (std::exchange(has_moved_, false)) return;
  if (posted_since_switch_.value_or(kMaxSocketBytes) >= kMaxSocketBytes) return;
  const Time now = Clock::now();
  if (now - asked_at_ < kBetweenDrains) return;
  asked_at_ = now;
  ask_for_drain();
}

// Whoever receives zeros cannot end its call: see Plan::closing_barrier.
void SocketWriter::close(Outbox& outbox) {
  std::lock_guard lock(mutex_);
  std::erase_if(queue_, [&](Batch& batch) {
    if (batch.owner != &outbox) return false;
    batch.owner = nullptr;
    batch.stable = {zeros, batch.stable.size()};
    return !batch.has_begun;
  });
}

void SocketWriter::set_paused(std::uint64_t context, bool is_paused) {
  std::lock_guard lock(mutex_);
  if (is_paused) {
    paused_.insert(context);
  } else {
    paused_.erase(context);
  }
}

std::uint64_t SocketWriter::sent(const Outbox& outbox) {
  std::lock_guard lock(mutex_);
  return outbox.sent;
}

}  // namespace plait
