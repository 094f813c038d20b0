// out = ((sigmoid(q·k) · v) / size · a) / size, for each of `maps` square matrices.
//
// A matrix is padded with zeros to N×N tiles of 8×8, and a warp carries a strip of 16 rows through
// all three products. A tensor core returns its sums in the layout in which it takes its left
// operand, so the intermediates never leave the registers. The padding needs no mask after the
// sigmoid: its 0.5 meets the zero rows of v.
#include "instructions.cuh"

namespace {

constexpr int WARP = 32;
constexpr int TILE = 8;
constexpr int STRIP = 16;

enum Operand { K, V, A, OPERANDS };

template <typename T>
struct Problem {
    const T* q;
    const T* right[OPERANDS];
    T* out;
    unsigned maps;
    int size;

    __device__ size_t index(unsigned map, int row, int column) const {
        return size_t(map) * unsigned(size * size) + unsigned(row * size + column);
    }
    __device__ bool holds(int row, int column) const { return row < size && column < size; }
};

// A lane's share of a strip: two values from each tile. An 8×8 matrix has no lower tiles.
template <int N>
struct Strip {
    static constexpr int LEVELS = N == 1 ? 1 : 2;
    unsigned pairs[2][N] = {};
};

// Where a lane's two values lie in a tile: on line `lane_line`, from `lane_start` on.
__device__ __forceinline__ int lane_line() { return threadIdx.x % WARP / 4; }
__device__ __forceinline__ int lane_start() { return threadIdx.x % 4 * 2; }

__device__ __forceinline__ float sigmoid(float x) { return __fdividef(1.0f, 1.0f + __expf(-x)); }

template <typename T>
__device__ __forceinline__ __half load(const T* address, bool inside) {
    T value = {};
    if (inside) value = *address;
    return __half(value);
}

template <int N, typename T>
__device__ __forceinline__ Strip<N> load_strip(const Problem<T>& p, unsigned map, int top) {
    Strip<N> strip;
#pragma unroll
    for (int level = 0; level < Strip<N>::LEVELS; ++level) {
        const int row = top + level * TILE + lane_line();
        const T* line = p.q + p.index(map, row, lane_start());
#pragma unroll
        for (int tile = 0; tile < N; ++tile) {
            const int column = tile * TILE + lane_start();
            strip.pairs[level][tile] = pack(load(line + tile * TILE, p.holds(row, column)),
                                            load(line + tile * TILE + 1, p.holds(row, column + 1)));
        }
    }
    return strip;
}

// A lane's share of one tile of a right operand. Tiles are counted along the rows.
template <int N, typename T>
__device__ __forceinline__ unsigned load_tile(const Problem<T>& p, unsigned map, int operand, int tile) {
    const int row = tile / N * TILE + lane_start(), left = tile % N * TILE;
    const T* first = p.right[operand] + p.index(map, row, lane_line());
    const T* second = p.right[operand] + p.index(map, row + 1, lane_line());
    return pack(load(first + left, p.holds(row, left + lane_line())),
                load(second + left, p.holds(row + 1, left + lane_line())));
}

// Multiplies a strip by a matrix, and hands `take` the lane's two fp32 sums of each tile.
template <int N, typename Tiles, typename Take>
__device__ __forceinline__ void multiply(const Strip<N>& left, Tiles right, Operand operand, Take take) {
#pragma unroll
    for (int column = 0; column < N; ++column) {
        float sum[4] = {};
#pragma unroll
        for (int inner = 0; inner < N; ++inner)
            mma(sum, left.pairs[0][inner], left.pairs[1][inner], right(operand, inner * N + column));
#pragma unroll
        for (int level = 0; level < Strip<N>::LEVELS; ++level)
            take(level, column, sum[2 * level], sum[2 * level + 1]);
    }
}

// The three products, for the strip of `map` that starts at row `top`.
template <int N, typename T, typename Tiles>
__device__ __forceinline__ void attend(const Problem<T>& p, unsigned map, int top, const Strip<N>& q,
                                       Tiles right) {
    const float scale = __fdividef(1.0f, float(p.size));
    Strip<N> weights, mixed;
    multiply(q, right, K, [&](int level, int tile, float first, float second) {
        weights.pairs[level][tile] = pack(__half(sigmoid(first)), __half(sigmoid(second)));
    });
    multiply(weights, right, V, [&](int level, int tile, float first, float second) {
        mixed.pairs[level][tile] = pack(__half(first * scale), __half(second * scale));
    });
    multiply(mixed, right, A, [&](int level, int tile, float first, float second) {
        const int row = top + level * TILE + lane_line(), column = tile * TILE + lane_start();
        T* line = p.out + p.index(map, row, lane_start());
        if (p.holds(row, column)) line[tile * TILE] = T(first * scale);
        if (p.holds(row, column + 1)) line[tile * TILE + 1] = T(second * scale);
    });
}

// Up to 16×16: each warp takes COUNT whole maps. It issues every load before the first product,
// because bytes in flight are what hides the latency of device memory.
template <int N, int COUNT, typename T>
__device__ __forceinline__ void maps_per_warp(const Problem<T>& p, unsigned first) {
    Strip<N> q[COUNT];
    unsigned tiles[COUNT][OPERANDS][N * N];
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
        const unsigned map = min(first + i, p.maps - 1);
        q[i] = load_strip<N>(p, map, 0);
#pragma unroll
        for (int operand = 0; operand < OPERANDS; ++operand) {
#pragma unroll
            for (int tile = 0; tile < N * N; ++tile)
                tiles[i][operand][tile] = load_tile<N>(p, map, operand, tile);
        }
    }
    __syncthreads();  // guards no data: without it, ptxas sinks half the loads among the products
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
        if (first + i >= p.maps) return;
        attend(p, first + i, 0, q[i], [&](int operand, int tile) { return tiles[i][operand][tile]; });
    }
}

