// y[r] = sum_k W[r, k] * x[k] for up to TOKENS rows of x, with the op's norm, gate and residual.
// Layout: W in GGUF blocks of TYPE or SECOND_TYPE. Each block of threads turns x into int8 with an
//         F32 scale per 32 values, in shared memory.
// Split:  a block per SM, a warp per pair of rows, lanes across units, one shuffle reduction. Each
//         warp streams its rows through STAGES buffers of its own, in aligned 16-byte copies: blocks
//         of 34 or 210 bytes cannot be read from global memory at full speed in any other way.
// Needs:  K a multiple of the block size.   Limit: VRAM bandwidth.
#include "formats.cuh"
#include "linear.cuh"

// A warp's step: as many units as come to about a kilobyte of each row.
template <class T>
struct Chunk {
    static constexpr int WARP_BYTES = 32 / T::UNITS * T::BYTES;
    static constexpr int ROUNDS = least(4, most(1, 1280 / WARP_BYTES));
    static constexpr int BYTES = ROUNDS * WARP_BYTES;
    static constexpr int ROOM = round_up(BYTES + 16 - T::ALIGN, 16);
};

// One row of x. The halves of a unit lie apart so that lanes read adjacent 16 bytes.
struct Input {
    Word4* halves;
    Float2* scale_and_sum;
};

DEVICE Input input_of(u8* inputs, int token, int units) {
    u8* start = inputs + token * round_up(40 * units, 16);
    return {(Word4*)start, (Float2*)(start + 32 * units)};
}

