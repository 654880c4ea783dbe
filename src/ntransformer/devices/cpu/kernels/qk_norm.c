// Norms each query and key and interleaves its halves, drops the gates, and takes the values.
// Split:  a task for each token.   Needs: a head size that is a multiple of 16.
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
    size_t keys = op->sides ? op->kv_heads * size : 0;
    const float *x = op->src + token * (op->heads * query_step + op->sides * keys);
    float *dst = op->dst + token * (op->heads * size + 2 * keys);
    for (int head = 0; head < op->heads; head++, x += query_step, dst += size)
        arrange_head(op, x, op->query_norm, dst);
    for (size_t at = 0; at < keys; at += size) {
        arrange_head(op, x + at, op->key_norm, dst + at);
        const float *value = x + (op->sides - 1) * keys + at;
        float gain = op->value_epsilon ? inverse_rms(value, size, op->value_epsilon) : 1;
        for (size_t i = 0; i < size; i += LANES) store(dst + keys + at + i, load(value + i) * gain);
    }
}

EXPORT void ISA(nt_qk_norm)(const Step *step, const QkNorm *op) {
    pool_for(step->pool, arrange_token, op, step->rows);
}
