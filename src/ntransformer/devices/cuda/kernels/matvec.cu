// y[r] = sum_k W[r, k] * x[k] for one row of x, with the op's norm, gate and residual.
// Layout: W in GGUF blocks of TYPE or SECOND_TYPE. Each block of threads turns x into int8 with an
//         F32 scale per 32 values, in shared memory.
// Split:  a block per SM, a warp per pair of rows, lanes across units, one shuffle reduction. Each
//         warp streams its rows through STAGES buffers of its own, in aligned 16-byte copies: blocks
//         of 34 or 210 bytes cannot be read from global memory at full speed in any other way.
//         With EXPERTS, each row of the grid does that for one choice.
// Needs:  K a multiple of the block size.   Limit: VRAM bandwidth.
#include "formats.cuh"
#include "linear.cuh"

constexpr int THREADS = 32 * WARPS, UNITS = COLUMNS / 32;

// A warp's step: as many units as fit in CHUNK_BYTES of each row.
template <class T>
struct Chunk {
    static constexpr int ROW_BYTES = UNITS / T::UNITS * T::BYTES, WARP_BYTES = 32 / T::UNITS * T::BYTES;
    static constexpr int ROUNDS = least(4, most(1, CHUNK_BYTES / WARP_BYTES));
    static constexpr int BYTES = ROUNDS * WARP_BYTES, COUNT = divide_up(ROW_BYTES, BYTES);
    static constexpr int LAST_BYTES = ROW_BYTES - (COUNT - 1) * BYTES;
    // A chunk starts up to this far past a 16-byte boundary.
    static constexpr int LEAD_MASK = 16 - ((BYTES | ROW_BYTES | 16) & -(BYTES | ROW_BYTES | 16));
    // With a gap, so that what a decoder reads beside a block is never being copied to.
    static constexpr int FILLED = round_up(BYTES + LEAD_MASK, 16), ROOM = FILLED + (T::ALIGN < 4 ? 16 : 0);
};

// The halves of a unit lie apart so that lanes read adjacent 16 bytes.
struct alignas(16) Input {
    Word4 halves[2][UNITS];
    Float2 scale_and_sum[UNITS];
};

// Returns this thread's share of the sum of squares.
template <bool SUMS>
DEVICE float quantize_input(const Linear& op, int warp, Input& input) {
    constexpr int EIGHTHS = COLUMNS / 8, PASSES = divide_up(EIGHTHS, THREADS), BATCH = least(4, PASSES);
    const auto in_use = [&](int pass) { return pass < EIGHTHS / THREADS || pass * THREADS + 32 * warp < EIGHTHS; };
    float squares = 0;
#pragma unroll
    for (int first = 0; first < PASSES; first += BATCH) {
        float v[BATCH][8];
#pragma unroll
        for (int pass = first; pass < least(first + BATCH, PASSES); pass++) {
            const int at = pass * THREADS + threadIdx.x;
            if (in_use(pass)) load_8(v[pass - first], op.src + 8 * (EIGHTHS % 32 ? least(at, EIGHTHS - 1) : at));
        }
#pragma unroll
        for (int pass = first; pass < least(first + BATCH, PASSES); pass++) {
            if (!in_use(pass)) break;
            const int at = pass * THREADS + threadIdx.x;
            const bool inside = EIGHTHS % 32 == 0 || at < EIGHTHS;
            if (op.norm && inside) {
                float norm[8];
                load_8(norm, op.norm + 8 * at);
                weigh_8(v[pass - first], norm, squares);
            }
            const Quantized q = quantize_8<SUMS>(v[pass - first]);
            if (inside) ((Word2*)&input.halves[at >> 1 & 1][at >> 2])[at & 1] = q.bytes;
            if (inside && at % 4 == 0) input.scale_and_sum[at >> 2] = {q.scale, q.sum};
        }
    }
    return squares;
}

template <class T>
DEVICE float unit_product(const u32 (&w)[8], const Scales& s, Word4 low, Word4 high, Float2 x, float sum) {
    const int first = dot4(w[3], low.w, dot4(w[2], low.z, dot4(w[1], low.y, dot4(w[0], low.x, 0))));
    const int second =
        dot4(w[7], high.w, dot4(w[6], high.z, dot4(w[5], high.y, dot4(w[4], high.x, T::SCALES == 2 ? 0 : first))));
    float product = s.scale[1] * second;
    if (T::SCALES == 2) product = fmaf(s.scale[0], first, product);
    if (T::OFFSETS == 2) {
        constexpr u32 ONES = 0x01010101u;
        const int half_sum = dot4(ONES, low.w, dot4(ONES, low.z, dot4(ONES, low.y, dot4(ONES, low.x, 0))));
        product = fmaf(s.offset[0] - s.offset[1], half_sum, product);
    }
    if (T::OFFSETS) sum = fmaf(s.offset[1], x.y, sum);
    return fmaf(product, x.x, sum);
}