DEVICE void quantize_input(const Linear& op, int token, Input input, float* squares_by_warp) {
    constexpr int BATCH = 4;
    const int eighths = op.columns / 8, units = op.columns / 32;
    const float* src = op.src + (u64)token * op.columns;
    float squares = 0;
    for (int first = threadIdx.x; (first & ~31) < eighths; first += BATCH * blockDim.x) {
        float v[BATCH][8];
#pragma unroll
        for (int j = 0; j < BATCH; j++) {
            const int at = first + j * blockDim.x;
            if ((at & ~31) < eighths) load_8(v[j], src + 8 * least(at, eighths - 1));
        }
#pragma unroll
        for (int j = 0; j < BATCH; j++) {
            const int at = first + j * blockDim.x;
            if ((at & ~31) >= eighths) break;
            if (op.norm && at < eighths) {
                float norm[8];
                load_8(norm, op.norm + 8 * at);
                weigh_8(v[j], norm, squares);
            }
            const Quantized q = quantize_8(v[j]);
            if (at < eighths) {
                ((Word2*)&input.halves[(at >> 1 & 1) * units + at / 4])[at & 1] = q.bytes;
                if (at % 4 == 0) input.scale_and_sum[at / 4] = {q.scale, q.sum};
            }
        }
    }
    if (op.norm) squares = sum_lanes(squares);
    if (threadIdx.x % 32 == 0) squares_by_warp[threadIdx.x / 32] = squares;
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
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, warps = blockDim.x / 32;
    const int units = op.columns / 32, row_bytes = units / T::UNITS * T::BYTES;
    const int tokens = TOKENS == 1 ? 1 : op.tokens;

    u32* table = (u32*)shared_memory();
    float* squares = (float*)(table + T::TABLE_WORDS);
    u8* all_stages = (u8*)(squares + 32 * TOKENS);
    u8* stages = all_stages + warp * (STAGES * 2 * C::ROOM);
    u8* inputs = all_stages + warps * (STAGES * 2 * C::ROOM);

    const int block = blockIdx.x - part.first_block;
    const int first_pair = (u32)block * pair_count(part) / part.blocks + warp;
    const int end_pair = (u32)(block + 1) * pair_count(part) / part.blocks;
    const auto rows_of = [&](int pair, const u8* (&rows)[2]) {
        const Pair indices = adjacent_pair(part, pair);
        rows[0] = part.weights + row_offset(part, indices.first, row_bytes);
        rows[1] = second_matrix(part) + row_offset(part, indices.second, row_bytes);
    };

    // The copies run STAGES chunks ahead of the sums, on from one pair into the next.
    int fetch_pair = first_pair, fetch_at = 0;
    const u8* fetch_rows[2];
    rows_of(fetch_pair, fetch_rows);
    const auto fetch = [&](int stage) {
        if (fetch_pair < end_pair) {
            const int bytes = least(C::BYTES, row_bytes - fetch_at);
#pragma unroll
            for (int r = 0; r < 2; r++) {
                const int lead = (u32)(u64)(fetch_rows[r] + fetch_at) & (16 - T::ALIGN);
                const u8* source = fetch_rows[r] + (fetch_at - lead + 16 * lane);
                u8* target = stages + (2 * stage + r) * C::ROOM + 16 * lane;
#pragma unroll
                for (int at = 0; at < C::ROOM; at += 512)
                    if (at + 16 * lane < lead + bytes) copy_async_16(target + at, source + at);
            }
            fetch_at += C::BYTES;
            if (fetch_at >= row_bytes) fetch_at = 0, rows_of(fetch_pair += warps, fetch_rows);
        }
        commit_copies();
    };

#pragma unroll
    for (int stage = 0; stage < STAGES; stage++) fetch(stage);
    fill_table<T>(table);
    if (op.norm)
        for (int at = 32 * threadIdx.x; at < op.columns; at += 32 * blockDim.x) prefetch_to_l2(op.norm + at);
    await_previous_kernel();
#if EARLY_NEXT
    allow_next_kernel();
#endif
#if L2_AHEAD
    // VRAM would stand idle while x is quantized, with the stages already full.
    if (fetch_pair < end_pair)
        for (int at = fetch_at + 128 * (lane / 2); at < least(row_bytes, fetch_at + L2_AHEAD); at += 2048)
            prefetch_to_l2((lane & 1 ? fetch_rows[1] : fetch_rows[0]) + at);
#endif
    for (int token = 0; token < tokens; token++)
        quantize_input(op, token, input_of(inputs, token, units), squares + 32 * token);
    sync_block();

    // Lane t finishes token t.
    float total = 0;
    if (op.norm && lane < tokens)
        for (int w = 0; w < warps; w++) total += squares[32 * lane + w];
    const float factor = norm_factor(op, total);

    int stage = 0;
    for (int pair = first_pair; pair < end_pair; pair += warps) {
        const u8* rows[2];
        rows_of(pair, rows);
        float sums[TOKENS][2] = {};
        for (int at = 0, first_unit = lane; at < row_bytes; at += C::BYTES, first_unit += 32 * C::ROUNDS) {
#if !EARLY_NEXT
            if (fetch_pair >= end_pair) allow_next_kernel();
#endif
            wait_for_copies<STAGES - 1>();
            sync_warp();
#pragma unroll
            for (int round = 0; round < C::ROUNDS; round++) {
                const int unit = first_unit + 32 * round;
                if (unit >= units) break;
                u32 words[2][8];
                Scales scales[2];
#pragma unroll
                for (int r = 0; r < 2; r++) {
                    const u32 lead = (u32)(u64)(rows[r] + at) & (16 - T::ALIGN);
                    const typename T::Block block{stages + (2 * stage + r) * C::ROOM,
                                                  lead + lane / T::UNITS * T::BYTES + round * C::WARP_BYTES};
#pragma unroll
                    for (int i = 0; i < 8; i++) words[r][i] = T::word(block, lane % T::UNITS, i, table);
                    scales[r] = T::scales(block, lane % T::UNITS);
                }
#pragma unroll
                for (int token = 0; token < TOKENS; token++) {
                    if (token >= tokens) break;
                    const Input x = input_of(inputs, token, units);
                    const Word4 low = x.halves[unit], high = x.halves[units + unit];
                    const Float2 both = x.scale_and_sum[unit];
#pragma unroll
                    for (int r = 0; r < 2; r++)
                        sums[token][r] = unit_product<T>(words[r], scales[r], low, high, both, sums[token][r]);
                }
            }
            sync_warp();
            fetch(stage);
            stage = stage + 1 == STAGES ? 0 : stage + 1;
        }
        float first = 0, second = 0;
#pragma unroll
        for (int token = 0; token < TOKENS; token++) {
            if (token >= tokens) break;
            const float a = sum_lanes(sums[token][0]), b = sum_lanes(sums[token][1]);
            if (lane == token) first = a, second = b;
        }
        store_pair(op, part, lane, adjacent_pair(part, pair), first * factor, second * factor);
    }
}

KERNEL(512, TOKENS == 1 ? 2 : 1) matvec(BY_VALUE Linear op) {
    const Part& part = part_of(op, blockIdx.x);
#ifdef SECOND_TYPE
    if (part.is_second_type) return multiply<SECOND_TYPE>(op, part);
#endif
    multiply<TYPE>(op, part);
}
