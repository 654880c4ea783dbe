// The arguments of `DeltaRule`, and the norm and gate that end it.
// Split:  QUADS threads for a token's head, and DELTA_TOKENS of those in a block.
#pragma once
#include "recurrent.cuh"

struct DeltaRule {
    Recurrent state;
    const float* qkv;
    const float* gates;  // Where z starts in the first row.
    float* dst;
    const float* decay;
    const float* decay_bias;
    const float* norm;
    int rows;
    int key_heads;
    int heads;
    int gates_width;
    int grouped;
    int sigmoid_gate;
    float epsilon;
};

constexpr int DELTA_TOKENS = 8;
constexpr int QUADS = HEAD_SIZE / 4, THREADS = QUADS * DELTA_TOKENS;

DEVICE Float4 times(Float4 v, float by) { return {v.x * by, v.y * by, v.z * by, v.w * by}; }
DEVICE float sum_of_squares(Float4 v) { return sum_lanes<QUADS>(fmaf(v.x, v.x, fmaf(v.y, v.y, fmaf(v.z, v.z, v.w * v.w)))); }

DEVICE Float4* output_of(const DeltaRule& op, u64 token, int head) {
    return (Float4*)op.dst + (token * op.heads + head) * QUADS + threadIdx.x % QUADS;
}

DEVICE Float4 gate_of(const DeltaRule& op, u64 token, int head) {
    const int quad = threadIdx.x % QUADS;
    const float* z = op.gates + token * op.gates_width + head * HEAD_SIZE + 4 * quad;
    const Float4 gain = ((const Float4*)op.norm)[quad];
    const auto opening = [&](int i) { return times_sigmoid(op.sigmoid_gate ? 1 : z[i], z[i]); };
    return {gain.x * opening(0), gain.y * opening(1), gain.z * opening(2), gain.w * opening(3)};
}

// The whole warp must call it.
DEVICE Float4 normed_and_gated(const DeltaRule& op, Float4 result, Float4 gate) {
    const Float4 out = times(result, inverse_sqrt(fmaf(sum_of_squares(result), 1.0f / HEAD_SIZE, op.epsilon)));
    return {out.x * gate.x, out.y * gate.y, out.z * gate.z, out.w * gate.w};
}