// Larger: a block takes one map, a warp for each strip. The warps share the right operands, stored
// lane by lane so that no access meets a bank conflict.
template <int N, int WARPS, typename T>
__device__ __forceinline__ void map_per_block(const Problem<T>& p, unsigned map) {
    static_assert(WARPS * STRIP == N * TILE, "one warp for each strip");
    __shared__ unsigned tiles[OPERANDS][N * N][WARP];
    const int warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
    const Strip<N> q = load_strip<N>(p, map, warp * STRIP);
#pragma unroll 4
    for (int turn = 0; turn < N * N / WARPS; ++turn) {
        const int tile = turn * WARPS + warp;
#pragma unroll
        for (int operand = 0; operand < OPERANDS; ++operand)
            tiles[operand][tile][lane] = load_tile<N>(p, map, operand, tile);
    }
    __syncthreads();
    attend(p, map, warp * STRIP, q, [&](int operand, int tile) { return tiles[operand][tile][lane]; });
}

template <int SIDE, int THREADS, int MAPS, typename T>
__device__ __forceinline__ void farm_attention(const Problem<T>& p) {
    constexpr int N = SIDE / TILE, WARPS = THREADS / WARP;
    if constexpr (SIDE <= STRIP) {
        static_assert(MAPS % WARPS == 0, "whole maps for each warp");
        maps_per_warp<N, MAPS / WARPS>(p, blockIdx.x * MAPS + threadIdx.x / WARP * (MAPS / WARPS));
    } else {
        static_assert(MAPS == 1, "one map for each block");
        map_per_block<N, WARPS>(p, blockIdx.x);
    }
}

}  // namespace

// geometry.py lists the instances. TensorRT fixes the order of the arguments: inputs, int32
// extras, outputs.
#define FARM_KERNEL(NAME, T, SIDE, THREADS, MAPS)                                            \
    extern "C" __global__ void __launch_bounds__(THREADS)                                    \
        NAME(const T* q, const T* k, const T* v, const T* a, int maps, int size, T* out) {   \
        farm_attention<SIDE, THREADS, MAPS>(Problem<T>{q, {k, v, a}, out, unsigned(maps), size}); \
    }
