// Y = X * W^T for up to TOKENS rows of X, on the int8 tensor cores, with the op's norm, gate and residual.
// Layout: W in GGUF blocks of TYPE or SECOND_TYPE, copied to shared memory as it is. X as
//         staged_narrow.cuh has it.
// Split:  a block per SM, with an equal share of the pairs of rows, which it takes in groups of up to
//         ROW_TILES tiles of 8 pairs. A tile has TEAMS warps, each with a quarter of every step.
//         Other warps only copy, through STAGES buffers and on from one group into the next: a warp
//         that waits for room in the load queue cannot multiply meanwhile.
// Needs:  K a multiple of the block size.   Limit: VRAM bandwidth, or instruction issue.
//
// A lane decodes whole units, as in matvec.cu, which takes the fewest instructions. The tensor cores
// add across the four lanes of a row, whose units have different scales. So each of the four has two
// of the 8 columns of X to itself, for two tokens, and gives the other columns zeros. Those two
// columns of the result end in that same lane.
#include "staged_narrow.cuh"
#include "twins.cuh"

constexpr int TEAMS = 4, PAIRS = 8 * ROW_TILES, MULTIPLIERS = 32 * TEAMS * ROW_TILES, COPIERS = 128;
constexpr int UNITS = COLUMNS / 32, STEPS = divide_up(COLUMNS, NARROW_STEP_COLUMNS);

// Of one step: the first row of each pair, and then the second.
template <class T>
struct Weights {
    static constexpr int ROW_BYTES = UNITS / T::UNITS * T::BYTES;
    static constexpr int BYTES = 32 / T::UNITS * T::BYTES, LAST_BYTES = ROW_BYTES - (STEPS - 1) * BYTES;  // Of a row.
    // They start up to this far past a 16-byte boundary.
    static constexpr int LEAD_MASK = 16 - ((BYTES | ROW_BYTES | 16) & -(BYTES | ROW_BYTES | 16));
    // Odd, so that 8 rows use all banks. Blocks that are read 16 bytes at a time do so unpadded.
    static constexpr int PIECES = divide_up(BYTES + LEAD_MASK, 16), STRIDE = 16 * (PIECES | (T::ALIGN < 16));
    // With a gap, so that what a decoder reads beside a block is never being copied to.
    static constexpr int GAP = T::ALIGN < 4 ? 128 : 0, ROOM = 2 * PAIRS * STRIDE + GAP;
};

// What follows the table in shared memory.
template <class T>
struct Buffers {
    u32 zeros[64];
    Float2 handed_in[TEAMS][PAIRS * TOKENS];
    StagedSlice inputs[STAGES][TOKENS][4];
    u8 weights[Weights<T>::GAP + STAGES * Weights<T>::ROOM];
};

// A block's next pairs.
struct Group {
    int first, end_of_all;

    // The last two groups are alike, since a small one would keep too few bytes in flight.
    DEVICE int pairs() const {
        const int left = end_of_all - first;
        return least(left, left > PAIRS && left < 2 * PAIRS ? 8 * divide_up(left, 16) : PAIRS);
    }
    DEVICE bool exists() const { return first < end_of_all; }
    DEVICE void advance() { first += pairs(); }
};

DEVICE int next_stage(int stage) { return stage + 1 == STAGES ? 0 : stage + 1; }

