// Gated DeltaNet, as `DeltaRule` in ops.py lays it down.
// Layout: a head's state is [key dimension][value dimension].
// Split:  SHARES blocks per head and walk, each with some columns of the state in registers. A warp
//         has whole columns, so a token needs no barrier. What does not depend on the state, before
//         and after, is done for DELTA_TOKENS tokens side by side. With several shares, which give
//         the same bits as one, the norm and the gate are left to delta_gate.cu.
// Needs:  HEAD_SIZE 16, 32, 64 or 128.   Limit: instruction issue, one token after the other.
#include "delta.cuh"

// DELTA_TOKENS threads share WIDTH columns of the state, each with ROWS of them in runs of RUN.
constexpr int WIDTH = 4 / SHARES, ROWS = HEAD_SIZE / DELTA_TOKENS, RUN = least(4, ROWS);

template <int COUNT>
struct alignas(4 * COUNT) Floats {
    float values[COUNT];
};
typedef Floats<WIDTH> Columns;

struct StagedToken {
    Float4 query[QUADS], key[QUADS], value[QUADS], correction[QUADS], result[QUADS];
    float kept, rate;
};

struct Fetched {
    Float4 query, key, value;
    float a, b;
};

// A vector times whole columns of the state.
DEVICE Columns product(const float (&vector)[ROWS], const Columns (&state)[ROWS]) {
    Columns sums = {};
#pragma unroll
    for (int i = 0; i < ROWS; i++)
#pragma unroll
        for (int n = 0; n < WIDTH; n++) sums.values[n] = fmaf(vector[i], state[i].values[n], sums.values[n]);
#pragma unroll
    for (int mask = 4; mask < 32; mask *= 2)
#pragma unroll
        for (int n = 0; n < WIDTH; n++) sums.values[n] += as_float(shuffle_xor(as_bits(sums.values[n]), mask));
    return sums;
}

