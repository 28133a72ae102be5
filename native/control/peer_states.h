// What a rank knows of its peers, from the frames on their control sockets.
#pragma once

#include <optional>
#include <vector>

#include "control/frames.h"

namespace plait {

// A peer that left before it had a control socket could not say why. Others get this long to pass
// that on.
inline constexpr Duration kHearsayGrace = 200ms;

// How a peer left, or its control socket ended. Only the first proves that the peer has let go of
// the communicator.
enum class Ending : std::uint8_t {
  none,
  closed,     // By the peer or its kernel, after all that it had sent.
  reset,      // By an error, which may be the network's.
  unreached,  // It never opened.
};

struct PeerState {
  bool has_socket = false;  // Its control socket is open, has been, or is opening.
  Ending ending = Ending::none;
  Time left;                     // From when it counts as having left.
  bool silent = false;           // It has left heartbeats unanswered for their timeout.
  std::optional<Record> record;  // The latest.
  std::optional<std::vector<Record>> goodbye;
  std::optional<std::vector<SentCount>> sent;  // From a goodbye, even a belated one.
  std::optional<FailureCause> cause;
  std::optional<Tally> tally;  // The latest.
  Time cause_at, answered;     // When `cause` came, and when its latest report did.
  std::uint64_t issued = 0;    // At least. Exactly, after a goodbye.

  bool has_left() const { return ending != Ending::none; }
};

struct PeerStates {
  std::vector<PeerState> peers;
  std::optional<Failure> failure;  // The one that stops the earliest collective.
};

}  // namespace plait
