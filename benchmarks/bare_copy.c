// The limit of the calls that only move data: two pinned processes copy the same bytes between the
// same private arrays, with no checks, no headers, no deadlines and no Python between calls.
//
// Bytes reach another process either through shared memory, with two copies, or through the
// kernel, with one. The comparison runs each form that suits a size, and takes the best.

#define _GNU_SOURCE
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>
#include <sys/uio.h>
#include <unistd.h>
#ifdef __SSE2__
#include <emmintrin.h>
#endif

enum Form { STAGED, NON_TEMPORAL, SWAPPED, READ, HALVES, WRITE };

enum { SLOTS = 8, MAX_SLICE = 128 << 10, APART = 256, LINE = 64 };

typedef _Atomic uint64_t Counter;

// One rank's part of a call. Any length may be zero. The local copy is as long as a message.
typedef struct {
  char *sent, *received, *local_from, *local_to;
  size_t sent_bytes, received_bytes, local_bytes;
} Move;

// What one rank publishes. The ranks map two of these, which are zero at first.
typedef struct {
  _Alignas(APART) Counter filled;   // Slices that it has put into its own ring.
  _Alignas(APART) Counter emptied;  // Slices that it has taken from the peer's.
  _Alignas(APART) Counter step;     // Meetings so far, in the forms that go in lockstep.
  char *sent, *received;
  pid_t pid;
  _Alignas(APART) char ring[SLOTS * MAX_SLICE];
} Side;

static inline uint64_t load(Counter* counter) {
  return atomic_load_explicit(counter, memory_order_acquire);
}

static inline void store(Counter* counter, uint64_t value) {
  atomic_store_explicit(counter, value, memory_order_release);
}

static inline size_t least(size_t a, size_t b) { return a < b ? a : b; }

// Into an output, which only this rank reads, so non-temporal stores need no fence.
static inline void copy_out(char* to, const char* from, size_t bytes, bool is_non_temporal) {
  size_t done = 0;
#ifdef __SSE2__
  if (is_non_temporal) {
    done = least(-(uintptr_t)to % LINE, bytes);
    memcpy(to, from, done);
    for (size_t end = done + (bytes - done) / LINE * LINE; done < end; done += sizeof(__m128i)) {
      _mm_stream_si128((__m128i*)(to + done), _mm_loadu_si128((const __m128i*)(from + done)));
    }
  }
#endif
  memcpy(to + done, from + done, bytes - done);
}

// Sending, the local copy and receiving advance in turn, a slice at a time.
static void staged(Side* mine, Side* theirs, const Move* move, size_t slice, bool is_non_temporal) {
  static uint64_t filled, emptied, peer_emptied;  // Private, so that the shared lines move less.
  size_t sent = 0, received = 0, copied = 0;
  while (sent < move->sent_bytes || received < move->received_bytes || copied < move->local_bytes) {
    if (sent < move->sent_bytes && (filled < peer_emptied + SLOTS ||
                                    filled < (peer_emptied = load(&theirs->emptied)) + SLOTS)) {
      size_t bytes = least(slice, move->sent_bytes - sent);
      memcpy(mine->ring + filled % SLOTS * slice, move->sent + sent, bytes);
      store(&mine->filled, ++filled);
      sent += bytes;
    }
    if (copied < move->local_bytes) {
      size_t bytes = least(slice, move->local_bytes - copied);
      copy_out(move->local_to + copied, move->local_from + copied, bytes, is_non_temporal);
      copied += bytes;
    }
    if (received < move->received_bytes && emptied < load(&theirs->filled)) {
      size_t bytes = least(slice, move->received_bytes - received);
      const char* slot = theirs->ring + emptied % SLOTS * slice;
      copy_out(move->received + received, slot, bytes, is_non_temporal);
      store(&mine->emptied, ++emptied);
      received += bytes;
    }
  }
}

static uint64_t steps;

static inline void meet(Side* mine, Side* theirs) {
  store(&mine->step, ++steps);
  while (load(&theirs->step) < steps) {
  }
}

static inline size_t part(size_t bytes, size_t start, size_t slice) {
  return start < bytes ? least(slice, bytes - start) : 0;
}

// The ranks swap two buffers at every slice, so that each writes the lines that it has just read.
static void swapped(Side* sides, int rank, const Move* move, size_t slice) {
  for (size_t at = 0; at < move->sent_bytes || at < move->received_bytes; at += slice) {
    char *written = sides[(rank + steps) % 2].ring, *read = sides[(!rank + steps) % 2].ring;
    memcpy(written, move->sent + at, part(move->sent_bytes, at, slice));
    store(&sides[rank].step, ++steps);
    memcpy(move->local_to + at, move->local_from + at, part(move->local_bytes, at, slice));
    while (load(&sides[!rank].step) < steps) {
    }
    memcpy(move->received + at, read, part(move->received_bytes, at, slice));
  }
}

// The sender writes the first `halves` halves of a message, and the receiver reads the rest. A
// refusal by the kernel shows as a wrong result.
static void through_kernel(Side* mine, Side* theirs, const Move* move, size_t halves) {
  mine->sent = move->sent;
  mine->received = move->received;
  meet(mine, theirs);
  size_t written = move->sent_bytes * halves / 2, skipped = move->received_bytes * halves / 2;
  if (written) {
    struct iovec here = {move->sent, written}, there = {theirs->received, written};
    process_vm_writev(theirs->pid, &here, 1, &there, 1, 0);
  }
  size_t rest = move->received_bytes - skipped;
  if (rest) {
    struct iovec here = {move->received + skipped, rest}, there = {theirs->sent + skipped, rest};
    process_vm_readv(theirs->pid, &here, 1, &there, 1, 0);
  }
  if (move->local_bytes) memcpy(move->local_to, move->local_from, move->local_bytes);
  meet(mine, theirs);
}

size_t bare_copy_shared_bytes(void) { return 2 * sizeof(Side); }

// A call is `count` moves in a row. The rings must be empty when `slice` changes.
void bare_copy_repeat(Side* sides, int rank, enum Form form, size_t slice, const Move* moves,
                      size_t count, size_t calls) {
  Side *mine = &sides[rank], *theirs = &sides[!rank];
  if (!mine->pid) mine->pid = getpid();
  while (calls--) {
    for (const Move* move = moves; move < moves + count; move++) {
      if (form == SWAPPED) {
        swapped(sides, rank, move, slice);
      } else if (form < READ) {
        staged(mine, theirs, move, slice, form == NON_TEMPORAL);
      } else {
        through_kernel(mine, theirs, move, form - READ);
      }
    }
  }
}
