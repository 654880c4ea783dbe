// Attention's inputs where positions come from a bias by distance: clipped heads, and that bias.
// Split:  for the heads, a task for each row. For the bias, one for each BIAS_ROWS rows and
//         DISTANCES distances, whose part of the table it transposes once.
// Needs:  a head size that is a multiple of 16, and a rank up to MAX_BIAS_RANK.
#include "pool.h"
#include "rowwise.h"

enum { BIAS_ROWS = 32, DISTANCES = 128 };

typedef struct {
    const Step *step;
    const void *op;
} Job;

static float growth_at(const Clip *clip, int position) {
    return 1 + clip->growth * logf(MAX(1.0f, (position + 1.0f) / clip->period));
}

// A length that is not finite must not come out as a factor of 0 or 1.
static float shortening(const Clip *clip, float squares) {
    return MIN(1.0f, clip->limit / (sqrtf(squares) + 1e-6f)) + squares * 0;
}

static void write_scaled(float *dst, const float *x, int size, float factor) {
    for (int i = 0; i < size; i += LANES) store(dst + i, load(x + i) * factor);
}

static void clip_row(const void *context, int row) {
    const Job *job = context;
    const ClipHeads *op = job->op;
    const Clip *clip = &op->clip;
    size_t size = clip->size, queries = clip->heads * size, keys = op->kv_heads * size;
    const float *x = op->queries + (size_t)row * op->queries_width;
    float *dst = op->dst + row * (queries + 2 * keys);
    float growth = growth_at(clip, job->step->positions[row]);
    for (size_t i = 0; i < queries; i += LANES) store(dst + i, load(x + i) * load(clip->gains + i));
    for (float *query = dst; query < dst + queries; query += size)
        write_scaled(query, query, size, shortening(clip, sum_of_squares(query, size)) * growth);
    for (size_t at = 0; at < keys; at += size) {
        const float *key = op->keys + row * keys + at, *value = op->values + row * keys + at;
        write_scaled(dst + queries + at, key, size, shortening(clip, sum_of_squares(key, size)));
        write_scaled(dst + queries + keys + at, value, size, inverse_rms(value, size, op->epsilon));
    }
}

EXPORT void ISA(nt_clip_heads)(const Step *step, const ClipHeads *op) {
    pool_for(step->pool, clip_row, &(Job){step, op}, step->rows);
}

static void bias_block(const void *context, int index) {
    const Job *job = context;
    const DistanceBias *op = job->op;
    const Clip *clip = &op->clip;
    int blocks = CEIL_DIV(op->extent, DISTANCES), rank = clip->size;
    int first = index % blocks * DISTANCES, count = MIN(DISTANCES, op->extent - first);
    _Alignas(CACHE_LINE) float table[MAX_BIAS_RANK][DISTANCES], biases[DISTANCES];
    for (int at = 0; at < DISTANCES; at++) {
        size_t distance = op->extent - 1 - first - MIN(at, count - 1);
        for (int i = 0; i < rank; i++) table[i][at] = weight_at(op->table, distance * rank + i);
    }
    size_t row = index / blocks * BIAS_ROWS, end = MIN(row + BIAS_ROWS, (size_t)job->step->rows);
    for (; row < end; row++) {
        const float *sinks = op->src + (row + 1) * op->src_width - clip->heads;
        float growth = growth_at(clip, job->step->positions[row]);
        for (int head = 0; head < clip->heads; head++) {
            const float *x = sinks - (clip->heads - head) * rank;
            float squares = 0;
            vf sums[DISTANCES / LANES] = {0};
            for (int i = 0; i < rank; i++) {
                float value = x[i] * weight_at(clip->gains, head * rank + i);
                squares += value * value;
                UNROLL for (int v = 0; v < DISTANCES / LANES; v++)
                    sums[v] = fmadd(splat_float(value), load(table[i] + v * LANES), sums[v]);
            }
            float factor = shortening(clip, squares) * growth;
            for (int v = 0; v < DISTANCES / LANES; v++) store(biases + v * LANES, sums[v] * factor);
            float *dst = op->dst + (row * clip->heads + head) * (op->extent + 1);
            memcpy(dst + first, biases, count * sizeof *dst);
            if (!first) dst[op->extent] = sinks[head];
        }
    }
}

EXPORT void ISA(nt_distance_bias)(const Step *step, const DistanceBias *op) {
    int tasks = CEIL_DIV(step->rows, BIAS_ROWS) * CEIL_DIV(op->extent, DISTANCES);
    pool_for(step->pool, bias_block, &(Job){step, op}, tasks);
}
