// Gated DeltaNet, as `DeltaRule` in ops.py lays it down.
// Layout: a head's state is [key dimension][value dimension].
// Split:  a block per head and sequence, which walks the tokens. A thread keeps one column of the
//         state in registers, so only the result's norm needs a sum across threads.
// Needs:  HEAD_SIZE 16, 32, 64 or 128.   Limit: instruction issue, one token after the other.
#include "step.cuh"

struct DeltaRule {
    const float* qkv;
    const float* gates;  // Where z starts in the first row.
    float* dst;
    const float* decay;
    const float* decay_bias;
    const float* norm;
    float* states;
    const Tile* tiles;
    int key_heads;
    int heads;
    int gates_width;
    float epsilon;
};

constexpr int THREADS = most(32, HEAD_SIZE), WARPS = THREADS / 32;

struct Token {
    float query, key, value, z, b, a;
};

DEVICE float total(Float4 v) { return (v.x + v.y) + (v.z + v.w); }

DEVICE void add_products(Float4& sums, Float4 a, Float4 b) {
    sums = {fmaf(a.x, b.x, sums.x), fmaf(a.y, b.y, sums.y), fmaf(a.z, b.z, sums.z), fmaf(a.w, b.w, sums.w)};
}

KERNEL(THREADS, 1) delta_rule(BY_VALUE DeltaRule op) {
    await_previous_kernel();
    allow_next_kernel();
    const Tile tile = op.tiles[blockIdx.y];
    if (!tile.sequence_tokens) return;
    const int head = blockIdx.x, column = threadIdx.x % HEAD_SIZE, end = tile.first_token + tile.sequence_tokens;
    Float4* keys = (Float4*)shared_memory();
    Float4* queries = keys + HEAD_SIZE / 4;
    float* squares = (float*)(queries + HEAD_SIZE / 4);

    const auto load = [&](int token) {
        const float* qkv = op.qkv + (u64)token * (2 * op.key_heads + op.heads) * HEAD_SIZE + column;
        const float* gates = op.gates + (u64)token * op.gates_width;
        return Token{qkv[head % op.key_heads * HEAD_SIZE], qkv[(op.key_heads + head % op.key_heads) * HEAD_SIZE],
                     qkv[(2 * op.key_heads + head) * HEAD_SIZE], gates[head * HEAD_SIZE + column],
                     gates[op.heads * HEAD_SIZE + head], gates[op.heads * (HEAD_SIZE + 1) + head]};
    };
    float* stored = op.states + ((u64)tile.recurrent * op.heads + head) * HEAD_SIZE * HEAD_SIZE + column;
    Float4 state[HEAD_SIZE / 4] = {};
    if (tile.first_cell) {
#pragma unroll
        for (int i = 0; i < HEAD_SIZE / 4; i++) {
            const float* from = stored + 4 * i * HEAD_SIZE;
            state[i] = {from[0], from[HEAD_SIZE], from[2 * HEAD_SIZE], from[3 * HEAD_SIZE]};
        }
    }
    const float decay = op.decay[head], decay_bias = op.decay_bias[head], gain = op.norm[column];

    Token next = load(tile.first_token);
    for (int token = tile.first_token; token < end; token++) {
        const Token now = next;
        next = load(least(token + 1, end - 1));
        if (threadIdx.x < HEAD_SIZE) ((float*)keys)[column] = now.key, ((float*)queries)[column] = now.query;
        sync_block();

        Float4 recalled = {}, key_squares = {};
#pragma unroll
        for (int i = 0; i < HEAD_SIZE / 4; i++) add_products(recalled, keys[i], state[i]), add_products(key_squares, keys[i], keys[i]);
        const float step = now.a + decay_bias, kept = expf(decay * (fmaxf(step, 0) + log1pf(expf(-fabsf(step)))));
        const float key_factor = inverse_sqrt(total(key_squares) + op.epsilon);
        const float change = sigmoid(now.b) * (now.value - kept * key_factor * total(recalled)) * key_factor;

        Float4 read = {}, query_squares = {};
#pragma unroll
        for (int i = 0; i < HEAD_SIZE / 4; i++) {
            state[i] = {state[i].x * kept, state[i].y * kept, state[i].z * kept, state[i].w * kept};
            add_products(state[i], keys[i], {change, change, change, change});
            add_products(read, queries[i], state[i]), add_products(query_squares, queries[i], queries[i]);
        }
        const float out = total(read) * inverse_sqrt((total(query_squares) + op.epsilon) * HEAD_SIZE);

        const float of_warp = sum_lanes<least(32, HEAD_SIZE)>(out * out);
        if (threadIdx.x % 32 == 0) squares[threadIdx.x / 32] = of_warp;
        sync_block();
        float sum = 0;
#pragma unroll
        for (int warp = 0; warp < WARPS; warp++) sum += squares[warp];
        if (threadIdx.x < HEAD_SIZE)
            op.dst[((u64)token * op.heads + head) * HEAD_SIZE + column] = out * inverse_sqrt(sum / HEAD_SIZE + op.epsilon) * gain * silu(now.z);
    }
    if (threadIdx.x >= HEAD_SIZE) return;
#pragma unroll
    for (int i = 0; i < HEAD_SIZE / 4; i++) {
        float* to = stored + 4 * i * HEAD_SIZE;
        to[0] = state[i].x, to[HEAD_SIZE] = state[i].y, to[2 * HEAD_SIZE] = state[i].z, to[3 * HEAD_SIZE] = state[i].w;
    }
}