template <class T>
DEVICE void copy(const Linear& op, const Part& part, Buffers<T>& buffers, const Group start) {
    using W = Weights<T>;
    // Eight threads share a row, and all of them a tile.
    const u32 thread = threadIdx.x - MULTIPLIERS;
    const int share = thread % 8 * 16, pair = thread / 8 % 8, second = thread / 64;
    Group group = start;
    int step = 0, stage = 0, pairs = 0;
    const u8* rows[ROW_TILES];
    const auto fetch_weights = [&] {
        if (step == 0) {
            pairs = group.pairs();
#pragma unroll
            for (int tile = 0; tile < ROW_TILES; tile++)
                rows[tile] = row_of_pair(part, group.first + 8 * tile + pair, second, W::ROW_BYTES);
        }
        u8* target = buffers.weights + W::GAP + stage * W::ROOM + (second * PAIRS + pair) * W::STRIDE;
        const int bytes = step == STEPS - 1 ? W::LAST_BYTES : W::BYTES;
#pragma unroll
        for (int tile = 0; tile < ROW_TILES; tile++) {
            if (8 * tile + pair >= pairs) break;
            // The eight keep to the cache's lines, or each line would be asked for twice.
            const int in_line = (u32)(u64)rows[tile] & 127, own = share - (in_line & ~15), end = bytes + in_line - share;
            const u8* source = rows[tile] + (share - in_line);
#pragma unroll
            for (int at = 0; at < 16 * W::PIECES + 112; at += 128)
                copy_async_16_if((at || own >= 0) && (at + 128 <= W::LAST_BYTES || at < end),
                                 target + 8 * tile * W::STRIDE + own + at, source + at);
            rows[tile] += W::BYTES;
        }
    };
    const auto fetch_input = [&] {
        constexpr int BYTES = sizeof(buffers.inputs[0]);
        if (!group.exists()) return;
        u8* target = (u8*)buffers.inputs[stage] + 16 * thread;
        const u8* source = op.staged + (step * BYTES + 16 * thread);
#pragma unroll
        for (int at = 0; at < BYTES; at += 16 * COPIERS)
            copy_async_16_if(at + 16 * COPIERS <= BYTES || at + 16 * thread < BYTES, target + at, source + at);
    };
    const auto move_on = [&] {
        commit_copies();
        stage = next_stage(stage);
        if (++step == STEPS) step = 0, group.advance();
    };

    // Only one step of W goes ahead of X, which would queue behind any more.
    fetch_weights();
    await_previous_kernel();
    allow_next_kernel();
    fetch_input(), move_on();
#pragma unroll 1
    for (int i = 2; i < STAGES; i++) fetch_input(), fetch_weights(), move_on();
    for (Group multiplied = start; multiplied.exists(); multiplied.advance()) {
#pragma unroll 1
        for (int i = 0; i < STEPS; i++) {
            wait_for_copies<STAGES - 2>();
            sync_block_from_any_branch();
            fetch_input(), fetch_weights(), move_on();
        }
        sync_block_from_any_branch();
    }
}

// Adds a unit of two rows times two tokens. `quants` are this lane's column of X, and `x` has each
// token's scale and sum.
template <class T>
DEVICE void add_unit(float (&sums)[4], const u32 (&w)[2][8], const Scales (&s)[2], const Word4* quants, const Float2 (&x)[2]) {
    int dots[T::SCALES][4], half_sums[4] = {};
#pragma unroll
    for (int i = 0; i < 4 * T::SCALES; i++) dots[i / 4][i % 4] = BIAS_BITS;
#pragma unroll
    for (int i = 0; i < 8; i += 2) {
        constexpr u32 ONES = 0x01010101u;
        const Word4 half = quants[i / 4];
        const u32 b0 = i % 4 ? half.z : half.x, b1 = i % 4 ? half.w : half.y;
        mma_i8_m16n8k32(dots[i / 4 % T::SCALES], {w[0][i], w[1][i], w[0][i + 1], w[1][i + 1]}, b0, b1);
        if (T::OFFSETS == 2 && i < 4) mma_i8_m16n8k32(half_sums, {ONES, ONES, ONES, ONES}, b0, b1);
    }
#pragma unroll
    for (int i = 0; i < 4; i++) {
        const Scales& row = s[i / 2];
        float product = scaled_dot(dots[0][i], row.scale[0]);
        if (T::SCALES == 2) product += scaled_dot(dots[T::SCALES - 1][i], row.scale[1]);
        if (T::OFFSETS == 2) product = fmaf(row.offset[0] - row.offset[1], half_sums[i % 2], product);
        if (T::OFFSETS) sums[i] = fmaf(row.offset[1], x[i % 2].y, sums[i]);
        sums[i] = fmaf(product, x[i % 2].x, sums[i]);
    }
}

