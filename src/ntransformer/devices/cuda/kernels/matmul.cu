// Y = X * W^T for many rows of X, on the int8 tensor cores, with the op's gate and residual.
// Layout: W in GGUF blocks of TYPE or SECOND_TYPE, copied to shared memory as it is and decoded
//         straight into fragments. X as staged.cuh has it.
// Split:  ROW_WARPS x TOKEN_WARPS warps, each with ROW_TILES x 16 rows and TOKEN_TILES x 16 tokens.
//         With few tokens that leaves the card idle, so TEAMS such sets take turns along K.
//         Nothing else about the split changes the order of a sum.
//         With EXPERTS, the tokens are sorted choices and each tile of them has its own W.
// Needs:  K a multiple of the block size.
// Limit:  instruction issue: an FMA for each output and scale of a unit, and one for the input's.
//         On GeForce cards int8 runs at four times the rate of F16 with F32 sums.
#include "formats.cuh"
#include "staged.cuh"

constexpr int WARPS = ROW_WARPS * TOKEN_WARPS, THREADS = 32 * WARPS;  // Of a team.
constexpr int ROWS = 16 * ROW_TILES * ROW_WARPS, TOKENS = 16 * TOKEN_TILES * TOKEN_WARPS;

template <class T>
struct Tile {
    // Weights come in slices of whole blocks, which last for one step or for two.
    static constexpr int SLICE_STEPS = T::UNITS == 8 ? 2 : 1;
    static constexpr int SLICE_BYTES = 4 * SLICE_STEPS / T::UNITS * T::BYTES;
    static constexpr int SLICES = SLICE_STEPS == 1 ? STAGES : STAGES / 2 + 1;
    // A slice starts up to this far past a 16-byte boundary.
    static constexpr int LEAD_MASK = 16 - (WORD_ALIGNED && SLICE_BYTES % 4 == 0 ? most(4, T::ALIGN) : T::ALIGN);
    static constexpr int PIECES = divide_up(SLICE_BYTES + LEAD_MASK, 16);
    static constexpr int STRIDE = 16 * (PIECES | 1);  // Odd, so that 8 rows use all banks.
    static constexpr int INPUT_BYTES = TOKENS * (SUM_PLANE + T::OFFSETS * PLANE_BYTES);
    // Around each slice, so that what a decoder reads beside a block is never being copied to.
    static constexpr int GAP = T::ALIGN < 4 ? 128 : 0, SLICE_ROOM = ROWS * STRIDE + GAP;
    static constexpr int TEAM_BYTES = GAP + SLICES * SLICE_ROOM + STAGES * INPUT_BYTES;
};

// Blocks that run together share what would not stay in L2: the weights, or the many choices' inputs.
DEVICE int row_block() { return EXPERTS ? blockIdx.x : blockIdx.y; }
DEVICE int token_block() { return EXPERTS ? blockIdx.y : blockIdx.x; }

// A unit's two halves have a scale each. Sums that start from these bits are denormal floats, whose
// bias is so small that one subtraction serves for both. Such results are kept LOWERED until the end.
constexpr int SMALL_BIAS_BITS = 1 << 18;
constexpr float RAISED = 0x1p100f, LOWERED = 0x1p-49f, SMALL_BIAS = 0x1p-131f;

// A step's copies are issued in this many phases, between the sums. In one burst they would fill
// the load queue and stall every warp at once.
constexpr int PHASES = 3;

template <int BYTES>
DEVICE void copy_run(u8* target, const u8* source, int thread, int phase) {
#pragma unroll
    for (int i = 0; i < divide_up(BYTES, 16 * THREADS); i++) {
        const int at = 16 * THREADS * i;
        if (PHASES - 1 - i % PHASES == phase)
            copy_async_16_if(at + 16 * THREADS <= BYTES || at + 16 * thread < BYTES, target + 16 * thread + at,
                             source + 16 * thread + at);
    }
}

