// dst = softmax(scale * Q K^T) V over paged KV, for chains and trees, with a running softmax.
// Layout: the tensor cores' rows are a tile's tokens times the query heads of one KV head, so a
//         key is read once for its whole group. K and V pass through shared memory as F16.
// Split:  a block per tile, KV head and range of keys; in it, QUERY_WARPS x KEY_WARPS warps with 16
//         rows and a share of every KEYS keys. The last block of a tile to finish merges the ranges.
//         With STORES, every sequence is a single tile, so a block stores its own new keys.
//         With a WINDOW, the keys that no row of the tile sees are never read.
//         The last EXTENT positions have a bias, which is read only where a tile may reach one.
//         If SPARSE, each token is a tile by itself, and its chosen keys are all that there is.
//         A head too wide for one warp's registers is divided among COLUMN_WARPS, which add up
//         their parts of each score. Query heads that share a LATENT go in groups, as if each group
//         had its own.
// Needs:  HEAD_SIZE a multiple of 16.   Limit: latency, then VRAM; for prompts, shared memory.
#include "attention_keys.cuh"

constexpr int ROWS = 16 * QUERY_WARPS, WARP_KEYS = KEYS / KEY_WARPS;
constexpr int WARP_COLUMNS = HEAD_SIZE / COLUMN_WARPS, WARP_VALUES = VALUE_SIZE / COLUMN_WARPS;
static_assert(COLUMN_WARPS <= 2 && (COLUMN_WARPS == 1 || !STORES));

// One barrier a block will do, if a stage is filled only once all have gone on to the next.
constexpr bool ONE_BARRIER = !STORES && !KV_INT8;

// More ranges than twice this are merged so many at a time, and then those results.
constexpr int MERGED_AT_ONCE = 16;

// A row of results is its unnormalized values, then its largest score and its sum of weights.
constexpr int RESULT_FLOATS = VALUE_SIZE + 4;

// Finite, so that a range in which a row sees no key gives weights of 0 and not NaN.
constexpr float NO_SCORE = -1e30f;

struct Merged {
    Float4 values = {0, 0, 0, 0};
    float largest = NO_SCORE, weights = 0;

    // The loads go in batches. A loop of unknown length would wait for each of its last ones in turn.
    DEVICE void add(const float* row, int count, int column) {
        constexpr int BATCH = HEAD_SIZE < 128 ? 8 : 16;  // No more registers than the keys took.
        for (int first = 0; first < count; first += BATCH, row += BATCH * ROWS * RESULT_FLOATS) {
            Float4 v[BATCH] = {};
            Float2 theirs[BATCH] = {};
#pragma unroll
            for (int i = 0; i < BATCH; i++) {
                const float* source = row + i * ROWS * RESULT_FLOATS;
                if (first + i < count) v[i] = *(const Float4*)(source + column), theirs[i] = *(const Float2*)(source + VALUE_SIZE);
            }
#pragma unroll
            for (int i = 0; i < BATCH && first + i < count; i++) add(v[i], theirs[i]);
        }
    }

    DEVICE void add(Float4 v, Float2 theirs) {
        const float top = fmaxf(largest, theirs.x), old = fast_exp2(largest - top), now = fast_exp2(theirs.x - top);
        values = {values.x * old + v.x * now, values.y * old + v.y * now, values.z * old + v.z * now,
                  values.w * old + v.w * now};
        weights = weights * old + theirs.y * now;
        largest = top;
    }
};

