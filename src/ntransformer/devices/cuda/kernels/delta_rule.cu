// Gated DeltaNet, as `DeltaRule` in ops.py lays it down.
// Layout: a head's state is [key dimension][value dimension].
// Split:  a block per head and walk, with the state in registers. A warp has 16 whole columns, so a
//         token needs no barrier. What does not depend on the state, before and after, is done for
//         DELTA_TOKENS tokens side by side.
// Needs:  HEAD_SIZE 16, 32, 64 or 128.   Limit: instruction issue, one token after the other.
#include "recurrent.cuh"

struct DeltaRule {
    Recurrent state;
    const float* qkv;
    const float* gates;  // Where z starts in the first row.
    float* dst;
    const float* decay;
    const float* decay_bias;
    const float* norm;
    int key_heads;
    int heads;
    int gates_width;
    int grouped;
    int sigmoid_gate;
    float epsilon;
};

// As many threads share four columns of the state, each with ROWS of them in runs of RUN.
constexpr int DELTA_TOKENS = 8;
constexpr int QUADS = HEAD_SIZE / 4, THREADS = QUADS * DELTA_TOKENS, ROWS = HEAD_SIZE / DELTA_TOKENS, RUN = least(4, ROWS);

struct alignas(4 * RUN) RowRun {
    float values[RUN];
};

struct StagedToken {
    Float4 query[QUADS], key[QUADS], value[QUADS], correction[QUADS], result[QUADS];
    float kept, rate;
};

DEVICE Float4 times(Float4 v, float by) { return {v.x * by, v.y * by, v.z * by, v.w * by}; }
DEVICE float sum_of_squares(Float4 v) { return sum_lanes<QUADS>(fmaf(v.x, v.x, fmaf(v.y, v.y, fmaf(v.z, v.z, v.w * v.w)))); }

// A vector times four whole columns of the state.
DEVICE Float4 product(const float (&vector)[ROWS], const Float4 (&state)[ROWS]) {
    float sums[4] = {};
#pragma unroll
    for (int i = 0; i < ROWS; i++) {
        sums[0] = fmaf(vector[i], state[i].x, sums[0]), sums[1] = fmaf(vector[i], state[i].y, sums[1]);
        sums[2] = fmaf(vector[i], state[i].z, sums[2]), sums[3] = fmaf(vector[i], state[i].w, sums[3]);
    }
#pragma unroll
    for (int mask = 4; mask < 32; mask *= 2)
#pragma unroll
        for (int i = 0; i < 4; i++) sums[i] += as_float(shuffle_xor(as_bits(sums[i]), mask));
    return {sums[0], sums[1], sums[2], sums[3]};
}

KERNEL(THREADS, 2) delta_rule(BY_VALUE DeltaRule op) {
    const int head = blockIdx.x, sharer = threadIdx.x % 32 / 4, columns = threadIdx.x / 32 * 4 + threadIdx.x % 4;
    const Walker walk(op.state, head * HEAD_SIZE * HEAD_SIZE + sharer * RUN * HEAD_SIZE + 4 * columns);
    if (!walk.length) return await_previous_kernel();
    StagedToken* staged = (StagedToken*)shared_memory();

    Float4 state[ROWS] = {};
    const auto row_in = [](float* stored, int i) { return (Float4*)stored + (i / RUN * RUN * DELTA_TOKENS + i % RUN) * QUADS; };
    const auto own_rows = [&](float (&values)[ROWS], const Float4* vector) {
#pragma unroll
        for (int run = 0; run < ROWS / RUN; run++) {
            const RowRun loaded = ((const RowRun*)vector)[run * DELTA_TOKENS + sharer];
#pragma unroll
            for (int i = 0; i < RUN; i++) values[run * RUN + i] = loaded.values[i];
        }
    };
    const auto correct = [&](float kept, const float (&key)[ROWS], Float4 by) {
#pragma unroll
        for (int i = 0; i < ROWS; i++) state[i] = corrected(state[i], kept, key[i], by);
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
        correct(entry(step)[2 * QUADS].x, key, entry(step)[QUADS + columns]);
    }
    const float decay = op.decay[head], decay_bias = op.decay_bias[head];
    await_previous_kernel();
    allow_next_kernel();

    const int quad = threadIdx.x % QUADS;
    StagedToken& own = staged[threadIdx.x / QUADS];
    const int group = op.grouped ? op.heads / op.key_heads : op.heads;
    const int key_head = op.grouped ? head / group : head % op.key_heads;
    const int b_at = op.heads * HEAD_SIZE + head + head / group * group;
    const auto advance = [&](int first, int end) {
#pragma unroll 1
        for (; first < end; first += DELTA_TOKENS) {
            const int step = first + threadIdx.x / QUADS;
            const u64 token = walk.token(least(step, end - 1));
            const Float4* qkv = (const Float4*)op.qkv + token * (2 * op.key_heads + op.heads) * QUADS + quad;
            const float *gates = op.gates + token * op.gates_width, *z = gates + head * HEAD_SIZE + 4 * quad;
            const Float4 query = qkv[key_head * QUADS], key = qkv[(op.key_heads + key_head) * QUADS];
            const Float4 value = qkv[(2 * op.key_heads + head) * QUADS], gain = ((const Float4*)op.norm)[quad];
            const auto opening = [&](int i) { return times_sigmoid(op.sigmoid_gate ? 1 : z[i], z[i]); };
            const Float4 gate = {gain.x * opening(0), gain.y * opening(1), gain.z * opening(2), gain.w * opening(3)};
            const float b = gates[b_at], a = gates[b_at + group] + decay_bias;
            const float kept = expf(decay * (fmaxf(a, 0) + log1pf(expf(-fabsf(a)))));
            own.query[quad] = times(query, inverse_sqrt((sum_of_squares(query) + op.epsilon) * HEAD_SIZE));
            own.key[quad] = times(key, inverse_sqrt(sum_of_squares(key) + op.epsilon));
            own.value[quad] = value;
            if (quad == 0) own.kept = kept, own.rate = sigmoid(b);
            sync_block();

#pragma unroll 1
            for (int i = 0; i < least(DELTA_TOKENS, end - first); i++) {
                StagedToken& now = staged[i];
                float vector[ROWS];
                own_rows(vector, now.key);
                const Float4 recalled = product(vector, state), v = now.value[columns];
                const Float4 missed = {fmaf(-now.kept, recalled.x, v.x), fmaf(-now.kept, recalled.y, v.y),
                                       fmaf(-now.kept, recalled.z, v.z), fmaf(-now.kept, recalled.w, v.w)};
                const Float4 correction = times(missed, now.rate);
                correct(now.kept, vector, correction);
                own_rows(vector, now.query);
                const Float4 result = product(vector, state);
                if (sharer == 0) now.correction[columns] = correction, now.result[columns] = result;
            }
            sync_block();

            const Float4 result = own.result[quad];
            const Float4 out = times(result, inverse_sqrt(fmaf(sum_of_squares(result), 1.0f / HEAD_SIZE, op.epsilon)));
            if (step >= end || step < walk.borrowed) continue;
            ((Float4*)op.dst)[(token * op.heads + head) * QUADS + quad] = {out.x * gate.x, out.y * gate.y, out.z * gate.z, out.w * gate.w};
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
