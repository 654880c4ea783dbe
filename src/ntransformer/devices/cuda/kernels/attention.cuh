// The KV cache of one layer, and how new keys and values get into it.
//
// A page's slot holds every head's key, then every head's value, HEAD_SIZE each. They are F16, or
// with KV_INT8 they are int8, and an F16 scale for each 32 follows the page's last slot.
// A LATENT has no values: the last so many of its key serve as those.
#pragma once
#include "step.cuh"

struct Attention {
    const float* qkv;
    const Float2* angles;
    float* dst;
    const int* positions;
    const Tile* tiles;
    const int* tables;
    float* partials;
    u32* counters;
    const float* sinks;
    const float* chosen;
    const float* bias;
    int chosen_width;
    int tile_tokens;  // The most in a tile.
    int heads;
    int kv_heads;
    int qkv_heads;  // All that a row of `qkv` has.
    int part;  // Of the step's table of frames.
    int in_frame;
    int follows_staging;
    int period;
    float scale;
    float growth;
};

constexpr int VALUE_BYTES = KV_INT8 ? 1 : 2, EIGHTHS = HEAD_SIZE / 8;
constexpr int SIDES = LATENT ? 1 : 2, VALUE_SIZE = LATENT ? LATENT : HEAD_SIZE;

// Eight values of one of the heads in `qkv`. No branch comes between the loads, so all are in
// flight at once.
DEVICE void load_head_8(float (&v)[8], const Attention& op, int token, int head, int column, bool rotated) {
    load_8(v, op.qkv + ((u64)token * op.qkv_heads + head) * HEAD_SIZE + column);
#pragma unroll
    for (int i = 0; i < 4; i++) {
        const int pair = column / 2 + i;
        const bool turns = 2 * ROTATED_PAIRS == HEAD_SIZE || pair < ROTATED_PAIRS;
        const Float2 by = op.angles[token * ROTATED_PAIRS + (turns ? pair : 0)];
        const float x = v[2 * i], y = v[2 * i + 1];
        if (rotated && turns) v[2 * i] = x * by.x - y * by.y, v[2 * i + 1] = x * by.y + y * by.x;
    }
}

DEVICE Word4 pack_8(const float (&v)[8], float by = 1) {
    return {pack_halves(v[0] * by, v[1] * by), pack_halves(v[2] * by, v[3] * by), pack_halves(v[4] * by, v[5] * by),
            pack_halves(v[6] * by, v[7] * by)};
}

// Of the token at that index. A stage has an odd address, and holds only this layer.
DEVICE u8* page_of(const Attention& op, const Tile& tile, int index) {
    const u64 frame = ((const u64*)op.tables)[tile.frames_at + op.part * tile.listed_pages + index / PAGE_SIZE];
    return (u8*)(frame + (frame & 1 ? -1 : op.in_frame));
}

// Counted in values from the start of the page.
DEVICE int index_in_page(const Attention& op, int index, int is_value, int head) {
    return ((SIDES * (index % PAGE_SIZE) + is_value) * op.kv_heads + head) * HEAD_SIZE;
}

DEVICE u16* scales_of(const Attention& op, u8* page) { return (u16*)(page + SIDES * PAGE_SIZE * op.kv_heads * HEAD_SIZE); }

// Whether this block is the last of `count` to get here. It then sees what the others have written.
DEVICE bool arrives_last(u32* arrived, int count) {
    fence_device();
    sync_block();
    if (!count_in_block(threadIdx.x == 0 && atomic_add(arrived, 1) == (u32)count - 1)) return false;
    fence_device();
    if (threadIdx.x == 0) *arrived = 0;
    return true;
}

// The whole block stores one head's keys and values for the tile's tokens in [first, end).
DEVICE void store_tokens(const Attention& op, const Tile& tile, int head, int first, int end) {
    const int count = (end - first) * SIDES * EIGHTHS;
    for (int item = threadIdx.x; (item & ~31) < count; item += blockDim.x) {
        const int at = least(item, count - 1), column = at % EIGHTHS * 8, is_value = at / EIGHTHS % SIDES;
        const int index = first + at / (SIDES * EIGHTHS), token = tile.first_token + index - tile.start;
        u8* page = page_of(op, tile, index);
        const int place = index_in_page(op, index, is_value, head) + column;
        float v[8];
        load_head_8(v, op, token, op.heads + is_value * op.kv_heads + head, column, !is_value);
#if KV_INT8
        const Quantized q = quantize_8<false>(v);
        if (item >= count) continue;
        *(Word2*)(page + place) = q.bytes;
        if (column % 32 == 0) scales_of(op, page)[place / 32] = (u16)pack_halves(q.scale, 0);
#else
        if (item >= count) continue;
        *(Word4*)(page + 2 * place) = pack_8(v);
#endif
    }
}
