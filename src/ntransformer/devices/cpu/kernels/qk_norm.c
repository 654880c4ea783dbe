// Norms each query and key and interleaves its halves, drops the gates, and copies the values.
// Split:  a task for each token.   Needs: a head size that is a multiple of 16, up to 256.
#include "pool.h"
#include "rowwise.h"

static void arrange_head(const QkNorm *op, const float *x, Norm norm, float *restrict dst) {
    int size = op->head_size, half = op->halves / 2;
    float normed[MAX_HEAD_SIZE];
    if (norm.weight) {
        float gain = inverse_rms(x, size, norm.epsilon);
        for (int i = 0; i < size; i += LANES)
            store(normed + i, load(x + i) * gain * load(norm.weight + i));
        x = normed;
    }
    for (int i = 0; i < half; i++) dst[2 * i] = x[i], dst[2 * i + 1] = x[half + i];
    memcpy(dst + op->halves, x + op->halves, (size - op->halves) * sizeof *x);
}

static void arrange_token(const void *context, int token) {
    const QkNorm *op = context;
    size_t size = op->head_size, query_step = op->gated ? 2 * size : size;
    const float *x = op->src + token * (op->heads * query_step + 2 * op->kv_heads * size);
    float *dst = op->dst + token * size * (op->heads + 2 * op->kv_heads);
    for (int head = 0; head < op->heads; head++, x += query_step, dst += size)
        arrange_head(op, x, op->query_norm, dst);
    for (int head = 0; head < op->kv_heads; head++, x += size, dst += size)
        arrange_head(op, x, op->key_norm, dst);
    memcpy(dst, x, op->kv_heads * size * sizeof *x);
}

EXPORT void ISA(nt_qk_norm)(const Step *step, const QkNorm *op) {
    pool_for(step->pool, arrange_token, op, step->rows);
}
