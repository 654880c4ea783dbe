// Limits the lengths of a token's queries and keys, and norms its values.
// Split:  a warp per head.   Limit: launch latency.
#include "clip.cuh"

struct ClipHeads {
    const float* queries;
    const float* keys;
    const float* values;
    float* dst;
    Clip clip;
    int queries_width;
    int kv_heads;
    float epsilon;
};

constexpr int CLIP_WARPS = 4, PER_LANE = divide_up(SIZE, 32);

KERNEL(32 * CLIP_WARPS, 1) clip_heads(BY_VALUE ClipHeads op) {
    await_previous_kernel();
    allow_next_kernel();
    const int lane = threadIdx.x % 32, head = blockIdx.x * CLIP_WARPS + warp_index(), all = op.clip.heads + 2 * op.kv_heads;
    if (head >= all) return;
    const u64 row = blockIdx.y;
    const bool is_query = head < op.clip.heads, is_value = head >= op.clip.heads + op.kv_heads;
    const float* src = is_query ? op.queries + row * op.queries_width + head * SIZE
                                : (is_value ? op.values : op.keys) + (row * op.kv_heads + (head - op.clip.heads) % op.kv_heads) * SIZE;
    float values[PER_LANE] = {}, squares = 0;
#pragma unroll
    for (int i = 0; i < PER_LANE; i++) {
        if (32 * i + lane < SIZE) values[i] = src[32 * i + lane] * (is_query ? op.clip.gains[head * SIZE + 32 * i + lane] : 1);
        squares = fmaf(values[i], values[i], squares);
    }
    squares = sum_lanes(squares);
    float factor = is_value ? inverse_sqrt(squares / SIZE + op.epsilon) + squares * 0 : shortening(op.clip, squares);
    if (is_query) factor *= growth_at(op.clip, row);
#pragma unroll
    for (int i = 0; i < PER_LANE; i++)
        if (32 * i + lane < SIZE) op.dst[(row * all + head) * SIZE + 32 * i + lane] = values[i] * factor;
}
