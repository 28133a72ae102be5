// The limit: float32 all-reduce between two pinned processes, with no checks, no headers, no
// deadlines and no Python between calls. ranks/bare.py builds it for this very processor, maps the
// memory and times one call of bare_repeat, which makes many all-reduces.
//
// No form is fastest at every size or on every machine, so the comparison runs all that suit a
// size and takes the best.

#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

enum Form { ONE_LINE, CELLS, CELLS_SWAPPED, ONE_SHOT, ONE_SHOT_SWAPPED, STAGED, SHARED_ARRAYS };

enum {
  LINE_FLOATS = 3,   // Two ranks, two calls in flight: a quarter of a line each, less the flag.
  CELL_FLOATS = 15,  // A line, less the flag.
  SLOT_CELLS = 512,  // 30 KiB of payload.
  SLOT_FLOATS = 1 << 17,
  APART = 256,  // Prefetchers pull in neighbouring lines, so what is unrelated stays this far off.
};

typedef _Atomic uint32_t Flag;

typedef struct {
  float payload[LINE_FLOATS];
  Flag flag;
} Quarter;

typedef struct {
  float payload[CELL_FLOATS];
  Flag flag;
} Cell;

typedef struct {
  _Alignas(APART) Flag flag;
  _Alignas(APART) float payload[SLOT_FLOATS];
} Slot;

// Mapped by both ranks, and zero at first.
typedef struct {
  _Alignas(APART) Flag arrived[2];
  _Alignas(APART) Quarter line[4];
  _Alignas(APART) Cell cells[4][SLOT_CELLS];
  Slot slots[4];
} Shared;

// Both ranks count alike, so a flag that holds the count can only have been raised for this step.
static uint32_t steps;

static inline void raise_flag(Flag* flag, uint32_t step) {
  atomic_store_explicit(flag, step, memory_order_release);
}

// The peer may be one step ahead. There is no pause instruction: it only adds latency here.
static inline void await_flag(Flag* flag, uint32_t step) {
  while ((int32_t)(atomic_load_explicit(flag, memory_order_acquire) - step) < 0) {
  }
}

static inline void add(float* restrict x, const float* restrict other, size_t count) {
  for (size_t i = 0; i < count; i++) x[i] += other[i];
}

static inline void add_to_both(float* restrict x, float* restrict other, size_t count) {
  for (size_t i = 0; i < count; i++) x[i] = other[i] = x[i] + other[i];
}

// Which of four buffers a rank writes. Either it alternates between two of its own, or the ranks
// swap two between them, so that each writes the lines that it has just read.
static inline int buffer_of(int rank, uint32_t step, int swapped) {
  return swapped ? (rank + step) % 2 : 2 * rank + step % 2;
}

// Both ranks' payloads and flags in a single cache line.
static inline void one_line(Shared* shared, int rank, float* x, size_t count) {
  uint32_t step = ++steps;
  Quarter* mine = &shared->line[buffer_of(rank, step, 0)];
  Quarter* theirs = &shared->line[buffer_of(!rank, step, 0)];
  for (size_t i = 0; i < LINE_FLOATS && i < count; i++) mine->payload[i] = x[i];
  raise_flag(&mine->flag, step);
  await_flag(&theirs->flag, step);
  for (size_t i = 0; i < LINE_FLOATS && i < count; i++) x[i] += theirs->payload[i];
}

