// How attention's keys and values reach shared memory, KEYS at a time and ahead of their use.
//
// The tensor cores read them as F16: [keys, values][key], with KEY_STRIDE bytes to a row. With
// KV_INT8 a stage holds the bytes as they came, and each thread widens those that it has fetched
// into the one such block that follows the stages.
#pragma once
#include "attention.cuh"

constexpr int THREADS = 32 * QUERY_WARPS * KEY_WARPS * COLUMN_WARPS;
constexpr int KEY_STRIDE = 2 * HEAD_SIZE + 16;  // An odd number of 16 bytes, for ldmatrix.
constexpr int BLOCK_BYTES = SIDES * KEYS * KEY_STRIDE;
constexpr int STAGE_BYTES = KV_INT8 ? SIDES * KEYS * HEAD_SIZE : BLOCK_BYTES;
constexpr int ALL_KEY_BYTES = STAGES * STAGE_BYTES + KV_INT8 * BLOCK_BYTES;

constexpr int PIECES = HEAD_SIZE * VALUE_BYTES / 16;
constexpr int SHARERS = PIECES % 8 == 0 ? 8 : PIECES % 4 == 0 ? 4 : 2;
constexpr int ROUNDS = (KEYS * SHARERS + THREADS - 1) / THREADS, PIECES_A_ROUND = SIDES * PIECES / SHARERS;

// The first key that any row of the tile sees. Those before it may have no frame.
DEVICE int first_seen(const Tile& tile) { return WINDOW ? most(0, least(tile.start, tile.chain_length) + 1 - WINDOW) : 0; }

// Calls use(number, page, index in the page, row of the block, piece of the row) for each 16 bytes
// that are this thread's. Outside of what is seen the nearest key repeats, since masking does not
// cancel rubbish that is not finite.
template <class Use>
DEVICE void for_own_pieces(const Attention& op, const Tile& tile, int head, int first, int end, Use use) {
#pragma unroll
    for (int round = 0; round < ROUNDS; round++) {
        const int key = (round * THREADS + threadIdx.x) / SHARERS;
        if (KEYS * SHARERS % THREADS && key >= KEYS) break;
        int token = least(most(first + key, first_seen(tile)), end - 1);
        if (SPARSE) token = op.chosen[(u64)tile.first_token * op.chosen_width + 1 + token];
        u8* page = page_of(op, tile, token);
        const int key_index = index_in_page(op, token, 0, LATENT ? 0 : head);
#pragma unroll
        for (int i = 0; i < PIECES_A_ROUND; i++) {
            const int is_value = i % SIDES, piece = i / SIDES * SHARERS + threadIdx.x % SHARERS;
            const int index = key_index + is_value * op.kv_heads * HEAD_SIZE + piece * (16 / VALUE_BYTES);
            use(round * PIECES_A_ROUND + i, page, index, is_value * KEYS + key, piece);
        }
    }
}

// The scales of the block that is widened next. They are asked for a whole block before they are used.
struct Scales {
    u32 of[KV_INT8 ? ROUNDS * PIECES_A_ROUND : 1];

    DEVICE void load(const Attention& op, const Tile& tile, int head, int first, int end) {
        if (KV_INT8 && first < end)
            for_own_pieces(op, tile, head, first, end, [&](int n, u8* page, int index, int, int) {
                of[KV_INT8 ? n : 0] = scales_of(op, page)[index / 32];
            });
    }
};

DEVICE void fetch_keys(const Attention& op, const Tile& tile, int head, int first, int end, u8* stage) {
    for_own_pieces(op, tile, head, first, end, [&](int, u8* page, int index, int row, int piece) {
        copy_async_16(stage + row * (KV_INT8 ? HEAD_SIZE : KEY_STRIDE) + 16 * piece, page + VALUE_BYTES * index);
    });
}

// A byte with its sign flipped, below 0x64, is the half 1152 + the byte.
DEVICE void widen_keys(const u8* stage, u8* block, const Scales& scales) {
#pragma unroll
    for (int round = 0; round < ROUNDS; round++) {
        const int key = (round * THREADS + threadIdx.x) / SHARERS;
        if (KEYS * SHARERS % THREADS && key >= KEYS) break;
#pragma unroll
        for (int i = 0; i < PIECES_A_ROUND; i++) {
            const int row = i % SIDES * KEYS + key, piece = i / SIDES * SHARERS + threadIdx.x % SHARERS;
            const Word4 bytes = *(const Word4*)(stage + row * HEAD_SIZE + 16 * piece);
            const u32 scale = scales.of[KV_INT8 ? round * PIECES_A_ROUND + i : 0] * 0x10001u;
            const auto two = [&](u32 word, u32 selector) {
                return shift_and_scale_halves(permute_bytes(word ^ 0x80808080u, 0x64u, selector), 0x64806480u, scale);
            };
            Word4* target = (Word4*)(block + row * KEY_STRIDE + 32 * piece);
            target[0] = {two(bytes.x, 0x4140), two(bytes.x, 0x4342), two(bytes.y, 0x4140), two(bytes.y, 0x4342)};
            target[1] = {two(bytes.z, 0x4140), two(bytes.z, 0x4342), two(bytes.w, 0x4140), two(bytes.w, 0x4342)};
        }
    }
}
