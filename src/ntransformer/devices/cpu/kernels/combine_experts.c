// dst = (the weighted sum of a token's experts, and its shared one) * scale + residual.
// Split:  a task for each token.   Needs: width a multiple of 16.   Limit: the caches.
#include "pool.h"
#include "rowwise.h"

static void combine_token(const void *context, int token) {
    const CombineExperts *op = context;
    size_t row = (size_t)token * op->width;
    const float *results = op->results + row * op->used;
    const float *weights = op->choices + ((size_t)token * 2 + 1) * op->used;
    vf share = splat_float(op->shared_gate ? sigmoid_of(op->shared_gate[token]) : 1);
    for (int at = 0; at < op->width; at += LANES) {
        vf sum = {0};
        for (int i = 0; i < op->used; i++)
            sum = fmadd(load(results + (size_t)i * op->width + at), splat_float(weights[i]), sum);
        if (op->shared) sum = fmadd(load(op->shared + row + at), share, sum);
        sum *= op->scale;
        store(op->dst + row + at, op->residual ? sum + load(op->residual + row + at) : sum);
    }
}

EXPORT void ISA(nt_combine_experts)(const Step *step, const CombineExperts *op) {
    pool_for(step->pool, combine_token, op, step->rows);
}
