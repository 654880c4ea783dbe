// dst = src / sqrt(mean(src²) + epsilon) * weight.
// Split:  a block per row and group.   Limit: latency.
#include "common.cuh"

constexpr int RMS_NORM_WARPS = 16, THREADS = 32 * RMS_NORM_WARPS;

struct RmsNorm {
    const float* src;
    const float* weight;
    float* dst;
    int width;  // Of a group.
    int weight_step;  // From one group to the next.
    float epsilon;
};

// Loads go in batches, because the compiler cannot know that a store leaves the next load alone.
constexpr int BATCH = 12;

KERNEL(THREADS, 1) rms_norm(BY_VALUE RmsNorm op) {
    await_previous_kernel();
    allow_next_kernel();
    const u64 row = ((u64)blockIdx.x * gridDim.y + blockIdx.y) * op.width;
    const auto load = [&](float (&values)[BATCH], const float* from, int first) {
#pragma unroll
        for (int i = 0; i < BATCH; i++) values[i] = first + i * THREADS < op.width ? from[first + i * THREADS] : 0;
    };
    float values[BATCH], weights[BATCH], squares = 0;
    for (int first = threadIdx.x; first < op.width; first += BATCH * THREADS) {
        load(values, op.src + row, first);
#pragma unroll
        for (int i = 0; i < BATCH; i++) squares = fmaf(values[i], values[i], squares);
    }
    float* by_warp = (float*)shared_memory();
    squares = sum_lanes(squares);
    if (threadIdx.x % 32 == 0) by_warp[threadIdx.x / 32] = squares;
    sync_block();
    squares = sum_lanes<RMS_NORM_WARPS>(by_warp[threadIdx.x % RMS_NORM_WARPS]);
    // Squares that overflow would give a factor of zero, and hide the fault.
    const float factor = inverse_sqrt(squares / op.width + op.epsilon) + squares * 0;
    for (int first = threadIdx.x; first < op.width; first += BATCH * THREADS) {
        load(values, op.src + row, first);
        if (op.weight) load(weights, op.weight + blockIdx.y * op.weight_step, first);
#pragma unroll
        for (int i = 0; i < BATCH; i++)
            if (first + i * THREADS < op.width) op.dst[row + first + i * THREADS] = values[i] * factor * (op.weight ? weights[i] : 1);
    }
}
