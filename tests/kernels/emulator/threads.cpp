// CUDA threads as fibres. Each warp runs as far as it can before the next one starts, so a missing
// barrier always reads shared memory too early.
#include <ucontext.h>

#include <cstdio>
#include <cstdlib>

#include "instructions.cuh"

Index threadIdx, blockIdx;

namespace {

constexpr unsigned WARP = 32, MAX_THREADS = 128;

enum class Stop { AT_MMA, AT_BARRIER, FINISHED };

struct Thread {
    ucontext_t context;
    Stop stop;
    float* sum;
    __half left[4], right[2];
    alignas(64) char stack[16 << 10];
};

Thread block[MAX_THREADS];
ucontext_t scheduler;
const std::function<void()>* body;

void require(bool condition, const char* rule) {
    if (condition) return;
    std::fprintf(stderr, "emulator: %s (block %u)\n", rule, blockIdx.x);
    std::_Exit(1);
}

void stop_at(Stop stop) {
    block[threadIdx.x].stop = stop;
    swapcontext(&block[threadIdx.x].context, &scheduler);
}

void thread_main() {
    (*body)();
    stop_at(Stop::FINISHED);
}

// mma.m16n8k8, by the PTX ISA's table "Matrix Fragments for mma.m16n8k8".
void multiply_fragments(Thread* warp) {
    float left[16][8], right[8][8];
    auto row = [](unsigned lane, unsigned i) { return (lane >> 2) + (i < 2 ? 0 : 8); };
    auto column = [](unsigned lane, unsigned i) { return lane % 4 * 2 + (i & 1); };
    for (unsigned lane = 0; lane < WARP; ++lane) {
        for (unsigned i = 0; i < 4; ++i) left[row(lane, i)][column(lane, i)] = warp[lane].left[i];
        for (unsigned i = 0; i < 2; ++i) right[lane % 4 * 2 + i][lane >> 2] = warp[lane].right[i];
    }
    for (unsigned lane = 0; lane < WARP; ++lane)
        for (unsigned i = 0; i < 4; ++i)
            for (unsigned k = 0; k < 8; ++k)
                warp[lane].sum[i] += left[row(lane, i)][k] * right[k][column(lane, i)];
}

// Runs a warp to its next barrier or its end.
Stop run_warp(unsigned first) {
    while (true) {
        for (unsigned thread = first; thread < first + WARP; ++thread) {
            threadIdx.x = thread;
            swapcontext(&scheduler, &block[thread].context);
            require(block[thread].stop == block[first].stop, "the lanes of a warp diverged");
        }
        if (block[first].stop != Stop::AT_MMA) return block[first].stop;
        multiply_fragments(block + first);
    }
}

void run_block(unsigned threads) {
    for (unsigned thread = 0; thread < threads; ++thread) {
        ucontext_t& context = block[thread].context;
        getcontext(&context);
        context.uc_stack.ss_sp = block[thread].stack;
        context.uc_stack.ss_size = sizeof block[thread].stack;
        makecontext(&context, thread_main, 0);
    }
    Stop stop;
    do {
        stop = run_warp(0);
        for (unsigned first = WARP; first < threads; first += WARP)
            require(run_warp(first) == stop, "some warps missed a barrier");
    } while (stop == Stop::AT_BARRIER);
}

}  // namespace

void mma(float (&sum)[4], unsigned upper, unsigned lower, unsigned right) {
    Thread& thread = block[threadIdx.x];
    thread.sum = sum;
    std::memcpy(thread.left, &upper, sizeof upper);
    std::memcpy(thread.left + 2, &lower, sizeof lower);
    std::memcpy(thread.right, &right, sizeof right);
    stop_at(Stop::AT_MMA);
}

void __syncthreads() { stop_at(Stop::AT_BARRIER); }

void run_grid(unsigned blocks, unsigned threads, const std::function<void()>& kernel) {
    require(threads % WARP == 0 && threads <= MAX_THREADS, "a block takes one to four whole warps");
    body = &kernel;
    for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) run_block(threads);
}