DEVICE float scaled_dots(const int (&dots)[1][4], int i, const float (&scale)[1]) { return scaled_dot(dots[0][i], scale[0]); }

DEVICE float scaled_dots(const int (&dots)[2][4], int i, const float (&scale)[2]) {
    return fmaf(as_float(dots[1][i]), scale[1], fmaf(as_float(dots[0][i]), scale[0], -SMALL_BIAS * (scale[0] + scale[1])));
}

template <class T>
DEVICE void multiply(const Linear& op, const Part& part) {
    using S = Tile<T>;
    static_assert(T::SCALES == 1 || !T::OFFSETS);
    const int thread = threadIdx.x % THREADS, lane = thread % 32, g = lane / 4, t = lane % 4;
    const int warp = warp_index() % WARPS, team = TEAMS == 1 ? 0 : warp_index() / WARPS;
    const int units = op.columns / 32, row_bytes = units / T::UNITS * T::BYTES, steps = divide_up(units, 4);
    const int first_fragment = (row_block() - part.first_block) * (ROWS / 16), first_token = token_block() * TOKENS;
    const int warp_row = warp % ROW_WARPS * 16 * ROW_TILES, warp_token = warp / ROW_WARPS * 16 * TOKEN_TILES;

    u8* shared = shared_memory();
    u8* all_teams = shared + TABLE_BYTES<T>;
    u8* slices = all_teams + team * S::TEAM_BYTES + S::GAP;
    u8* inputs = slices + S::SLICES * S::SLICE_ROOM;

    const auto row_start = [&](int row) {
        const Pair pair = fragment_pair(part, first_fragment + row / 16, row % 8);
        return row & 8 ? second_matrix(part) + row_offset(part, pair.second, row_bytes)
                       : part.weights + row_offset(part, pair.first, row_bytes);
    };

    // A row's pieces go to neighbouring threads, and each thread keeps to one row in a round.
    constexpr int SHARERS = least(4, most(1, 2 * THREADS / ROWS)), ROUNDS = ROWS * SHARERS / THREADS;
    static_assert(ROUNDS * THREADS == ROWS * SHARERS);
    const u8* copied_rows[ROUNDS];
#pragma unroll
    for (int round = 0; round < ROUNDS; round++)
        copied_rows[round] = row_start((round * THREADS + thread) / SHARERS);

    // A team's own slices and steps are numbered from zero.
    const auto slice_in_row = [&](int slice) { return slice * TEAMS + team; };
    // Past the end the last slice comes again and counts for nothing, which spares the loop a branch.
    const auto fetched = [&](int slice) { return least(slice_in_row(slice), steps / S::SLICE_STEPS - 1); };
    const auto fetch = [&](u32 step, int phase) {
        const int slice = step / S::SLICE_STEPS, share = thread % SHARERS;
#pragma unroll
        for (int round = 0; round < ROUNDS; round++) {
            if (step % S::SLICE_STEPS) break;
            const int row = (round * THREADS + thread) / SHARERS;
            const u8* source = copied_rows[round] + fetched(slice) * S::SLICE_BYTES;
            source += 16 * share - (int)((u64)source & S::LEAD_MASK);
            u8* target = slices + slice % S::SLICES * S::SLICE_ROOM + row * S::STRIDE + 16 * share;
#pragma unroll
            for (int piece = 0; piece < S::PIECES; piece += SHARERS)
                if (round % PHASES == phase)
                    copy_async_16_if(piece + SHARERS <= S::PIECES || piece + share < S::PIECES, target + 16 * piece,
                                     source + 16 * piece);
        }
        const u8* source = staged_step(op, fetched(slice) * S::SLICE_STEPS + step % S::SLICE_STEPS);
        u8* target = inputs + step % STAGES * S::INPUT_BYTES;
        copy_run<TOKENS * QUANT_BYTES>(target, source + first_token * QUANT_BYTES, thread, phase);
#pragma unroll
        for (int plane = SCALE_PLANE; plane <= SCALE_PLANE + T::OFFSETS * PLANE_BYTES; plane += PLANE_BYTES)
            copy_run<TOKENS * PLANE_BYTES>(target + plane * TOKENS,
                                           source + plane * op.padded_tokens + first_token * PLANE_BYTES, thread, phase);
        if (phase == PHASES - 1) commit_copies();
    };

    u32 row_leads[ROW_TILES][2];
#pragma unroll
    for (int m = 0; m < ROW_TILES; m++)
#pragma unroll
        for (int h = 0; h < 2; h++) row_leads[m][h] = (u32)(u64)row_start(warp_row + 16 * m + 8 * h + g);

    const Table table = fill_table<T, TEAMS * THREADS>(shared);
    await_previous_kernel();
#pragma unroll
    for (int i = 0; i < (STAGES - 1) * PHASES; i++) fetch(i / PHASES, i % PHASES);

    float sums[ROW_TILES][2 * TOKEN_TILES][4] = {};
    for (u32 slice = 0; (int)slice * TEAMS * S::SLICE_STEPS < steps; slice++) {
        const u8* rows = slices + slice % S::SLICES * S::SLICE_ROOM + (warp_row + g) * S::STRIDE;
        const auto block_of = [&](int m, int h, int unit) {
            const int lead = (row_leads[m][h] + fetched(slice) * S::SLICE_BYTES) & S::LEAD_MASK;
            const int at = unit / T::UNITS * T::BYTES;
            // Whole words go to the base, which often leaves the shift a constant.
            return typename T::Block{rows + (16 * m + 8 * h) * S::STRIDE + (lead & ~3) + (at & ~3), (lead & 3) + (at & 3)};
        };
#pragma unroll
        for (int half = 0; half < S::SLICE_STEPS; half++) {
            const u32 step = slice * S::SLICE_STEPS + half;
            wait_for_copies<STAGES - 2>();
            sync_block();
            const u8* input = inputs + step % STAGES * S::INPUT_BYTES;

            // Each of a row's four lanes decodes the scales of one unit, and hands them round.
            Scales scales[ROW_TILES][2];
#pragma unroll
            for (int m = 0; m < ROW_TILES; m++)
#pragma unroll
                for (int h = 0; h < 2; h++) {
                    scales[m][h] = T::scales(block_of(m, h, 4 * half + t), (4 * half + t) % T::UNITS);
                    if ((T::UNITS < 4 || TEAMS > 1) && 4 * S::SLICE_STEPS * slice_in_row(slice) + t >= units)
                        scales[m][h] = one_scale(0);
                }

#pragma unroll
            for (int u = 0; u < 4; u++) {
                const int unit = 4 * half + u;
                u32 a[ROW_TILES][4];
                float scale[ROW_TILES][2][T::SCALES];
#pragma unroll
                for (int m = 0; m < ROW_TILES; m++)
#pragma unroll
                    for (int h = 0; h < 2; h++) {
                        a[m][h] = T::word(block_of(m, h, unit), unit % T::UNITS, t, table);
                        a[m][2 + h] = T::word(block_of(m, h, unit), unit % T::UNITS, 4 + t, table);
#pragma unroll
                        for (int s = 0; s < T::SCALES; s++)
                            scale[m][h][s] = as_float(shuffle(as_bits(scales[m][h].scale[s] * (T::SCALES == 1 ? 1 : RAISED)), 4 * g + u));
                    }
                if (u < PHASES) fetch(step + STAGES - 1, u);
#pragma unroll
                for (int n = 0; n < TOKEN_TILES; n++) {
                    const int tile_token = warp_token + 16 * n;
                    u32 b[4];
                    load_matrices(b, input + tile_token * QUANT_BYTES +
                                         quant_offset(lane % 8 + lane / 16 * 8, 2 * u + lane / 8 % 2));
                    const Float4 x = *(const Float4*)((const float*)(input + SCALE_PLANE * TOKENS) +
                                                      4 * tile_token + scale_index(2 * t, u));
                    const float x_scales[2][2] = {{x.x, x.y}, {x.z, x.w}};
#pragma unroll
                    for (int side = 0; side < 2; side++)
#pragma unroll
                        for (int m = 0; m < ROW_TILES; m++) {
                            int dots[T::SCALES][4];
#pragma unroll
                            for (int s = 0; s < T::SCALES; s++) {
                                if (T::SCALES == 1) mma_i8_m16n8k32(dots[s], a[m], b[2 * side], b[2 * side + 1], BIAS_BITS);
                                else mma_i8_m16n8k16(dots[s], a[m][2 * s], a[m][2 * s + 1], b[2 * side + s], SMALL_BIAS_BITS);
                            }
#pragma unroll
                            for (int i = 0; i < 4; i++) {
                                float& sum = sums[m][2 * n + side][i];
                                sum = fmaf(scaled_dots(dots, i, scale[m][i / 2]), x_scales[side][i % 2], sum);
                            }
                        }
                }
            }

            // The offsets times the sums of x are a small matmul of their own.
#pragma unroll
            for (int plane = 0; plane < T::OFFSETS; plane++) {
                const u32* x_sums = (const u32*)(input + (SUM_PLANE + plane * PLANE_BYTES) * TOKENS);
#pragma unroll
                for (int m = 0; m < ROW_TILES; m++) {
                    u32 a[2];
#pragma unroll
                    for (int h = 0; h < 2; h++) {
                        const float* offset = scales[m][h].offset;
                        a[h] = round_to_tf32(plane ? offset[0] - offset[1] : offset[1]);
                    }
#pragma unroll
                    for (int n = 0; n < 2 * TOKEN_TILES; n++)
                        mma_tf32_m16n8k4(sums[m][n], a[0], a[1], x_sums[sum_index(warp_token + 8 * n + g, t)]);
                }
            }
        }
    }

    allow_next_kernel();
    wait_for_copies<0>();
    constexpr int SUMS = ROW_TILES * 2 * TOKEN_TILES * 4;
    const auto sum = [&](int i) -> float& { return sums[i / (8 * TOKEN_TILES)][i / 4 % (2 * TOKEN_TILES)][i % 4]; };
#pragma unroll
    for (int i = 0; T::SCALES == 2 && i < SUMS; i++) sum(i) *= 1 / LOWERED;
    if (TEAMS > 1) {
        float* handed_in = (float*)all_teams + thread;
        sync_block();
#pragma unroll
        for (int i = 0; i < SUMS; i++)
            if (team) handed_in[((team - 1) * SUMS + i) * THREADS] = sum(i);
        sync_block();
        if (team) return;
#pragma unroll
        for (int i = 0; i < (TEAMS - 1) * SUMS; i++) sum(i % SUMS) += handed_in[i * THREADS];
    }
#pragma unroll
    for (int m = 0; m < ROW_TILES; m++) {
        const Pair pair = fragment_pair(part, first_fragment + warp_row / 16 + m, g);
        store_fragments(op, part, first_token + warp_token + 2 * t, pair, sums[m]);
    }
}

KERNEL(TEAMS * THREADS, BLOCKS_PER_SM) matmul(BY_VALUE Linear op) {
#if EXPERTS
    await_previous_kernel();
    const int expert = Sorted(op).expert_of_tile[token_block()];
    if (expert >= 0) multiply<TYPE>(op, part_of_expert(op, expert));
#else
    const Part& part = part_of(op, row_block());
#ifdef SECOND_TYPE
    if (part.is_second_type) return multiply<SECOND_TYPE>(op, part);
#endif
    multiply<TYPE>(op, part);
#endif
}
