// dst = a softmax mix of the normed src and the earlier blocks, by their products with a query.
// Split:  a block per row. One reduction gives every product and the norm.   Limit: latency.
#include "common.cuh"

constexpr int MIX_WARPS = 16, MOST_BLOCKS = 15, THREADS = 32 * MIX_WARPS;

struct MixBlocks {
    const float* src;
    const float* blocks;
    const float* queries;
    float* dst;
    int width;
    int count;
    int row;
    float epsilon;
};

KERNEL(THREADS, 1) mix_blocks(BY_VALUE MixBlocks op) {
    await_previous_kernel();
    allow_next_kernel();
    const u64 first = (u64)blockIdx.x * op.width;
    const auto block = [&](int i, int column) { return op.blocks[first * op.count + i * op.width + column]; };
    // The squares of src, its product, and then the blocks'.
    float sums[2 + MOST_BLOCKS] = {}, *by_warp = (float*)shared_memory();
    for (int column = threadIdx.x; column < op.width; column += THREADS) {
        const float x = op.src[first + column], query = op.queries[op.row * op.width + column];
        sums[0] = fmaf(x, x, sums[0]), sums[1] = fmaf(x, query, sums[1]);
#pragma unroll
        for (int i = 0; i < MOST_BLOCKS; i++)
            if (i < op.count) sums[2 + i] = fmaf(block(i, column), query, sums[2 + i]);
    }
#pragma unroll
    for (int i = 0; i < 2 + MOST_BLOCKS; i++) {
        if (i >= 2 + op.count) break;
        sums[i] = sum_lanes(sums[i]);
        if (threadIdx.x % 32 == 0) by_warp[i * MIX_WARPS + threadIdx.x / 32] = sums[i];
    }
    sync_block();
#pragma unroll
    for (int i = 0; i < 2 + MOST_BLOCKS; i++)
        sums[i] = i < 2 + op.count ? sum_lanes<MIX_WARPS>(by_warp[i * MIX_WARPS + threadIdx.x % MIX_WARPS]) : minus_infinity();

    // Squares that overflow would give a gain of zero, and hide the fault.
    const float gain = inverse_sqrt(sums[0] / op.width + op.epsilon) + sums[0] * 0;
    float largest = sums[1] *= gain, total = 0;
#pragma unroll
    for (int i = 2; i < 2 + MOST_BLOCKS; i++) largest = fmaxf(largest, sums[i]);
#pragma unroll
    for (int i = 1; i < 2 + MOST_BLOCKS; i++) total += sums[i] = fast_exp2((sums[i] - largest) * 1.44269504f * inverse_sqrt(op.width));
    for (int column = threadIdx.x; column < op.width; column += THREADS) {
        float mixed = op.src[first + column] * gain * sums[1];
#pragma unroll
        for (int i = 0; i < MOST_BLOCKS; i++)
            if (i < op.count) mixed = fmaf(block(i, column), sums[2 + i], mixed);
        op.dst[first + column] = mixed / total;
    }
}
