// dst[token] = how many tokens it is to attend to, and their indices: its best blocks, and its tail.
// Split:  a block per token, which scores as many blocks as there is room for, a thread each, and
//         then keeps the best KEPT of them in order, until it has seen all. With few tokens, up to
//         gridDim.y blocks score for each, and the last to finish chooses.
// Needs:  KEPT at most half of INDEX_ROOM. To split, SPLIT_SCORES words of `partials`.
// Limit:  at depth, the one SM that chooses.
#include "attention.cuh"

constexpr int INDEX_THREADS = 512, INDEX_ROOM = 4096;
constexpr int WARPS = INDEX_THREADS / 32, OWN = INDEX_ROOM / INDEX_THREADS;

struct Shared {
    float queries[HEAD_SIZE][HEADS];
    u32 scores[INDEX_ROOM];  // The bits of a float that is not negative are in its order.
    int blocks[INDEX_ROOM];
    u32 by_warp[2][WARPS];
};

DEVICE u32 score_of(const Attention& op, const Tile& tile, int index, const Shared& shared) {
    u8* page = page_of(op, tile, index);
    const int first = index_in_page(op, index, 0, 0);
    float sums[HEADS] = {};
#pragma unroll 4
    for (int column = 0; column < HEAD_SIZE; column += 16 / VALUE_BYTES) {
        const Word4 all = *(const Word4*)(page + VALUE_BYTES * (first + column));
        const u32 words[4] = {all.x, all.y, all.z, all.w};
        const float scale = KV_INT8 ? half_to_float(scales_of(op, page)[(first + column) / 32]) : 1;
#pragma unroll
        for (int i = 0; i < 16 / VALUE_BYTES; i++) {
            const u32 word = words[i * VALUE_BYTES / 4];
            const float key = KV_INT8 ? (i8)(word >> i % 4 * 8) * scale : half_to_float(word >> i % 2 * 16);
#pragma unroll
            for (int head = 0; head < HEADS; head++) sums[head] = fmaf(shared.queries[column + i][head], key, sums[head]);
        }
    }
    float total = 0;
#pragma unroll
    for (int head = 0; head < HEADS; head++) total += sums[head] > 0 ? sums[head] : 0;
    return as_bits(total);
}

struct Sums {
    u32 before, all;
};

// Over the threads, in their order. Successive calls must use the two halves of `by_warp` in turn.
DEVICE Sums sum_threads(u32 value, u32* by_warp) {
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    u32 through = value;
#pragma unroll
    for (int apart = 1; apart < 32; apart *= 2) {
        const u32 lower = shuffle(through, most(lane - apart, 0));
        through += lane >= apart ? lower : 0;
    }
    if (lane == 31) by_warp[warp] = through;
    sync_block();
    Sums sums = {through - value, 0};
#pragma unroll
    for (int other = 0; other < WARPS; other++) sums.all += by_warp[other], sums.before += other < warp ? by_warp[other] : 0;
    return sums;
}

// Of equals, the earlier stay.
DEVICE void keep_best(Shared& shared, int held) {
    const int first = OWN * threadIdx.x;
    u32 scores[OWN];
    int blocks[OWN];
#pragma unroll
    for (int i = 0; i < OWN; i++) {
        // One more, so that a place that holds nothing is below them all.
        scores[i] = first + i < held ? shared.scores[first + i] + 1 : 0;
        blocks[i] = first + i < held ? shared.blocks[first + i] : 0;
    }
    const auto reaching = [&](u32 bar) {
        u32 count = 0;
#pragma unroll
        for (int i = 0; i < OWN; i++) count += scores[i] >= bar;
        return count;
    };
    u32 bar = 0;
#pragma unroll 1
    for (int bit = 30; bit >= 0; bit--)
        if (sum_threads(reaching(bar | 1u << bit), shared.by_warp[bit % 2]).all >= KEPT) bar |= 1u << bit;

    const u32 above = reaching(bar + 1);
    const Sums sums = sum_threads(above << 16 | (reaching(bar) - above), shared.by_warp[1]);
    const int equals_kept = KEPT - (sums.all >> 16);
    int equals = sums.before & 0xffff, place = (sums.before >> 16) + least(equals, equals_kept);
#pragma unroll
    for (int i = 0; i < OWN; i++) {
        if (scores[i] < bar || (scores[i] == bar && equals++ >= equals_kept)) continue;
        shared.scores[place] = scores[i] - 1, shared.blocks[place++] = blocks[i];
    }
    sync_block();
}

KERNEL(INDEX_THREADS, 1) choose_blocks(BY_VALUE Attention op) {
    await_previous_kernel();
    allow_next_kernel();
    const Tile tile = op.tiles[blockIdx.x / op.tile_tokens];
    const int within = blockIdx.x % op.tile_tokens, token = tile.first_token + within;
    if (within >= tile.tokens) return;
    const int length = op.positions[token] + 1, blocks = length / BLOCK;
    const int ranges = blocks > KEPT ? least((int)gridDim.y, divide_up(blocks, INDEX_THREADS)) : 1;
    if ((int)blockIdx.y >= ranges) return;
    Shared& shared = *(Shared*)shared_memory();
    for (int item = threadIdx.x; item < HEADS * EIGHTHS; item += INDEX_THREADS) {
        float v[8];
        load_head_8(v, op, token, item / EIGHTHS, item % EIGHTHS * 8, true);
#pragma unroll
        for (int i = 0; i < 8; i++) shared.queries[item % EIGHTHS * 8 + i][item / EIGHTHS] = v[i];
    }
    sync_block();

    // In a tree it is the ancestor at that depth, which comes no later than the token itself.
    const auto index_at = [&](int position) {
        if (position < tile.chain_length) return position;
        const int* nodes = op.tables + tile.tree_at;
        int node = tile.start + within - tile.chain_length;
        const int entered = nodes[3 * node], depth = position - tile.chain_length;
        while (nodes[3 * node + 2] != depth || nodes[3 * node] > entered || entered >= nodes[3 * node + 1]) node--;
        return tile.chain_length + node;
    };
    const auto score = [&](int block) { return score_of(op, tile, index_at((block + 1) * BLOCK - 1), shared); };
    u32* scored = (u32*)op.partials + blockIdx.x * (SPLIT_SCORES / gridDim.x);
    if (ranges > 1) {
        for (int i = blockIdx.y * INDEX_THREADS + threadIdx.x; i < blocks; i += ranges * INDEX_THREADS) scored[i] = score(i);
        if (!arrives_last(op.counters + token, ranges)) return;
    }

    int held = 0;
    for (int next = 0; next < blocks;) {
        const int more = least(blocks - next, INDEX_ROOM - held);
        for (int i = threadIdx.x; i < more; i += INDEX_THREADS) {
            if (blocks > KEPT) shared.scores[held + i] = ranges > 1 ? scored[next + i] : score(next + i);
            shared.blocks[held + i] = next + i;
        }
        held += more, next += more;
        sync_block();
        if (held > KEPT) keep_best(shared, held), held = KEPT;
    }

    float* dst = op.dst + (u64)token * op.chosen_width;
    const int count = held * BLOCK + length % BLOCK;
    for (int i = threadIdx.x; i < op.chosen_width - 1; i += INDEX_THREADS)
        dst[1 + i] = i < count ? index_at((i / BLOCK < held ? shared.blocks[i / BLOCK] : blocks) * BLOCK + i % BLOCK) : 0;
    if (threadIdx.x == 0) dst[0] = count;
}