KERNEL(THREADS, SHARES == 1 ? 2 : 1) delta_rule(BY_VALUE DeltaRule op) {
    const int head = blockIdx.x / SHARES, share = blockIdx.x % SHARES, sharer = threadIdx.x % 32 / 4;
    const int columns = share * QUADS + threadIdx.x / 32 * 4 + threadIdx.x % 4;
    const Walker walk(op.state, head * HEAD_SIZE * HEAD_SIZE + sharer * RUN * HEAD_SIZE + WIDTH * columns);
    if (!walk.length) return await_previous_kernel();
    StagedToken* staged = (StagedToken*)shared_memory();

    Columns state[ROWS] = {};
    const auto row_in = [](float* stored, int i) { return (Columns*)(stored + (i / RUN * RUN * DELTA_TOKENS + i % RUN) * HEAD_SIZE); };
    const auto own_columns = [&](Float4* vector) -> Columns& { return ((Columns*)vector)[columns]; };
    const auto own_rows = [&](float (&values)[ROWS], const Float4* vector) {
#pragma unroll
        for (int run = 0; run < ROWS / RUN; run++) {
            const Floats<RUN> loaded = ((const Floats<RUN>*)vector)[run * DELTA_TOKENS + sharer];
#pragma unroll
            for (int i = 0; i < RUN; i++) values[run * RUN + i] = loaded.values[i];
        }
    };
    const auto correct = [&](float kept, const float (&key)[ROWS], Columns by) {
#pragma unroll
        for (int i = 0; i < ROWS; i++)
#pragma unroll
            for (int n = 0; n < WIDTH; n++) state[i].values[n] = corrected(state[i].values[n], kept, key[i], by.values[n]);
    };
    const auto entry = [&](int step) { return (Float4*)walk.in_journal(step) + head * journal_quads(HEAD_SIZE); };

    if (walk.source) {
#pragma unroll
        for (int i = 0; i < ROWS; i++) state[i] = *row_in(walk.in_slot(walk.source), i);
    }
#pragma unroll 1
    for (int step = 0; step < walk.journaled; step++) {
        float key[ROWS];
        own_rows(key, entry(step));
        correct(entry(step)[2 * QUADS].x, key, own_columns(entry(step) + QUADS));
    }
    const float decay = op.decay[head], decay_bias = op.decay_bias[head];
    await_previous_kernel();
    allow_next_kernel();

    const int quad = threadIdx.x % QUADS;
    StagedToken& own = staged[threadIdx.x / QUADS];
    const int group = op.grouped ? op.heads / op.key_heads : op.heads;
    const int key_head = op.grouped ? head / group : head % op.key_heads;
    const int b_at = op.heads * HEAD_SIZE + head + head / group * group;
    const auto fetch = [&](u64 token) -> Fetched {
        const Float4* qkv = (const Float4*)op.qkv + token * (2 * op.key_heads + op.heads) * QUADS + quad;
        const float* gates = op.gates + token * op.gates_width + b_at;
        return {qkv[key_head * QUADS], qkv[(op.key_heads + key_head) * QUADS], qkv[(2 * op.key_heads + head) * QUADS],
                gates[group], gates[0]};
    };
    const auto advance = [&](int first, int end) {
        const auto token_of = [&](int start) { return walk.token(least(start + (int)threadIdx.x / QUADS, end - 1)); };
        // Only with several shares are there registers for the next tokens, and tokens to fill them.
        Fetched in = {};
        if (SHARES > 1 && first < end) in = fetch(token_of(first));
#pragma unroll 1
        for (; first < end; first += DELTA_TOKENS) {
            const int step = first + threadIdx.x / QUADS;
            const u64 token = token_of(first);
            if (SHARES == 1) in = fetch(token);
            const Float4 gate = SHARES == 1 ? gate_of(op, token, head) : Float4{};
            const float a = in.a + decay_bias, kept = expf(decay * (fmaxf(a, 0) + log1pf(expf(-fabsf(a)))));
            own.query[quad] = times(in.query, inverse_sqrt((sum_of_squares(in.query) + op.epsilon) * HEAD_SIZE));
            own.key[quad] = times(in.key, inverse_sqrt(sum_of_squares(in.key) + op.epsilon));
            own.value[quad] = in.value;
            if (quad == 0) own.kept = kept, own.rate = sigmoid(in.b);
            if (SHARES > 1) in = fetch(token_of(first + DELTA_TOKENS));
            sync_block();

            // Each sharer holds on to one token's, since a store would keep the next token's loads back.
            Columns held_correction = {}, held_result = {};
            const auto take = [&](int i) {
                StagedToken& now = staged[i];
                float vector[ROWS];
                own_rows(vector, now.key);
                Columns correction = product(vector, state);
                const Columns value = own_columns(now.value);
#pragma unroll
                for (int n = 0; n < WIDTH; n++) correction.values[n] = fmaf(-now.kept, correction.values[n], value.values[n]) * now.rate;
                correct(now.kept, vector, correction);
                own_rows(vector, now.query);
                const Columns result = product(vector, state);
                if (sharer == i) held_correction = correction, held_result = result;
            };
            if (SHARES > 1 && first + DELTA_TOKENS <= end) {
#pragma unroll
                for (int i = 0; i < DELTA_TOKENS; i++) take(i);
            } else {
#pragma unroll 1
                for (int i = 0; i < least(DELTA_TOKENS, end - first); i++) take(i);
            }
            own_columns(staged[sharer].correction) = held_correction, own_columns(staged[sharer].result) = held_result;
            sync_block();

            const Float4 out = SHARES == 1 ? normed_and_gated(op, own.result[quad], gate) : own.result[quad];
            if (step >= end || step < walk.borrowed || quad * SHARES / QUADS != share) continue;
            *output_of(op, token, head) = out;
            if (!walk.journal) continue;
            Float4* written = entry(step);
            written[quad] = own.key[quad], written[QUADS + quad] = own.correction[quad];
            if (quad == 0) written[2 * QUADS] = {own.kept, 0, 0, 0};
        }
    };
    walk.run(advance, [&](float* stored) {
#pragma unroll
        for (int i = 0; i < ROWS; i++) *row_in(stored, i) = state[i];
    });
}
