// The two steps that C++ cannot spell. The CPU emulator in the tests replaces this header.
#pragma once
#include <cuda_fp16.h>

// Two fp16 values in one register, the first in the low bits.
__device__ __forceinline__ unsigned pack(__half first, __half second) {
    unsigned pair;
    asm("mov.b32 %0, {%1, %2};"
        : "=r"(pair)
        : "h"(__half_as_ushort(first)), "h"(__half_as_ushort(second)));
    return pair;
}

// sum (16×8) += [upper; lower] (16×8) · right (8×8) on a tensor core. All 32 lanes must call it.
// With g = lane / 4 and t = 2 · (lane % 4), the PTX ISA gives each lane:
//   upper, sum[0], sum[1]   row g,          columns t and t + 1
//   lower, sum[2], sum[3]   row g + 8,      columns t and t + 1
//   right                   rows t, t + 1,  column g
__device__ __forceinline__ void mma(float (&sum)[4], unsigned upper, unsigned lower, unsigned right) {
    asm volatile(
        "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 "
        "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
        : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
        : "r"(upper), "r"(lower), "r"(right));
}