KERNEL(THREADS, BLOCKS) attention(BY_VALUE Attention op) {
    // Late tiles of a prompt see the most keys, so they go first.
    const int tile_index = gridDim.x - 1 - blockIdx.x, head = blockIdx.y;
    Tile tile = op.tiles[SPARSE ? tile_index / op.tile_tokens : tile_index];
    if (SPARSE) {
        await_previous_kernel();
        if (tile_index % op.tile_tokens >= tile.tokens) return;
        tile.first_token += tile_index % op.tile_tokens, tile.tokens = 1;
        tile.chain_length = op.chosen[(u64)tile.first_token * op.chosen_width];
        tile.start = tile.chain_length - 1;
    } else if (!STORES) {
        // Tiles are cut for the model's widest group, so a layer with a narrower one joins several.
        const int joined = ROWS / GROUP / op.tile_tokens;
        if (tile.number % joined) return;
        for (int n = 1; n < joined && tile_index + n < (int)gridDim.x && op.tiles[tile_index + n].number == tile.number + n; n++)
            tile.tokens += op.tiles[tile_index + n].tokens;
    }
    const int lane = threadIdx.x % 32, g = lane / 4, t = lane % 4;
    const int warp = warp_index() / COLUMN_WARPS, share = warp_index() % COLUMN_WARPS;
    const int rows = tile.tokens * GROUP, length = tile.start + tile.tokens;
    const int oldest = first_seen(tile) / KEYS * KEYS;
    const int range = most(LEAST_RANGE, round_up(divide_up(length - oldest, gridDim.z), KEYS));
    const int ranges = divide_up(length - oldest, range), first = oldest + blockIdx.z * range, end = least(first + range, length);
    const int warp_row = warp / KEY_WARPS * 16, warp_key = warp % KEY_WARPS * WARP_KEYS;
    if (first >= length) return;

    u8* stages = shared_memory();
    // Once they are in registers, the queries can give their room to the keys.
    u8* queries = stages + STORES * ALL_KEY_BYTES;
    int fetched = 0;
    const auto fetch_next = [&] {
        const int start = first + fetched * KEYS;
        if (start < end) fetch_keys(op, tile, head, start, end, stages + fetched % STAGES * STAGE_BYTES);
        commit_copies();
        fetched++;
    };
#if STORES
    // The keys of earlier steps can be on their way while the kernel before this one drains,
    // unless that is what brings them.
    if (op.follows_staging) await_previous_kernel();
#pragma unroll 1
    while (fetched < STAGES && first + (fetched + 1) * KEYS <= tile.start) fetch_next();
    for (int index = most(first + fetched * KEYS, first_seen(tile)) + threadIdx.x; index < least(end, first + 256); index += THREADS) {
        const u8* key = page_of(op, tile, index) + index_in_page(op, index, 0, head) * VALUE_BYTES;
#pragma unroll
        for (int at = 0; at < HEAD_SIZE * VALUE_BYTES; at += 64)
            prefetch_to_l2(key + at), prefetch_to_l2(key + op.kv_heads * HEAD_SIZE * VALUE_BYTES + at);
    }
#endif
    await_previous_kernel();
    allow_next_kernel();

    // Scores are in units of log 2. Rows past the tile's last repeat it.
#pragma unroll
    for (int round = 0; round < divide_up(ROWS * EIGHTHS, THREADS); round++) {
        const int item = least(round * THREADS + (int)threadIdx.x, ROWS * EIGHTHS - 1);
        const int row = least(item / EIGHTHS, rows - 1), column = item % EIGHTHS * 8;
        float v[8];
        load_head_8(v, op, tile.first_token + row / GROUP, head * GROUP + row % GROUP, column, true);
        float scale = op.scale * 1.44269504f;
        if (GROWS) scale *= 1 + op.growth * logf(1 + op.positions[tile.first_token + row / GROUP] / op.period);
        if (round * THREADS + threadIdx.x < ROWS * EIGHTHS)
            *(Word4*)(queries + item / EIGHTHS * KEY_STRIDE + 2 * column) = pack_8(v, scale);
    }
#if STORES
    if (end > tile.start) store_tokens(op, tile, head, most(first, tile.start), end);
#endif
    sync_block();
    u32 q[WARP_COLUMNS / 16][4];
#pragma unroll
    for (int k = 0; k < WARP_COLUMNS / 16; k++)
        load_matrices(q[k], queries + (warp_row + lane % 16) * KEY_STRIDE + 2 * share * WARP_COLUMNS + 32 * k + lane / 16 * 16);
    if (!STORES) sync_block();
    const int own_index[2] = {tile.start + least(warp_row + g, rows - 1) / GROUP,
                             tile.start + least(warp_row + 8 + g, rows - 1) / GROUP};
    const auto node = [&](int index) {
        return op.tables + tile.tree_at + 3 * most(least(index, length - 1) - tile.chain_length, 0);
    };
    const auto position_of = [&](int index) {
        return least(index, length - 1) < tile.chain_length ? index : tile.chain_length + node(index)[2];
    };
    const auto bias_of = [&](int row) {
        return op.bias + ((u64)(tile.first_token + row / GROUP) * op.heads + head * GROUP + row % GROUP) * (EXTENT + 1);
    };

    float out[WARP_VALUES / 8][4] = {}, largest[2] = {NO_SCORE, NO_SCORE}, weights[2] = {};
    Scales scales;
    scales.load(op, tile, head, first, end);
    for (int start = first, done = 0; start < end; start += KEYS, done++) {
#pragma unroll 1
        while (fetched < done + STAGES - ONE_BARRIER) fetch_next();
        wait_for_copies<STAGES - 1 - ONE_BARRIER>();
        u8* block = stages + (KV_INT8 ? STAGES : done % STAGES) * STAGE_BYTES;
        if (KV_INT8) widen_keys(stages + done % STAGES * STAGE_BYTES, block, scales);
        scales.load(op, tile, head, start + KEYS, end);
        sync_block();
        if (ONE_BARRIER) fetch_next();
        const u8* keys = block + warp_key * KEY_STRIDE;
        float scores[WARP_KEYS / 8][4] = {};
        if (warp_row < rows) {
#pragma unroll
            for (int k = 0; k < WARP_COLUMNS / 16; k++)
#pragma unroll
                for (int n = 0; n < WARP_KEYS / 16; n++) {
                    u32 b[4];
                    load_matrices(b, keys + (16 * n + lane / 16 * 8 + lane % 8) * KEY_STRIDE + 2 * share * WARP_COLUMNS + 32 * k + lane / 8 % 2 * 16);
                    mma_f16_m16n8k16(scores[2 * n], q[k], b[0], b[1]);
                    mma_f16_m16n8k16(scores[2 * n + 1], q[k], b[2], b[3]);
                }
        }
        if (COLUMN_WARPS > 1) {
            Float4* parts = (Float4*)(stages + ALL_KEY_BYTES);
#pragma unroll
            for (int n = 0; n < WARP_KEYS / 8; n++) parts[n * THREADS + threadIdx.x] = {scores[n][0], scores[n][1], scores[n][2], scores[n][3]};
            sync_block();
#pragma unroll
            for (int n = 0; n < WARP_KEYS / 8; n++) {
                const Float4 other = parts[n * THREADS + (threadIdx.x ^ 32)];
                scores[n][0] += other.x, scores[n][1] += other.y, scores[n][2] += other.z, scores[n][3] += other.w;
            }
        }
        if (warp_row < rows) {
            const auto index_of = [&](int i) { return start + warp_key + i / 4 * 8 + 2 * t + i % 2; };
            if (EXTENT && start + KEYS + EXTENT > least(tile.start, tile.chain_length)) {
                const int own_position[2] = {position_of(own_index[0]), position_of(own_index[1])};
                const float* own_bias[2] = {bias_of(least(warp_row + g, rows - 1)), bias_of(least(warp_row + 8 + g, rows - 1))};
#pragma unroll
                for (int i = 0; i < WARP_KEYS / 2; i++) {
                    const int at = EXTENT - 1 - own_position[i / 2 % 2] + position_of(index_of(i));
                    if (at >= 0 && at < EXTENT) scores[i / 4][i % 4] += 1.44269504f * own_bias[i / 2 % 2][at];
                }
            }
            if (start + KEYS > tile.start) {
#pragma unroll
                for (int i = 0; i < WARP_KEYS / 2; i++)
                    if (index_of(i) > own_index[i / 2 % 2]) scores[i / 4][i % 4] = minus_infinity();
            }
            if (WINDOW) {
                const int own_position[2] = {position_of(own_index[0]), position_of(own_index[1])};
#pragma unroll
                for (int i = 0; i < WARP_KEYS / 2; i++)
                    if (own_position[i / 2 % 2] - position_of(index_of(i)) >= WINDOW) scores[i / 4][i % 4] = minus_infinity();
            }
            if (least(start + KEYS, end) > tile.chain_length) {
                const int entered[2] = {*node(own_index[0]), *node(own_index[1])};
#pragma unroll
                for (int i = 0; i < WARP_KEYS / 2; i++) {
                    const int* interval = node(index_of(i));
                    const bool ancestor = (interval[0] <= entered[i / 2 % 2]) & (entered[i / 2 % 2] < interval[1]);
                    if (index_of(i) >= tile.chain_length && !ancestor) scores[i / 4][i % 4] = minus_infinity();
                }
            }

            float fades[2];
#pragma unroll
            for (int h = 0; h < 2; h++) {
                float top = largest[h];
#pragma unroll
                for (int n = 0; n < WARP_KEYS / 8; n++) top = fmaxf(top, fmaxf(scores[n][2 * h], scores[n][2 * h + 1]));
                top = max_lanes<4>(top);
                fades[h] = fast_exp2(largest[h] - top);
                largest[h] = top;
                weights[h] *= fades[h];
#pragma unroll
                for (int i = 0; i < WARP_KEYS / 4; i++) {
                    float& score = scores[i / 2][2 * h + i % 2];
                    weights[h] += score = fast_exp2(score - top);
                }
            }
            // Deep in a text, a new largest score is rare.
            if (STORES || fades[0] != 1 || fades[1] != 1) {
#pragma unroll
                for (int i = 0; i < WARP_VALUES / 2; i++) out[i / 4][i % 4] *= fades[i / 2 % 2];
            }

            const u8* values = keys + (LATENT ? 2 * (HEAD_SIZE - LATENT) : KEYS * KEY_STRIDE) + 2 * share * WARP_VALUES;
#pragma unroll
            for (int k = 0; k < WARP_KEYS / 16; k++) {
                const float *low = scores[2 * k], *high = scores[2 * k + 1];
                const u32 p[4] = {pack_halves(low[0], low[1]), pack_halves(low[2], low[3]),
                                  pack_halves(high[0], high[1]), pack_halves(high[2], high[3])};
#pragma unroll
                for (int n = 0; n < WARP_VALUES / 16; n++) {
                    u32 b[4];
                    load_matrices_transposed(b, values + (16 * k + lane % 16) * KEY_STRIDE + 32 * n + lane / 16 * 16);
                    mma_f16_m16n8k16(out[2 * n], p, b[0], b[1]);
                    mma_f16_m16n8k16(out[2 * n + 1], p, b[2], b[3]);
                }
            }
        }
        if (!ONE_BARRIER) sync_block();
    }

    const auto dst_of = [&](int row) {
        return op.dst + ((u64)(tile.first_token + row / GROUP) * op.heads + head * GROUP + row % GROUP) * VALUE_SIZE;
    };
    const auto inverse_total = [&](int row, float top, float total) {
        if (EXTENT) total += fast_exp2(bias_of(row)[EXTENT] * 1.44269504f - top);
        return 1 / (op.sinks ? total + fast_exp2(op.sinks[head * GROUP + row % GROUP] * 1.44269504f - top) : total);
    };
    if (KEY_WARPS == 1 && (!SPLITS || ranges == 1)) {
#pragma unroll
        for (int h = 0; h < 2; h++) {
            const int row = warp_row + 8 * h + g;
            const float total = sum_lanes<4>(weights[h]);
            if (row >= rows) continue;
            const float by = inverse_total(row, largest[h], total);
#pragma unroll
            for (int n = 0; n < WARP_VALUES / 8; n++)
                *(Float2*)(dst_of(row) + share * WARP_VALUES + 8 * n + 2 * t) = {out[n][2 * h] * by, out[n][2 * h + 1] * by};
        }
        return;
    }

    if (ONE_BARRIER) sync_block();
    float* results = (float*)stages;
#pragma unroll
    for (int h = 0; h < 2; h++) {
        const int row = warp_row + 8 * h + g;
        float* result = results + (warp % KEY_WARPS * ROWS + row) * RESULT_FLOATS;
        const float total = sum_lanes<4>(weights[h]);
        if (row >= rows) continue;
#pragma unroll
        for (int n = 0; n < WARP_VALUES / 8; n++) *(Float2*)(result + share * WARP_VALUES + 8 * n + 2 * t) = {out[n][2 * h], out[n][2 * h + 1]};
        if (t == 0 && share == 0) *(Float2*)(result + VALUE_SIZE) = {largest[h], total};
    }
    sync_block();

    // Each range has a place, and so has each group of them. With no target the result is final.
    const int job = tile_index * gridDim.y + head, most_groups = divide_up(gridDim.z, MERGED_AT_ONCE);
    const auto place = [&](int n) { return op.partials + ((u64)job * (gridDim.z + most_groups) + n) * ROWS * RESULT_FLOATS; };
    const auto merge = [&](const float* sources, int count, float* target) {
        for (int item = threadIdx.x; item < rows * (VALUE_SIZE / 4); item += THREADS) {
            const int row = item / (VALUE_SIZE / 4), column = item % (VALUE_SIZE / 4) * 4;
            Merged all;
            all.add(sources + row * RESULT_FLOATS, count, column);
            if (target) {
                *(Float4*)(target + row * RESULT_FLOATS + column) = all.values;
                if (column == 0) *(Float2*)(target + row * RESULT_FLOATS + VALUE_SIZE) = {all.largest, all.weights};
            } else {
                const float by = inverse_total(row, all.largest, all.weights);
                *(Float4*)(dst_of(row) + column) = {all.values.x * by, all.values.y * by, all.values.z * by, all.values.w * by};
            }
        }
    };
    const auto is_last = [&](int counter, int count) { return arrives_last(op.counters + job * (1 + most_groups) + counter, count); };
    merge(results, KEY_WARPS, ranges == 1 ? nullptr : place(blockIdx.z));
    if (ranges == 1) return;

    int from = 0, count = ranges;
    if (ranges > 2 * MERGED_AT_ONCE) {
        const int group = blockIdx.z / MERGED_AT_ONCE, members = least(MERGED_AT_ONCE, ranges - group * MERGED_AT_ONCE);
        if (!is_last(1 + group, members)) return;
        merge(place(group * MERGED_AT_ONCE), members, place(gridDim.z + group));
        from = gridDim.z, count = divide_up(ranges, MERGED_AT_ONCE);
    }
    if (is_last(0, count)) merge(place(from), count, nullptr);
}
