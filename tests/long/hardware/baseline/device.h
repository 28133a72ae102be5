// What the baseline needs of a GPU, from sm_80 on.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

constexpr int kThreads = 512;

#define DEVICE __device__ __forceinline__
#define SHARED __host__ __device__
#define KERNEL __global__ __launch_bounds__(kThreads, 1) void
#define PARAMETER const __grid_constant__  // So that indexing it makes no local copy.

struct alignas(16) Vector {
  uint64_t low, high;
};

DEVICE int thread_index() { return threadIdx.x; }
DEVICE int block_index() { return blockIdx.x; }
DEVICE int blocks() { return gridDim.x; }
DEVICE void barrier() { __syncthreads(); }
DEVICE void relax() {}
DEVICE float as_float(uint32_t bits) { return __uint_as_float(bits); }

DEVICE uint32_t round_pair(float low, float high) {
  uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

DEVICE void store_release(uint32_t* to, uint32_t value) {
  asm volatile("st.release.sys.global.u32 [%0], %1;" : : "l"(to), "r"(value) : "memory");
}

DEVICE uint32_t load_acquire(const uint32_t* from) {
  uint32_t value;
  asm volatile("ld.acquire.sys.global.u32 %0, [%1];" : "=r"(value) : "l"(from) : "memory");
  return value;
}

// Each half is written and read whole.
DEVICE void store_cells(Vector* to, Vector cells) {
  asm volatile("st.volatile.global.v2.u64 [%0], {%1, %2};"
               :
               : "l"(to), "l"(cells.low), "l"(cells.high)
               : "memory");
}

DEVICE Vector load_cells(const Vector* from) {
  Vector cells;
  asm volatile("ld.volatile.global.v2.u64 {%0, %1}, [%2];"
               : "=l"(cells.low), "=l"(cells.high)
               : "l"(from)
               : "memory");
  return cells;
}

inline const char* text_of(cudaError_t error) {
  return error == cudaSuccess ? nullptr : cudaGetErrorString(error);
}

// Asking for a kernel's attributes loads it, which its first launch would do while others spin.
template <class Call>
const char* load(void (*kernel)(Call)) {
  cudaFuncAttributes attributes;
  return text_of(cudaFuncGetAttributes(&attributes, kernel));
}

template <class Call>
const char* launch(void (*kernel)(Call), int blocks, Call call, void* stream) {
  kernel<<<blocks, kThreads, 0, static_cast<cudaStream_t>(stream)>>>(call);
  return text_of(cudaGetLastError());
}
