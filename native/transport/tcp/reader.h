// Reads one data socket for all the communicators that share it.
//
// Whoever wants a message reads on until it comes. What it meets for other contexts it sets aside
// in their inboxes. With one context at work, nothing is set aside, and nothing copied.
#pragma once

#include <list>
#include <memory>
#include <mutex>
#include <unordered_map>

#include "system/buffer.h"
#include "transport/context.h"
#include "transport/tcp/connector.h"
#include "transport/tcp/wire.h"

namespace plait {

// Any thread may use it.
class SocketReader {
 public:
  struct Message {
    Header header;
    const std::byte* payload;  // In `memory`, the reader's buffer or the caller's array.
    Buffer memory = {};
  };

  // One context's messages. Only the reader looks inside.
  struct Inbox {
    std::uint64_t context;
    Doorbell* doorbell;  // Null once the context has closed.
    std::list<Message> messages = {};
    std::size_t bytes = 0;
    bool is_paused = false, is_waiting = false;
  };

  // See Receiver::expect.
  struct Expected {
    Header header{};
    std::byte* target = nullptr;
  };

  // `is_broken` holds only if there is no message, and none can come.
  struct Found {
    const Message* message;
    bool is_broken;
  };

  SocketReader(PeerSocket& socket, const OpenContexts& contexts, Notify notify)
      : socket_(socket), contexts_(contexts), notify_(std::move(notify)) {}

  std::shared_ptr<Inbox> open(std::uint64_t context);

  // For a context that is no longer open. What is there or comes later for it is dropped.
  void close(std::uint64_t context);

  // The next message, once all of it is here. It stays as it is until it is released.
  Found peek(Inbox&, const Expected&);
  void release(Inbox&);

  // Sets aside all that the socket holds.
  void drain();

 private:
  // These need the mutex.
  const std::shared_ptr<Inbox>& find(std::uint64_t context);
  bool read_message(Inbox* own, const Expected&);
  void land(std::byte* target);
  void deliver(const Inbox* own);
  void wake_waiters();
  bool fill(std::size_t bytes, std::size_t likely);
  std::size_t read(std::byte* target, std::size_t bytes);

  PeerSocket& socket_;
  const OpenContexts& contexts_;
  const Notify notify_;

  std::mutex mutex_;
  std::unordered_map<std::uint64_t, std::shared_ptr<Inbox>> inboxes_;
  std::vector<Inbox*> waiters_;  // They found no message, and may be asleep on the socket.
  bool broken_ = false;

  Buffer buffer_;
  std::size_t room_ = 0, begin_ = 0, end_ = 0;
  Message* borrower_ = nullptr;  // Its payload is in the buffer.

  // The message that is being read.
  WireHeader wire_;
  bool has_header_ = false;
  Inbox* addressee_ = nullptr;    // Null if it is to be dropped.
  std::byte* landing_ = nullptr;  // Where its payload is going, if not to the buffer.
  std::size_t landed_ = 0;
  Buffer aside_;  // Holds the payload if that is being set aside.
};

}  // namespace plait
