// Copies KV from slot to slot in the layers of one part, one move after the other.
// Layout: see kv.h.
// Split:  a task for each layer.   Limit: cache misses; a key is spread over its page.
#include "kv.h"
#include "pool.h"

static void copy_side(const Kv *kv, int is_key, uint8_t *to, int target, const uint8_t *from,
                      int source) {
    int size = kv->head_size;
    for (int i = 0; i < size; i++) {
        size_t a = element_index(size, is_key, i, target),
               b = element_index(size, is_key, i, source);
        if (kv->quantized) to[a] = from[b];
        else ((uint16_t *)to)[a] = ((const uint16_t *)from)[b];
    }
    for (int i = 0; kv->quantized && i < size; i += KV_BLOCK)
        memmove(to + scale_offset(size, i, target), from + scale_offset(size, i, source), 2);
}

static void move_in_layer(const void *context, int layer) {
    const Moves *moves = context;
    const Kv *kv = &moves->layers[layer];
    if (kv->part != moves->part) return;
    for (int head = 0; head < kv->heads; head++) {
        for (int i = 0; i < moves->count; i++) {
            const int64_t *slots = moves->slots + 2 * i;
            int source = slots[0] % PAGE_TOKENS, target = slots[1] % PAGE_TOKENS;
            int64_t from = slots[0] - source, to = slots[1] - target;
            if (!kv->latent)
                copy_side(kv, 1, keys_of(kv, to, head), target, keys_of(kv, from, head), source);
            copy_side(kv, 0, values_of(kv, to, head), target, values_of(kv, from, head), source);
        }
    }
}

EXPORT void ISA(nt_move_kv)(const Step *step, const Moves *moves) {
    pool_for(step->pool, move_in_layer, moves, moves->layer_count);
}
