// What the kernel's source needs from CUDA, for a host compiler. It replaces the kernel's own
// header of this name.
#pragma once
#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstring>
#include <functional>

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(threads)
#define __shared__ static  // blocks run one after another

using __half = _Float16;
using std::min;

struct Index {
    unsigned x;
};
extern Index threadIdx, blockIdx;

inline float emulated_expf(float x) { return std::exp(x); }
#define __expf emulated_expf  // glibc declares a function of this name
inline float __fdividef(float x, float y) { return x / y; }

inline unsigned pack(__half first, __half second) {
    const __half halves[2] = {first, second};
    unsigned pair;
    std::memcpy(&pair, halves, sizeof pair);
    return pair;
}

void mma(float (&sum)[4], unsigned upper, unsigned lower, unsigned right);
void __syncthreads();

// The emulator's own: runs `kernel` once for every thread of the grid.
void run_grid(unsigned blocks, unsigned threads, const std::function<void()>& kernel);
