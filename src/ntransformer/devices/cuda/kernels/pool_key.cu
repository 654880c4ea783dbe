// dst[token] = its queries, and the mean of the last BLOCK keys.
#include "history.cuh"

struct PoolKey {
    History history;  // Of the key, which ends each row of the source.
    float* dst;
};

KERNEL(HISTORY_THREADS, 1) pool_key(BY_VALUE PoolKey op) {
    const int size = op.history.width, queries = op.history.src_width - size, channel = own_channel();
    walk_history<BLOCK - 1, true>(op.history, [&](u64 token, const float (&inputs)[BLOCK]) {
        const float* src = op.history.src + token * op.history.src_width - queries;
        float sum = 0, *dst = op.dst + token * op.history.src_width;
#pragma unroll
        for (int i = 0; i < BLOCK; i++) sum += inputs[i];
        for (int at = channel; at < queries; at += size) dst[at] = src[at];
        dst[queries + channel] = sum / BLOCK;
    });
}