template <class T>
DEVICE void multiply(const Linear& op, const Part& part) {
    using C = Chunk<T>;
    const int lane = threadIdx.x % 32, warp = warp_index();

    u8* shared = shared_memory();
    float* squares = (float*)(shared + TABLE_BYTES<T>);
    u8* stages = (u8*)(squares + 32) + warp * (STAGES * 2 * C::ROOM);
    Input& x = *(Input*)((u8*)(squares + 32) + WARPS * STAGES * 2 * C::ROOM);

    const int block = blockIdx.x - part.first_block;
    const int first_pair = (u32)block * pair_count(part) / part.blocks + warp;
    const int end_pair = (u32)(block + 1) * pair_count(part) / part.blocks;
    const auto row_of = [&](int pair, int r) { return row_of_pair(part, pair, r, C::ROW_BYTES); };

    // The copies run STAGES chunks ahead of the sums, on from one pair into the next.
    int fetch_pair = first_pair, fetch_chunk = 0;
    const u8* sources[2] = {row_of(first_pair, 0) + 16 * lane, row_of(first_pair, 1) + 16 * lane};
    const auto fetch = [&](int stage) {
        if (fetch_pair < end_pair) {
            const bool last = fetch_chunk == C::COUNT - 1;
#pragma unroll
            for (int r = 0; r < 2; r++) {
                const int lead = (u32)(u64)sources[r] & C::LEAD_MASK, bytes = lead + (last ? C::LAST_BYTES : C::BYTES);
                u8* target = stages + (2 * stage + r) * C::ROOM + 16 * lane;
#pragma unroll
                for (int at = 0; at < C::FILLED; at += 512)
                    if (at + 512 <= C::LAST_BYTES || at + 16 * lane < bytes) copy_async_16(target + at, sources[r] - lead + at);
                sources[r] += C::BYTES;
            }
            fetch_chunk++;
            if (last) {
                fetch_chunk = 0, fetch_pair += WARPS;
                sources[0] = row_of(fetch_pair, 0) + 16 * lane, sources[1] = row_of(fetch_pair, 1) + 16 * lane;
            }
        }
        commit_copies();
    };

#pragma unroll
    for (int stage = 0; stage < STAGES; stage++) fetch(stage);
    const Table table = fill_table<T, THREADS>(shared);
    if (op.norm)
        for (int at = 32 * threadIdx.x; at < COLUMNS; at += 32 * THREADS) prefetch_to_l2(op.norm + at);
    await_previous_kernel();
    allow_next_kernel();
    float own = quantize_input<(T::OFFSETS > 0)>(op, warp, x);
    if (op.norm) own = sum_lanes(own);
    if (lane == 0) squares[warp] = own;
    sync_block();

    // Finished sums wait in the lanes, a pair in each, and are stored together.
    float held[2] = {};
    int held_from = first_pair, held_count = 0, stage = 0;
    for (int pair = first_pair; pair < end_pair; pair += WARPS) {
        const u32 starts[2] = {(u32)(u64)row_of(pair, 0), (u32)(u64)row_of(pair, 1)};
        float sums[2] = {};
#pragma unroll 1
        for (int chunk = 0; chunk < C::COUNT; chunk++) {
            wait_for_copies<STAGES - 1>();
            sync_warp();
#pragma unroll
            for (int round = 0; round < C::ROUNDS; round++) {
                const int unit = (chunk * C::ROUNDS + round) * 32 + lane;
                if (UNITS % (32 * C::ROUNDS) && unit >= UNITS) break;
                u32 words[2][8];
                Scales scales[2];
#pragma unroll
                for (int r = 0; r < 2; r++) {
                    const int lead = (starts[r] + chunk * C::BYTES) & C::LEAD_MASK;
                    const typename T::Block block{stages + (2 * stage + r) * C::ROOM + round * C::WARP_BYTES + (lead & ~3),
                                                  (lead & 3) + lane / T::UNITS * T::BYTES};
#pragma unroll
                    for (int i = 0; i < 8; i++) words[r][i] = T::word(block, lane % T::UNITS, i, table);
                    scales[r] = T::scales(block, lane % T::UNITS);
                }
                const Word4 low = x.halves[0][unit], high = x.halves[1][unit];
                const Float2 both = x.scale_and_sum[unit];
#pragma unroll
                for (int r = 0; r < 2; r++) sums[r] = unit_product<T>(words[r], scales[r], low, high, both, sums[r]);
            }
            sync_warp();
            fetch(stage);
            stage = stage + 1 == STAGES ? 0 : stage + 1;
        }
        const float first = sum_lanes(sums[0]), second = sum_lanes(sums[1]);
        if (lane == held_count) held[0] = first, held[1] = second;
        if (++held_count < 32 && pair + WARPS < end_pair) continue;

        if (lane < held_count) {
            float total = 0;
#pragma unroll
            for (int w = 0; w < WARPS; w++) total += squares[w];
            const float factor = norm_factor(op, total);
            const Pair rows = adjacent_pair(part, held_from + lane * WARPS);
            store_pair(op, part, 0, rows, held[0] * factor, held[1] * factor);
        }
        held_from = pair + WARPS, held_count = 0;
    }
}

KERNEL(THREADS, 1) matvec(BY_VALUE Linear op) {
#if EXPERTS
    await_previous_kernel();
    const Part part = part_of_expert(op, expert_of(op, blockIdx.y));
    if (part.weights) multiply<TYPE>(narrowed_to(op, blockIdx.y), part);
#else
    const Part& part = part_of(op, blockIdx.x);
#ifdef SECOND_TYPE
    if (part.is_second_type) return multiply<SECOND_TYPE>(op, part);
#endif
    multiply<TYPE>(op, part);
#endif
}
