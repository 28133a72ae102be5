// The baseline that Plait's kernels are measured against: a sum of bfloat16, written by hand.
//
// It has Plait's constraints. Callers' arrays are private, so all data passes through a buffer of
// its receiver's, flags have the system's scope, and counters are on the device, so that a graph
// can be replayed. It spares itself the rest: arrays are aligned, their lengths divide, the number
// of ranks is known when it is compiled, each rank adds in its own order, and nothing checks that
// ranks make the same call.
//
// A block talks only to the block of the same number on each rank. In an *exchange* it sends to all
// peers and receives from all. A peer can thus be only one exchange ahead, and two slots for each
// sender need no acknowledgements. Peer k is the rank k places further on, and peer 0 is this one.

#include <cstdint>

#ifdef __CUDACC__
#include "device.h"
#else
#include "host.h"
#endif

constexpr int kMaxRanks = 8;
constexpr int kLine = 128 / sizeof(Vector);

// baseline/__init__.py has the same.
struct Call {
  Vector* buffers[kMaxRanks];  // Each rank's, zeroed at first and for one kernel only.
  const Vector* input;
  Vector* output;
  const uint32_t* stop;  // On the host. Once it is set, every wait ends.
  int64_t vectors;
  int32_t slice;  // The most vectors in a message.
  int32_t rank;
};

namespace {

// A block's part of a buffer: a line for its counter and one for each sender's flag, then slots.
constexpr int kHeader = kMaxRanks * kLine;

SHARED int64_t part_vectors(int ranks, int slice, bool ll) {
  return kHeader + int64_t{2} * ranks * slice * (ll ? 2 : 1);
}

// With LL every 8 bytes carry the exchange's number, and so nothing needs a flag or a fence.
template <int kRanks, bool kLL>
class Wire {
 public:
  DEVICE explicit Wire(const Call& call)
      : call_(call), part_(block_index() * part_vectors(kRanks, call.slice, kLL)) {
    number_ = *word(0, 0);
  }

  DEVICE int rank_of(int peer) const { return (call_.rank + peer) & (kRanks - 1); }

  // As part of the next exchange.
  DEVICE void send(int peer, int i, Vector data) const {
    Vector* to = slot(peer, kRanks - peer, number_ + 1) + i;
    if constexpr (kLL) {
      const uint64_t tag = uint64_t{number_ + 1} << 32;
      store_cells(to, {tag | uint32_t(data.low), tag | data.low >> 32});
      store_cells(to + call_.slice, {tag | uint32_t(data.high), tag | data.high >> 32});
    } else {
      *to = data;
    }
  }

  // Between the sends and the receives. A thread for each peer signals it, and waits for it.
  DEVICE void exchange() {
    ++number_;
    if constexpr (!kLL) {
      barrier();
#pragma unroll 1
      for (int peer = 1 + thread_index(); peer < kRanks; peer += kThreads) {
        store_release(word(peer, kRanks - peer), number_);
      }
#pragma unroll 1
      for (int peer = 1 + thread_index(); peer < kRanks; peer += kThreads) {
        int spins = 0;
        while (load_acquire(word(0, peer)) < number_ && keep_spinning(++spins)) continue;
      }
      barrier();
    }
  }

  // From all peers together. `data[0]` stays as it is.
  DEVICE void receive(int i, Vector (&data)[kRanks]) const {
    for (int spins = 1;; ++spins) {
      uint64_t stale = 0;
#pragma unroll
      for (int peer = 1; peer < kRanks; ++peer) {
        const Vector* from = slot(0, peer, number_) + i;
        if constexpr (kLL) {
          const Vector a = load_cells(from), b = load_cells(from + call_.slice);
          const uint64_t tag = uint64_t{number_} << 32;
          stale |= (a.low ^ tag) | (a.high ^ tag) | (b.low ^ tag) | (b.high ^ tag);
          data[peer] = {a.high << 32 | uint32_t(a.low), b.high << 32 | uint32_t(b.low)};
        } else {
          data[peer] = *from;
        }
      }
      if (!(stale >> 32) || !keep_spinning(spins)) return;
    }
  }

  // With LL no thread may go on to invite a peer's next message while another still reads.
  DEVICE void end_turn() const {
    if constexpr (kLL) barrier();
  }

  // Every thread has read the counter, since the block has had a turn, and so a barrier.
  DEVICE void close() const {
    if (thread_index() == 0) *word(0, 0) = number_;
  }

 private:
  // `owner` is a peer of this rank's, and `line` and `sender` are peers of the owner's.
  DEVICE uint32_t* word(int owner, int line) const {
    return reinterpret_cast<uint32_t*>(call_.buffers[rank_of(owner)] + part_ + line * kLine);
  }

  DEVICE Vector* slot(int owner, int sender, uint32_t number) const {
    const int index = (number & 1) * kRanks + sender;
    return call_.buffers[rank_of(owner)] + part_ + kHeader + index * call_.slice * (kLL ? 2 : 1);
  }

  DEVICE bool keep_spinning(int spins) const {
    relax();
    return spins % 1024 || !load_acquire(call_.stop);
  }