template <class T>
DEVICE void multiply(const Linear& op, const Part& part, Buffers<T>& buffers, Group group, Table table, u32 warp) {
    using W = Weights<T>;
    const u32 lane = threadIdx.x % 32, t = lane % 4, team = warp % TEAMS, pair = warp / TEAMS * 8 + lane / 4;
    // A lane has a unit of each step and its twin. To meet different banks, a row's four lanes take
    // four large blocks, or share the eight small ones of a slice.
    const u32 slice = T::UNITS == 8 ? t : team, quarter = T::UNITS == 8 ? team : t;
    const u32 first_unit = (quarter & -T::TWIN) << 1 | (quarter & (T::TWIN - 1));
    const int block_at = (T::UNITS == 8 ? slice : (8 * slice + first_unit) / T::UNITS) * T::BYTES;
    // The zeros are read from other banks than the quants beside them.
    const bool gives_x = lane / 8 == t;
    const Word4* column = gives_x ? (const Word4*)buffers.inputs[0][lane / 4 % 2][slice].quants + 2 * first_unit
                                  : (const Word4*)buffers.zeros + (lane / 8 + 1) % 4;
    const int two_tokens = gives_x ? 2 * sizeof(buffers.inputs[0][0]) / sizeof(Word4) : 0;
    await_previous_kernel();
    allow_next_kernel();

    for (int stage = 0; group.exists(); group.advance()) {
        const int pairs = group.pairs();
        const bool has_rows = (int)(warp / TEAMS * 8) < pairs;
        u32 starts[2];
#pragma unroll
        for (int r = 0; r < 2; r++) starts[r] = (u32)(u64)row_of_pair(part, group.first + pair, r, W::ROW_BYTES);
        float sums[TOKENS / 2][4] = {}, squares = 0;
#pragma unroll 1
        for (int step = 0; step < STEPS; step++, stage = next_stage(stage)) {
            sync_block_from_any_branch();
            if (!has_rows) continue;
            const auto& input = buffers.inputs[stage];
#pragma unroll
            for (int twin = 0; twin < 2; twin++) {
                const int unit = first_unit | twin * T::TWIN;
                u32 words[2][8];
                Scales scales[2];
#pragma unroll
                for (int r = 0; r < 2; r++) {
                    const u8* row = buffers.weights + W::GAP + stage * W::ROOM + (r * PAIRS + pair) * W::STRIDE;
                    const int at = ((starts[r] + step * W::BYTES) & W::LEAD_MASK) + block_at + (T::UNITS == 1) * twin * T::BYTES;
                    const typename T::Block block{row + (at & ~3), at & 3};
#pragma unroll
                    for (int i = 0; i < 8; i++) words[r][i] = twin_word<T>(block, unit % T::UNITS, i, table);
                    scales[r] = twin_scales<T>(block, unit % T::UNITS);
                    if (UNITS % 32 && 32 * step + 8 * slice + unit >= UNITS) scales[r] = one_scale(0);
                }
#pragma unroll
                for (int n = 0; n < TOKENS / 2; n++) {
                    const auto scale_and_sum = [&](int token) {
                        return ((const Float2*)input[token][slice].scale_and_sum + first_unit)[twin * T::TWIN];
                    };
                    const Word4* quants = column + (stage * (TOKENS / 2) + n) * two_tokens + 2 * twin * T::TWIN;
                    add_unit<T>(sums[n], words, scales, quants, {scale_and_sum(2 * n), scale_and_sum(2 * n + 1)});
                }
            }
            squares += input[lane / 4 % TOKENS][t].squares[0];
        }

        // The teams hand in their sums, and a thread finishes one token of one pair.
        if (has_rows) {
#pragma unroll
            for (int token = 0; token < TOKENS; token++) {
                const float(&four)[4] = sums[token / 2];
                const Float2 both = {sum_lanes<4>(four[token % 2]), sum_lanes<4>(four[2 + token % 2])};
                if (t == token % 4) buffers.handed_in[team][pair * TOKENS + token] = both;
            }
            squares = as_float(shuffle(as_bits(sum_lanes<4>(squares)), 4 * (lane % TOKENS)));
        }
        sync_block_from_any_branch();
        const int token = threadIdx.x % TOKENS, finished = threadIdx.x / TOKENS;
        if (token >= op.tokens || finished >= pairs) continue;
        Float2 total = {};
#pragma unroll
        for (const auto& each : buffers.handed_in) total.x += each[threadIdx.x].x, total.y += each[threadIdx.x].y;
        const float factor = norm_factor(op, squares);
        store_pair(op, part, token, adjacent_pair(part, group.first + finished), total.x * factor, total.y * factor);
    }
}

template <class T>
DEVICE void take_role(const Linear& op, const Part& part) {
    u8* shared = shared_memory();
    Buffers<T>& buffers = *(Buffers<T>*)(shared + TABLE_BYTES<T>);
    const u32 block = blockIdx.x - part.first_block, warp = warp_index();
    const Group group = {(int)(block * pair_count(part) / part.blocks), (int)((block + 1) * pair_count(part) / part.blocks)};
    if (warp >= MULTIPLIERS / 32) return copy(op, part, buffers, group);
    if (threadIdx.x < 64) buffers.zeros[threadIdx.x] = 0;
    multiply(op, part, buffers, group, fill_table<T, MULTIPLIERS>(shared), warp);
}

// Of an SM's registers, some are left for a block of the next op's stage_narrow to wait beside this one.
constexpr int REGISTERS = (65536 - STAGE_NARROW_THREADS * STAGE_NARROW_REGISTERS) / (MULTIPLIERS + COPIERS) / 8 * 8;

KERNEL_WITH_REGISTERS(MULTIPLIERS + COPIERS, REGISTERS) matmul_narrow(BY_VALUE Linear op) {
    const Part& part = part_of(op, blockIdx.x);
#ifdef SECOND_TYPE
    if (part.is_second_type) return take_role<SECOND_TYPE>(op, part);
#endif
    take_role<TYPE>(op, part);
}
