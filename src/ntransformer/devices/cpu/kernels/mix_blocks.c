// What joins the outputs of earlier layers, or of an earlier pass through a loop, to a row.
// Split:  a task for each row.   Needs: a width that is a multiple of 16.
#include "pool.h"
#include "rowwise.h"

static float dot(const float *x, const float *y, int count) {
    vf sum = {0};
    for (int i = 0; i < count; i += LANES) sum = fmadd(load(x + i), load(y + i), sum);
    return sum_lanes(sum);
}

static void mix_row(const void *context, int row) {
    const MixBlocks *op = context;
    size_t width = op->width, count = op->count;
    const float *query = op->queries + op->row * width, *sources[MAX_MIXED_BLOCKS + 1];
    for (size_t i = 0; i < count; i++) sources[i] = op->blocks + (row * count + i) * width;
    sources[count] = op->src + row * width;

    float shares[MAX_MIXED_BLOCKS + 1], largest = -INFINITY, total = 0;
    float gain = inverse_rms(sources[count], width, op->epsilon);
    for (size_t i = 0; i <= count; i++) {
        shares[i] = dot(sources[i], query, width) * (i == count ? gain : 1) / sqrtf(width);
        largest = MAX(largest, shares[i]);
    }
    for (size_t i = 0; i <= count; i++) total += shares[i] = expf(shares[i] - largest);
    shares[count] *= gain;
    for (size_t at = 0; at < width; at += LANES) {
        vf sum = {0};
        for (size_t i = 0; i <= count; i++)
            sum = fmadd(load(sources[i] + at), splat_float(shares[i]), sum);
        store(op->dst + row * width + at, sum * (1 / total));
    }
}

EXPORT void ISA(nt_mix_blocks)(const Step *step, const MixBlocks *op) {
    pool_for(step->pool, mix_row, op, step->rows);
}

static void blend_row(const void *context, int row) {
    const Blend *op = context;
    size_t width = op->width;
    const float *src = op->src + 2 * row * width, *gates = op->gates + 2 * row * width;
    for (size_t at = 0; at < width; at += LANES) {
        vf kept = load(src + at) * (1 - capped(load(gates + width + at), 1));
        store(op->dst + row * width + at,
              fmadd(load(src + width + at), capped(load(gates + at), 1), kept));
    }
}

EXPORT void ISA(nt_blend)(const Step *step, const Blend *op) {
    pool_for(step->pool, blend_row, op, step->rows);
}
