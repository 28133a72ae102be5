// What travels on a data socket, and the notices that regulate it.
#pragma once

#include <cerrno>
#include <functional>

#include "transport/transport.h"

namespace plait {

// It precedes each payload.
struct WireHeader {
  std::uint64_t context;  // The receiver's.
  Header header;
};

inline constexpr std::size_t kLongestTcpMessage = 1 << 20;

// Communicators share a socket, so one's messages may stand in another's way. These notices clear
// the way, in bounded memory. They go over the control socket, and only when they are needed.
struct FlowNotice {
  enum class Kind : std::uint8_t {
    pause,   // To the sender: much has been set aside for this context, so send it no more.
    resume,  // To the sender: go on.
    drain,   // To the receiver: read this socket, although none of your calls is doing so.
  };

  Kind kind;
  std::uint32_t socket;  // Its number.
  std::uint64_t context;
};

// Sends a notice about one socket to the process at its other end. It takes only a lock of its own.
using Notify = std::function<void(FlowNotice::Kind, std::uint64_t context)>;

inline bool would_block() { return errno == EAGAIN || errno == EINTR; }

}  // namespace plait