  const Call& call_;
  const int64_t part_;
  uint32_t number_;
};

// In float32.
template <int kRanks>
DEVICE uint64_t sum_of(const Vector (&terms)[kRanks], uint64_t Vector::* half) {
  float sums[4];
#pragma unroll
  for (int k = 0; k < 4; ++k) {
#pragma unroll
    for (int rank = 0; rank < kRanks; ++rank) {
      const uint32_t pair = terms[rank].*half >> (k / 2 * 32);
      const float term = as_float(k % 2 ? pair & 0xFFFF0000 : pair << 16);
      sums[k] = rank ? sums[k] + term : term;
    }
  }
  return uint64_t{round_pair(sums[2], sums[3])} << 32 | round_pair(sums[0], sums[1]);
}

// A block's loop over `n` rows of vectors. A thread has up to eight loads in flight before it
// stores. With LL it has one row's, since it polls them.
template <bool kLL, int kWidth, class Load, class Store>
DEVICE void for_rows(int n, Load load, Store store) {
  constexpr int kRows = kLL ? 1 : 8 / kWidth;
#pragma unroll 1
  for (int first = thread_index(); first < n; first += kRows * kThreads) {
    Vector rows[kRows][kWidth];
#pragma unroll
    for (int k = 0; k < kRows; ++k) {
      if (first + k * kThreads < n) load(first + k * kThreads, rows[k]);
    }
#pragma unroll
    for (int k = 0; k < kRows; ++k) {
      if (first + k * kThreads < n) store(first + k * kThreads, rows[k]);
    }
  }
}

template <int kRanks, bool kLL, bool kTwoShot>
KERNEL all_reduce(PARAMETER Call call) {
  const int64_t share = kTwoShot ? call.vectors / kRanks : call.vectors;
  const int64_t even = (share + blocks() * kLine - 1) / (blocks() * kLine) * kLine;
  const int slice = even < call.slice ? even : call.slice;
  const int64_t first = int64_t{slice} * block_index();
  if (first >= share) return;
  Wire<kRanks, kLL> wire(call);
  const auto to_peers = [&](auto each) {
#pragma unroll
    for (int peer = 1; peer < kRanks; ++peer) each(peer);
  };
  for (int64_t at = first; at < share; at += int64_t{slice} * blocks()) {
    const int n = share - at < slice ? share - at : slice;
    const Vector* input = call.input + at;
    Vector* output = call.output + at;
    const int64_t own = kTwoShot ? call.rank * share : 0;

    for_rows<kLL, (kTwoShot ? kRanks : 1)>(
        n,
        [&](int i, auto& row) {
          if constexpr (kTwoShot) {
            to_peers([&](int peer) { row[peer] = input[wire.rank_of(peer) * share + i]; });
          } else {
            row[0] = input[i];
          }
        },
        [&](int i, auto& row) {
          to_peers([&](int peer) { wire.send(peer, i, row[kTwoShot ? peer : 0]); });
        });
    wire.exchange();
    for_rows<kLL, kRanks>(
        n,
        [&](int i, auto& row) {
          row[0] = input[own + i];
          wire.receive(i, row);
        },
        [&](int i, auto& row) {
          const Vector sum = {sum_of(row, &Vector::low), sum_of(row, &Vector::high)};
          if constexpr (kTwoShot) to_peers([&](int peer) { wire.send(peer, i, sum); });
          output[own + i] = sum;
        });
    if constexpr (kTwoShot) {
      wire.exchange();
      for_rows<kLL, kRanks>(
          n, [&](int i, auto& row) { wire.receive(i, row); },
          [&](int i, auto& row) {
            to_peers([&](int peer) { output[wire.rank_of(peer) * share + i] = row[peer]; });
          });
    }
    wire.end_turn();
  }
  wire.close();
}

using Kernel = void (*)(Call);

template <int kRanks>
Kernel kernel_for(bool ll, bool two_shot) {
  if (ll) return two_shot ? all_reduce<kRanks, true, true> : all_reduce<kRanks, true, false>;
  return two_shot ? all_reduce<kRanks, false, true> : all_reduce<kRanks, false, false>;
}

Kernel kernel_for(int ranks, bool ll, bool two_shot) {
  return (ranks == 2 ? kernel_for<2> : ranks == 4 ? kernel_for<4> : kernel_for<8>)(ll, two_shot);
}

}  // namespace

// For 2, 4 or 8 ranks. Those that give text give null, or else CUDA's error.
extern "C" {

int64_t baseline_buffer_bytes(int ranks, int ll, int blocks, int slice) {
  return blocks * part_vectors(ranks, slice, ll) * sizeof(Vector);
}

const char* baseline_load(int ranks, int ll, int two_shot) {
  return load(kernel_for(ranks, ll, two_shot));
}

const char* baseline_launch(int ranks, int ll, int two_shot, int blocks, const Call* call,
                            void* stream) {
  return launch(kernel_for(ranks, ll, two_shot), blocks, *call, stream);
}
}
