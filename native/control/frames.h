// What ranks tell each other about calls and failures, and how it is encoded on a control socket.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "control/failure.h"
#include "control/rank_status.h"
#include "transport/tcp/wire.h"

namespace plait {

// Asks for a Report on the collective of this number, or on none. It is the heartbeat too.
struct Probe {
  std::uint64_t subject = 0;
};

struct Record {
  std::uint64_t subject = 0;
  std::uint64_t digest = 0;
  std::string call;  // Empty if the rank has not made that call, or no longer knows it.
};

struct Report {
  Record record;
  RankStatus status;
};

// The last frame of a rank that closes: the answers to the probes that may yet come.
struct Goodbye {
  std::vector<Record> records = {};
  RankStatus status = {};
  std::vector<SentCount> sent = {};  // To the rank that gets this frame.
  // It only answers a frame that came after the close, and says nothing more.
  std::uint8_t is_belated = false;
};

// Why another communicator of the rank has failed. If the rank then leaves this one, its peers
// blame the ranks at fault and not it.
struct FailureCause {
  std::vector<int> ranks;       // Those at fault, as far as they are in this communicator.
  std::string detail;           // Empty to withdraw an earlier cause.
  std::uint8_t silent = false;  // Those ranks have not left, as far as is known.
};

// From one rank's Python to all others'. It travels after a failure too.
struct ControlMessage {
  std::string text;
};

// A communicator, as `plait status` finds it.
struct ListingEntry {
  std::uint64_t context = 0;
  std::uint32_t size = 0;
  std::uint32_t first_process = 0;  // These two are the same for all its ranks, and so name it.
  std::uint64_t first_context = 0;
  std::vector<std::uint32_t> processes = {}, ranks = {};  // Of its members on this host.
};

// The answer to `plait status` for a pool.
struct Listing {
  std::vector<ListingEntry> entries;
};

// The answer to `plait status` for a communicator.
struct Overview {
  std::string name;
  std::vector<std::string> history;  // This rank's last calls, the oldest first.
  std::vector<RankStatus> statuses;
};

// What a rank that closes has done, for one peer to compare with its own. See engine/leaving.cpp.
struct Tally {
  std::uint8_t is_final = false;  // Otherwise the rank goes on, and this is only an answer.
  std::uint8_t wants_answer = false;
  std::uint64_t sent = 0, received = 0;  // Eager messages, to and from that peer.
  std::uint64_t issued = 0;              // The number of its latest collective.
  Record finished = {};                  // The latest that its engine has run to the end.
};

using Frame = std::variant<Probe, Report, Failure, Goodbye, FailureCause, ControlMessage, Overview,
                           Tally, FlowNotice, Listing>;

std::string encode(const Frame&);

// Takes the first frame off `bytes`, if all of it is there. Throws on anything that is not a frame
// for a communicator of `ranks` ranks.
std::optional<Frame> decode(std::string& bytes, int ranks);

// On a control socket, this precedes each frame. With no context, the frame is about the pool.
struct Addressing {
  std::uint64_t to = 0, from = 0;
};

std::string address(Addressing, const std::string& frame);

// Takes the first addressed frame off `bytes`, if all of it is there. Throws if it is too long.
std::optional<std::pair<Addressing, std::string>> take_addressed(std::string& bytes);

bool is_goodbye(const std::string& frame);

}  // namespace plait
