// device.h for a rehearsal on the CPU. Blocks run one after another, each on a few real threads.
#pragma once

#include <barrier>
#include <bit>
#include <cstdint>
#include <thread>
#include <vector>

constexpr int kThreads = 3;

#define DEVICE inline
#define SHARED
#define KERNEL void
#define PARAMETER const

struct alignas(16) Vector {
  uint64_t low, high;
};

inline thread_local struct {
  int thread, block, blocks;
  std::barrier<>* barrier;
} here;

inline int thread_index() { return here.thread; }
inline int block_index() { return here.block; }
inline int blocks() { return here.blocks; }
inline void barrier() { here.barrier->arrive_and_wait(); }
inline void relax() { std::this_thread::yield(); }
inline float as_float(uint32_t bits) { return std::bit_cast<float>(bits); }

// For finite values.
inline uint32_t round_pair(float low, float high) {
  const auto round = [](float value) {
    const auto bits = std::bit_cast<uint32_t>(value);
    return (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  };
  return round(high) << 16 | round(low);
}

inline void store_release(uint32_t* to, uint32_t value) {
  __atomic_store_n(to, value, __ATOMIC_RELEASE);
}

inline uint32_t load_acquire(const uint32_t* from) {
  return __atomic_load_n(from, __ATOMIC_ACQUIRE);
}

inline void store_cells(Vector* to, Vector cells) {
  __atomic_store_n(&to->low, cells.low, __ATOMIC_RELAXED);
  __atomic_store_n(&to->high, cells.high, __ATOMIC_RELAXED);
}

inline Vector load_cells(const Vector* from) {
  return {__atomic_load_n(&from->low, __ATOMIC_RELAXED),
          __atomic_load_n(&from->high, __ATOMIC_RELAXED)};
}

template <class Call>
const char* load(void (*)(Call)) {
  return nullptr;
}

template <class Call>
const char* launch(void (*kernel)(Call), int blocks, Call call, void*) {
  std::barrier<> barrier(kThreads);
  std::vector<std::jthread> threads;
  for (int thread = 0; thread < kThreads; ++thread) {
    threads.emplace_back([&, thread] {
      for (int block = 0; block < blocks; ++block) {
        here = {thread, block, blocks, &barrier};
        kernel(call);
      }
    });
  }
  return nullptr;
}
