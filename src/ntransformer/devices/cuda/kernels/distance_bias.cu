// dst[token][head] = the products of the head's clipped vector with each row of the table, the last
// row first, and then the head's sink.
// Split:  a thread per token and distance, with its row of the table in registers. The heads'
//         vectors pass through shared memory.   Limit: launch latency; for prompts, the stores.
#include "clip.cuh"

struct DistanceBias {
    const float* src;
    const float* table;
    float* dst;
    Clip clip;
    int src_width;
    int extent;
};

constexpr int BIAS_THREADS = 128;

KERNEL(BIAS_THREADS, 1) distance_bias(BY_VALUE DistanceBias op) {
    const int at = blockIdx.x * BIAS_THREADS + threadIdx.x, heads = op.clip.heads;
    const u64 row = blockIdx.y;
    float weights[SIZE];
#pragma unroll
    for (int i = 0; i < SIZE; i++) weights[i] = op.table[most(0, op.extent - 1 - at) * SIZE + i];
    await_previous_kernel();
    allow_next_kernel();

    const float* sinks = op.src + (row + 1) * op.src_width - heads;
    float *vectors = (float*)shared_memory(), *dst = op.dst + row * heads * (op.extent + 1);
    for (int head = threadIdx.x; head < heads; head += BIAS_THREADS) {
        float values[SIZE], squares = 0;
#pragma unroll
        for (int i = 0; i < SIZE; i++) {
            values[i] = sinks[(head - heads) * SIZE + i] * op.clip.gains[head * SIZE + i];
            squares = fmaf(values[i], values[i], squares);
        }
        const float factor = shortening(op.clip, squares) * growth_at(op.clip, row);
#pragma unroll
        for (int i = 0; i < SIZE; i++) vectors[head * SIZE + i] = values[i] * factor;
        if (blockIdx.x == 0) dst[head * (op.extent + 1) + op.extent] = sinks[head];
    }
    sync_block();
    if (at >= op.extent) return;
#pragma unroll 4
    for (int head = 0; head < heads; head++) {
        float sum = 0;
#pragma unroll
        for (int i = 0; i < SIZE; i++) sum = fmaf(vectors[head * SIZE + i], weights[i], sum);
        dst[head * (op.extent + 1) + at] = sum;
    }
}
