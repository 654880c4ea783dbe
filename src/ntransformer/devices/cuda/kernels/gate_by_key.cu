// dst = for each stream, src * sigmoid of the signed root of how well its key and query match.
// Split:  a block per row and stream.   Limit: launch latency.
#include "common.cuh"

constexpr int GATE_BY_KEY_WARPS = 8, THREADS = 32 * GATE_BY_KEY_WARPS;

struct GateByKey {
    const float* src;
    const float* keys;
    const float* queries;
    float* dst;
    int width;  // Of a stream.
};

KERNEL(THREADS, 1) gate_by_key(BY_VALUE GateByKey op) {
    await_previous_kernel();
    allow_next_kernel();
    const u64 first = ((u64)blockIdx.x * gridDim.y + blockIdx.y) * op.width;
    float match = 0, *by_warp = (float*)shared_memory();
    for (int i = threadIdx.x; i < op.width; i += THREADS) match = fmaf(op.keys[first + i], op.queries[first + i], match);
    match = sum_lanes(match);
    if (threadIdx.x % 32 == 0) by_warp[threadIdx.x / 32] = match;
    sync_block();
    match = sum_lanes<GATE_BY_KEY_WARPS>(by_warp[threadIdx.x % GATE_BY_KEY_WARPS]) * inverse_sqrt(op.width);
    const float gate = sigmoid(copysignf(sqrtf(fabsf(match)), match));
    for (int i = threadIdx.x; i < op.width; i += THREADS) op.dst[first + i] = op.src[(u64)blockIdx.x * op.width + i] * gate;
}
