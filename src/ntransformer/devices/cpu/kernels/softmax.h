// What dense and sparse attention share: queries, and a softmax taken a segment at a time.
#pragma once

#include <math.h>

#include "attention_tiles.h"
#include "rowwise.h"

// Part of a softmax: the largest score, the sum of exp(score - largest), and values so weighted.
typedef struct {
    float largest, total, mixed[];
} Partial;

static void rotate(const Attention *op, int row, int head, float scale, float *restrict out) {
    int size = op->kv.head_size;
    const float *x = op->qkv + (size_t)row * op->qkv_width + head * size;
    const float *turn = op->angles + (size_t)row * op->rotated;
    for (int i = 0; i < op->rotated; i += 2) {
        out[i] = (x[i] * turn[i] - x[i + 1] * turn[i + 1]) * scale;
        out[i + 1] = (x[i] * turn[i + 1] + x[i + 1] * turn[i]) * scale;
    }
    for (int i = op->rotated; i < size; i++) out[i] = x[i] * scale;
}

static const int64_t *frames_of(const Step *step, const Kv *kv, const Span *span) {
    return step->frames + kv->part * step->listed_pages + span->pages;
}

static const float *bias_of(const Attention *op, int row, int head) {
    return op->bias + ((size_t)row * op->heads + head) * (op->extent + 1);
}

// Turns the scores from `from` to `count` into weights, and returns their total.
static float soften(float *scores, int from, int count, float *largest) {
    scores += from / LANES * LANES;
    count -= from / LANES * LANES;
    for (int i = 0; i < from % LANES; i++) scores[i] = -INFINITY;
    for (int i = count; i % LANES; i++) scores[i] = -INFINITY;
    vf tops = splat_float(-INFINITY), total = {0};
    for (int i = 0; i < count; i += LANES)
        tops = choose(load(scores + i) > tops, load(scores + i), tops);
    float top = tops[0];
    for (int i = 1; i < LANES; i++) top = MAX(top, tops[i]);
    for (int i = 0; i < count; i += LANES) {
        vf weights = exponential(load(scores + i) - top);
        store(scores + i, weights);
        total += weights;
    }
    *largest = top;
    return sum_lanes(total);
}

static void merge(Partial *into, const Partial *part, int size) {
    float largest = MAX(into->largest, part->largest);
    vf shrink = exponential((vf){into->largest - largest, part->largest - largest});
    into->largest = largest;
    into->total = into->total * shrink[0] + part->total * shrink[1];
    for (int i = 0; i < size; i += LANES)
        store(into->mixed + i,
              load(into->mixed + i) * shrink[0] + load(part->mixed + i) * shrink[1]);
}

static void write_output(const Attention *op, int row, int head, const Partial *whole) {
    int size = op->kv.latent ? op->kv.latent : op->kv.head_size;
    float *dst = op->dst + ((size_t)row * op->heads + head) * size, total = whole->total;
    // Should this overflow, the sink has all the weight, and 0 is the right result.
    if (op->sinks) total += expf(weight_at(op->sinks, head) - whole->largest);
    if (op->bias) total += expf(bias_of(op, row, head)[op->extent] - whole->largest);
    float inverse = 1 / total;
    const float *mixed = whole->mixed + op->kv.head_size - size;
    for (int i = 0; i < size; i += LANES) store(dst + i, load(mixed + i) * inverse);
}
