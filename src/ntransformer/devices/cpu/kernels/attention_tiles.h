// Attention's two products for a few queries of one KV head. Each score, and each dimension of an
// output, is one chain of multiply-adds in a fixed order, whatever it is grouped with.
#pragma once

#include <stdbool.h>

#include "kv.h"

enum {
    QUERIES_AT_ONCE = 4,
    MOST_VECTORS = 4,
    LATENTS_AT_ONCE = LANES == 16 ? 4 : 2,
};

typedef float Head[MAX_HEAD_SIZE];
typedef float Scores[SEGMENT];

// A token's keys or values: where that side of its page starts, and its index there.
typedef struct {
    const uint8_t *side;
    int token;
} Place;

// As many as leave room in the registers for the queries' accumulators.
INLINE int vectors_at_once(int queries) { return queries <= 2 || LANES == 16 ? MOST_VECTORS : 2; }

// scores[q][at + v * LANES + i] = queries[q] . the key of the token i after keys[v].
INLINE void score_vectors(bool quantized, int size, const Head *queries, int count,
                          const Place *keys, Scores *scores, int at) {
    int vectors = vectors_at_once(count), width = quantized ? 1 : 2;
    int stride = PAGE_TOKENS * width, per_line = CACHE_LINE / stride;
    vf sums[QUERIES_AT_ONCE][MOST_VECTORS] = {0}, scales[MOST_VECTORS] = {0};
    const uint8_t *starts[MOST_VECTORS];
    UNROLL for (int v = 0; v < vectors; v++) starts[v] = keys[v].side + keys[v].token * width;
    for (size_t first = 0; first < (size_t)size; first += per_line) {
        UNROLL for (int v = 0; v < vectors; v++) {
            if (quantized && first % KV_BLOCK == 0)
                scales[v] = load_halves(keys[v].side + scale_offset(size, first, keys[v].token));
            // Pages are too short for the hardware to prefetch: ask for the values and the next
            // keys.
            if (v * LANES % PAGE_TOKENS) continue;
            prefetch(keys[v].side + side_bytes(quantized, size) + first * stride, CACHE_LINE);
            prefetch(keys[v + vectors].side + first * stride, CACHE_LINE);
        }
        UNROLL for (int i = 0; i < per_line; i++) {
            vf key[MOST_VECTORS];
            UNROLL for (int v = 0; v < vectors; v++) {
                const uint8_t *from = starts[v] + (first + i) * stride;
                key[v] = quantized ? load_bytes(from) * scales[v] : load_halves(from);
            }
            UNROLL for (int q = 0; q < count; q++) {
                vf query = splat_float(queries[q][first + i]);
                UNROLL for (int v = 0; v < vectors; v++)
                    sums[q][v] = fmadd(query, key[v], sums[q][v]);
            }
        }
    }
    UNROLL for (int q = 0; q < count; q++) {
        UNROLL for (int v = 0; v < vectors; v++) store(scores[q] + at + v * LANES, sums[q][v]);
    }
}

// scores[q][at + t] = queries[q] . the latent at keys[t]. A latent's dimensions lie side by side,
// so each score is summed across lanes.
INLINE void score_few_latents(bool quantized, int count, int size, const Head *queries,
                              const Place *keys, Scores *scores, int at) {
    vf sums[QUERIES_AT_ONCE][LATENTS_AT_ONCE] = {0};
    for (int first = 0; first < size; first += LANES) {
        UNROLL for (int t = 0; t < LATENTS_AT_ONCE; t++) {
            const uint8_t *side = keys[t].side;
            size_t index = element_index(size, 0, first, keys[t].token);
            vf key = quantized ? load_bytes(side + index) *
                                     splat_half(side + scale_offset(size, first, keys[t].token))
                               : load_halves(side + 2 * index);
            UNROLL for (int q = 0; q < count; q++)
                sums[q][t] = fmadd(load(queries[q] + first), key, sums[q][t]);
        }
    }
    UNROLL for (int q = 0; q < count; q++) {
        UNROLL for (int t = 0; t < LATENTS_AT_ONCE; t++) scores[q][at + t] = sum_lanes(sums[q][t]);
    }
}