// One-shot, with a flag in every cache line of the payload.
static inline void cells(Shared* shared, int rank, float* x, size_t count, int swapped) {
  uint32_t step = ++steps;
  Cell* mine = shared->cells[buffer_of(rank, step, swapped)];
  Cell* theirs = shared->cells[buffer_of(!rank, step, swapped)];
  size_t full = count / CELL_FLOATS, rest = count % CELL_FLOATS;
  float* tail = x + full * CELL_FLOATS;

  for (size_t c = 0; c < full; c++) {
    memcpy(mine[c].payload, x + c * CELL_FLOATS, sizeof mine[c].payload);
    raise_flag(&mine[c].flag, step);
  }
  if (rest) {
    for (size_t i = 0; i < rest; i++) mine[full].payload[i] = tail[i];
    raise_flag(&mine[full].flag, step);
  }
  for (size_t c = 0; c < full; c++) {
    await_flag(&theirs[c].flag, step);
    add(x + c * CELL_FLOATS, theirs[c].payload, CELL_FLOATS);
  }
  if (rest) {
    await_flag(&theirs[full].flag, step);
    add(tail, theirs[full].payload, rest);
  }
}

// Each rank publishes its whole array under one flag, and adds the peer's.
static inline void one_shot(Shared* shared, int rank, float* x, size_t count, int swapped) {
  uint32_t step = ++steps;
  Slot* mine = &shared->slots[buffer_of(rank, step, swapped)];
  Slot* theirs = &shared->slots[buffer_of(!rank, step, swapped)];
  memcpy(mine->payload, x, count * sizeof(float));
  raise_flag(&mine->flag, step);
  await_flag(&theirs->flag, step);
  add(x, theirs->payload, count);
}

// Two-shot, a slice at a time: a rank stages the half that its peer owns, the peer writes the sum
// into the lines it has just read, and the rank copies it back.
static inline void staged(Shared* shared, int rank, float* x, size_t count, size_t slice) {
  Slot *mine = &shared->slots[rank], *theirs = &shared->slots[!rank];
  for (size_t start = 0; start < count; start += slice) {
    size_t length = count - start < slice ? count - start : slice;
    float* half[2] = {x + start, x + start + length / 2};
    size_t floats[2] = {length / 2, length - length / 2};

    memcpy(mine->payload, half[!rank], floats[!rank] * sizeof(float));
    raise_flag(&mine->flag, ++steps);
    await_flag(&theirs->flag, steps);
    add_to_both(half[rank], theirs->payload, floats[rank]);
    raise_flag(&mine->flag, ++steps);
    await_flag(&theirs->flag, steps);
    memcpy(half[!rank], mine->payload, floats[!rank] * sizeof(float));
  }
}

static inline void barrier(Shared* shared, int rank) {
  raise_flag(&shared->arrived[rank], ++steps);
  await_flag(&shared->arrived[!rank], steps);
}

// Both arrays are mapped by both ranks: each sums one half and stores it to both.
static inline void shared_arrays(Shared* shared, int rank, float* x, float* peer, size_t count) {
  size_t start = rank ? count / 2 : 0, end = rank ? count : count / 2;
  barrier(shared, rank);
  add_to_both(x + start, peer + start, end - start);
  barrier(shared, rank);
}

size_t bare_shared_bytes(void) { return sizeof(Shared); }

// `peer` serves SHARED_ARRAYS alone, and `slice` (in floats) STAGED alone. Forms reuse one
// another's buffers, so the caller puts a bare_barrier between two calls of this.
void bare_repeat(Shared* shared, int rank, enum Form form, float* x, float* peer, size_t count,
                 size_t slice, size_t calls) {
  switch (form) {
    case ONE_LINE:
      while (calls--) one_line(shared, rank, x, count);
      break;
    case CELLS:
      while (calls--) cells(shared, rank, x, count, 0);
      break;
    case CELLS_SWAPPED:
      while (calls--) cells(shared, rank, x, count, 1);
      break;
    case ONE_SHOT:
      while (calls--) one_shot(shared, rank, x, count, 0);
      break;
    case ONE_SHOT_SWAPPED:
      while (calls--) one_shot(shared, rank, x, count, 1);
      break;
    case STAGED:
      while (calls--) staged(shared, rank, x, count, slice);
      break;
    case SHARED_ARRAYS:
      while (calls--) shared_arrays(shared, rank, x, peer, count);
      break;
  }
}

void bare_barrier(Shared* shared, int rank) { barrier(shared, rank); }
