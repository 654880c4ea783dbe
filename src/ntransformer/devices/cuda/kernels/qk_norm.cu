// Norms and reorders the queries and keys of a token, and takes its values.
// Split:  a warp per head.   Limit: launch latency.
#include "common.cuh"

struct QkNorm {
    const float* src;
    float* dst;
    const float* query_norm;
    const float* key_norm;
    int heads;
    int kv_heads;
    int head_size;
    int halves;
    int gated;
    int sides;
    float query_epsilon;
    float key_epsilon;
    float value_epsilon;
};

constexpr int QK_NORM_WARPS = 4;

KERNEL(32 * QK_NORM_WARPS, 1) qk_norm(BY_VALUE QkNorm op) {
    await_previous_kernel();
    allow_next_kernel();
    const int lane = threadIdx.x % 32, head = blockIdx.x * QK_NORM_WARPS + warp_index();
    const int all = op.heads + (op.sides ? 2 * op.kv_heads : 0), given = op.heads * (1 + op.gated) + op.sides * op.kv_heads;
    if (head >= all) return;
    const bool is_query = head < op.heads, is_value = head >= op.heads + op.kv_heads;
    const float* norm = is_query ? op.query_norm : is_value ? nullptr : op.key_norm;
    const u64 src_head = (u64)blockIdx.y * given + head + op.gated * least(head, op.heads) - is_value * (2 - op.sides) * op.kv_heads;
    const int halves = is_value ? 0 : op.halves;

    float values[MOST_PER_LANE], squares = 0;
#pragma unroll
    for (int i = 0; i < MOST_PER_LANE; i++) {
        const int to = 32 * i + lane, from = to < halves ? to / 2 + to % 2 * (halves / 2) : to;
        if (to >= op.head_size) break;
        values[i] = op.src[src_head * op.head_size + from];
        squares = fmaf(values[i], values[i], squares);
        if (norm) values[i] *= norm[from];
    }
    squares = sum_lanes(squares);
    const float epsilon = is_query ? op.query_epsilon : is_value ? op.value_epsilon : op.key_epsilon;
    const float factor = norm || epsilon > 0 ? inverse_sqrt(squares / op.head_size + epsilon) : 1;
#pragma unroll
    for (int i = 0; i < MOST_PER_LANE; i++)
        if (32 * i + lane < op.head_size) op.dst[((u64)blockIdx.y * all + head) * op.head_size + 32 * i + lane] = values[i] * factor;
}
