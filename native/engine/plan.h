// One rank's part of a verified schedule, as data. plait/compiler/binding.py makes it.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "kernels/quantization.h"
#include "transport/transport.h"

namespace plait {

struct Operand {
  Where where;
  std::uint32_t index;  // A block's position in its array, a chunk's in scratch, or a peer.
  std::uint32_t channel;
  bool quantized = false;  // Only in scratch and on wires.
  Sender* sender = nullptr;
  Receiver* receiver = nullptr;
  bool more = false;  // See Sender::post.

  // Null for a place.
  const Endpoint* endpoint() const { return sender ? static_cast<Endpoint*>(sender) : receiver; }
};

// The step waits until `lane` has finished `step`, in its own slice or `lag` slices before.
struct Dependency {
  std::uint32_t lane, step, lag;
};

struct Step {
  Action action;
  // What it moves is part `part` of a block as long as block `block` of table `side`.
  std::uint32_t side, block, part;
  std::uint32_t divisor;  // For an average.
  std::uint32_t loan;     // Numbers a lend and its reclaim alike.
  std::vector<Operand> sources, targets;
  std::vector<Dependency> after;
  // A place that holds what the step sends until the peers have received it.
  std::optional<Operand> stable = {};
  bool quantizes = false;  // It quantizes its result.
  // The next steps, up to this many in all, are the same move for further chunks. They run with
  // this one, and their chunks travel in its messages.
  std::uint32_t chunks = 1;
  // A reduction stores to this many of its targets, and the rest are sent from the first.
  std::uint32_t stores = 0;
  bool announces = false;  // Some of its receivers should be told what to expect.
  bool converts = false;   // It quantizes, or has a quantized operand.
};

struct Plan {
  std::string name;
  std::uint64_t digest;  // Of all that ranks must agree on.
  Protocol protocol;
  std::uint32_t parts;
  std::uint64_t slice_bytes;
  std::uint32_t input_blocks, output_blocks, scratch_chunks, loans;
  std::uint32_t widest_step;  // In operands.
  bool reduces, rounds_once;
  bool reads_output;
  // A rank knows the lengths of its own blocks only, so slices that are empty are left out.
  bool is_alltoallv;
  // The positions of the input and the output block that may be the same memory.
  std::optional<std::pair<std::uint32_t, std::uint32_t>> overlay;
  std::vector<std::vector<Step>> lanes;
  // With this, TCP makes zero-copy sends of stable payloads, and the call ends with that plan, a
  // barrier, twice. After the first, every payload has been received. After the second, no rank had
  // failed by then, and so let its caller change a payload that was still to be read.
  std::unique_ptr<Plan> closing_barrier = {};
  // For an alltoallv: an all-to-all of cells of this length, which runs first. See Opening.
  std::unique_ptr<Plan> opening = {};
  std::uint32_t cell_bytes = 0;
  bool tracks_ready_lanes = false;         // See ReadyLanes.
  bool pipelines = false;                  // See Pipeline.
  Precision precision = Precision::exact;  // Of its quantized operands.
  bool widens = false;  // Its "quantized" operands are partial sums, twice as long as plain ones.
  // It treats all elements of an array alike, whatever their places. See LayoutVote.
  bool is_elementwise = false;
  std::uint32_t threads = 1;  // The most that may work on it.
  // The lanes for each thread, in order. Groups share no channel, dependency, scratch chunk or part
  // of a block. Empty if there would be only one.
  std::vector<std::vector<std::uint32_t>> groups = {};
};

}  // namespace plait