INLINE void score_latents(bool quantized, int count, int size, const Head *queries,
                          const Place *keys, int from, int to, Scores *scores) {
    for (int at = from * LANES; at < to * LANES; at += LATENTS_AT_ONCE) {
        Place few[LATENTS_AT_ONCE];
        UNROLL for (int t = 0; t < LATENTS_AT_ONCE; t++)
            few[t] = (Place){keys[at / LANES].side, keys[at / LANES].token + at % LANES + t};
        score_few_latents(quantized, count, size, queries, few, scores, at);
    }
}

// outputs[q][first...] += weights[q][j] * the value at values[j], for j from `from` to `to`.
INLINE void mix_vectors(bool quantized, int size, const Scores *weights, int count,
                        const Place *values, int from, int to, Head *outputs, int first,
                        int vectors) {
    vf sums[QUERIES_AT_ONCE][MOST_VECTORS];
    UNROLL for (int q = 0; q < count; q++) {
        UNROLL for (int v = 0; v < vectors; v++) sums[q][v] = load(outputs[q] + first + v * LANES);
    }
    for (int j = from; j < to; j++) {
        const uint8_t *side = values[j].side;
        size_t index = element_index(size, 0, first, values[j].token);
        vf value[MOST_VECTORS], scale = {0};
        UNROLL for (int v = 0; v < vectors; v++) {
            if (quantized && v * LANES % KV_BLOCK == 0)
                scale = splat_half(side + scale_offset(size, first + v * LANES, values[j].token));
            value[v] = quantized ? load_bytes(side + index + v * LANES) * scale
                                 : load_halves(side + 2 * (index + v * LANES));
        }
        UNROLL for (int q = 0; q < count; q++) {
            vf weight = splat_float(weights[q][j]);
            UNROLL for (int v = 0; v < vectors; v++)
                sums[q][v] = fmadd(weight, value[v], sums[q][v]);
        }
    }
    UNROLL for (int q = 0; q < count; q++) {
        UNROLL for (int v = 0; v < vectors; v++) store(outputs[q] + first + v * LANES, sums[q][v]);
    }
}

INLINE void score_as(bool quantized, int count, int size, const Head *queries, const Place *keys,
                     int from, int to, Scores *scores) {
    for (int v = from; v < to; v += vectors_at_once(count))
        score_vectors(quantized, size, queries, count, keys + v, scores, v * LANES);
}

INLINE void mix_as(bool quantized, int count, int size, const Scores *weights, const Place *values,
                   int from, int to, Head *outputs) {
    int first = 0, vectors = vectors_at_once(count);
    for (; first + vectors * LANES <= size; first += vectors * LANES)
        mix_vectors(quantized, size, weights, count, values, from, to, outputs, first, vectors);
    for (; first < size; first += LANES)
        mix_vectors(quantized, size, weights, count, values, from, to, outputs, first, 1);
}

// Calls `function` with the KV type and the number of queries as constants.
#define SPECIALIZE(function, kv, count, ...)                             \
    switch ((kv)->quantized ? -(count) : (count)) {                      \
        case 1: function(false, 1, (kv)->head_size, __VA_ARGS__); break; \
        case 2: function(false, 2, (kv)->head_size, __VA_ARGS__); break; \
        case 3: function(false, 3, (kv)->head_size, __VA_ARGS__); break; \
        case 4: function(false, 4, (kv)->head_size, __VA_ARGS__); break; \
        case -1: function(true, 1, (kv)->head_size, __VA_ARGS__); break; \
        case -2: function(true, 2, (kv)->head_size, __VA_ARGS__); break; \
        case -3: function(true, 3, (kv)->head_size, __VA_ARGS__); break; \
        case -4: function(true, 4, (kv)->head_size, __VA_ARGS__); break; \
    }

// `keys` names the first token of each vector, and is filled up to a multiple of MOST_VECTORS and
// as many again, which are prefetched. `from` and `to` count vectors; `from` is such a multiple.
static void score(const Kv *kv, const Head *queries, int count, const Place *keys, int from, int to,
                  Scores *scores) {
    if (kv->latent) SPECIALIZE(score_latents, kv, count, queries, keys, from, to, scores)
    else SPECIALIZE(score_as, kv, count, queries, keys, from, to, scores)
}

static void mix(const Kv *kv, const Scores *weights, int count, const Place *values, int from,
                int to, Head *outputs) {
    if (from < to) SPECIALIZE(mix_as, kv, count, weights, values, from, to, outputs)
}
