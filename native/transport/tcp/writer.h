// Writes one data socket for all the communicators that share it.
//
// What the kernel has no room for waits in one queue, where each context may have only a little. So
// contexts take turns, and whoever needs its own messages to leave writes those ahead of them too.
#pragma once

#include <list>
#include <mutex>
#include <set>
#include <span>

#include "transport/context.h"
#include "transport/tcp/connector.h"
#include "transport/tcp/splicer.h"
#include "transport/tcp/wire.h"

namespace plait {

// Any thread may use it.
class SocketWriter {
 public:
  // One context's part of the queue. Only the writer changes it.
  struct Outbox {
    const std::uint64_t context;  // The receiver's.
    Doorbell& doorbell;
    // With release, so that whoever reads zero knows that the writer is done with its payloads.
    std::atomic<std::size_t> batches = 0;
    std::size_t bytes = 0;
    std::uint64_t sent = 0;  // Messages that the kernel has taken all of.
  };

  SocketWriter(PeerSocket& socket, Pipes& pipes, Notify notify)
      : socket_(socket), notify_(std::move(notify)), splicer_(pipes) {}

  bool has_room(const Outbox&);

  // See Sender::post and post_stable. These only queue while `is_open` is false.
  void post(Outbox&, const Header&, const std::byte* payload, bool more, bool is_open);
  void post_stable(Outbox&, const Header&, const std::byte* payload, bool is_open);

  // Returns whether any bytes left.
  bool flush(const Outbox&);

  // For one that is about to sleep with bytes unsent. They may be stuck behind another context's.
  void ask_for_drain_if_stuck();
  void allow_drains();  // As if another context had just posted.
  void ask_for_drain() const { notify_(FlowNotice::Kind::drain, 0); }

  // Drops what has not begun to leave. The rest of the stream must stay whole for the others.
  void close(Outbox&);

  void set_paused(std::uint64_t context, bool);

  std::uint64_t sent(const Outbox&);
  bool broken() const { return broken_; }

 private:
  using Bytes = std::span<const std::byte>;

  // Whole messages that the kernel has not yet taken all of. The last payload may be the caller's.
  // A batch stays while the stream holds any of its ciphertext, even with none of its own bytes
  // left.
  struct Batch {
    Outbox* owner = nullptr;  // Null once that has closed.
    std::vector<std::byte> kept = {};
    std::size_t written = 0;  // Of `kept`.
    Bytes stable = {};
    std::size_t bytes = 0, messages = 0;
    bool has_begun = false;
  };

  // These need the mutex.
  void note_post(const Outbox&, const Header&);
  Batch& keep(Outbox&, std::span<const Bytes> parts);
  bool write(const Outbox* own, std::span<Bytes> parts);
  std::size_t write_kept(Bytes kept, std::span<Bytes> parts, bool has_more);
  void end_batch(const Outbox* own);
  std::size_t taken(ssize_t result);

  PeerSocket& socket_;
  const Notify notify_;
  std::atomic<bool> broken_ = false;

  std::mutex mutex_;
  std::list<Batch> queue_, spare_;
  Splicer splicer_;
  std::set<std::uint64_t> paused_;
  std::uint64_t latest_context_ = 0;
  std::optional<std::uint64_t> posted_since_switch_;  // In bytes, once there has been a switch.
  Time asked_at_;                                     // For a drain.
  bool has_moved_ = true;                             // Since a sender last went to sleep.
};

}  // namespace plait
