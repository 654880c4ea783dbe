// How keys and values lie in a layer's place in a frame: [head][keys, values].
//
// Keys are [dimension][token], so that a vector of scores needs no sum across lanes. Values are
// [token][dimension]. Either is F16, or int8 followed by an F16 scale for each token and KV_BLOCK
// dimensions; those scales are [block][token] for both. A latent is one side, laid out as values.
#pragma once

#include "quantize.h"

enum { KV_BLOCK = 32 };

// Of one head's keys, or values, in one page.
INLINE size_t side_bytes(int quantized, int head_size) {
    return PAGE_TOKENS * (quantized ? head_size / KV_BLOCK * (KV_BLOCK + 2) : head_size * 2);
}

INLINE uint8_t *keys_of(const Kv *kv, int64_t frame, int head) {
    size_t sides = kv->latent ? head : 2 * head;
    return (uint8_t *)(frame + kv->in_frame) + sides * side_bytes(kv->quantized, kv->head_size);
}

INLINE uint8_t *values_of(const Kv *kv, int64_t frame, int head) {
    return keys_of(kv, frame, head) + (kv->latent ? 0 : side_bytes(kv->quantized, kv->head_size));
}

INLINE size_t scale_offset(int head_size, size_t dimension, size_t token) {
    return PAGE_TOKENS * (head_size + dimension / KV_BLOCK * 2) + 2 * token;
}

INLINE size_t element_index(int head_size, int is_key, size_t dimension, size_t token) {
    return is_key ? dimension * PAGE_TOKENS + token : token * head_size + dimension;
}

// Saturates, since one infinite key or value would spoil every later token.
INLINE void to_halves(uint16_t *halves, vf v) {
    const vf top = splat_float(65504.0f);
    store_halves(halves, choose(v > top, top, choose(v < -top, -top, v)));
}

INLINE void write_side(const Kv *kv, uint8_t *side, int is_key, int token, const float *head) {
    int size = kv->head_size;
    uint16_t halves[MAX_HEAD_SIZE];
    if (!kv->quantized) {
        for (int i = 0; i < size; i += LANES) to_halves(halves + i, load(head + i));
        for (int i = 0; i < size; i++)
            ((uint16_t *)side)[element_index(size, is_key, i, token)] = halves[i];
        return;
    }
    for (int first = 0; first < size; first += KV_BLOCK) {
        int8_t codes[KV_BLOCK];
        to_halves(halves, splat_float(quantize(head + first, KV_BLOCK, codes)));
        memcpy(side + scale_offset(size, first, token), halves, sizeof *halves);
        for (int i = 0; i < KV_BLOCK; i++)
            side[element_index(size, is_key, first + i, token)] = (uint8_t)codes[i];
    }
}
