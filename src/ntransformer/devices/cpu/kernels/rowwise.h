// Small functions of rows of floats, which several ops share. Lengths are multiples of LANES.
#pragma once

#include <math.h>

#include "simd.h"

// One value of a weight, which may lie at any address.
INLINE float weight_at(const float *weights, size_t index) {
    float value;
    memcpy(&value, (const char *)weights + index * sizeof value, sizeof value);
    return value;
}

INLINE vf sigmoid(vf x) { return 1 / (1 + exponential(-x)); }
INLINE vf silu(vf x) { return x / (1 + exponential(-x)); }
INLINE float sigmoid_of(float x) { return 1 / (1 + expf(-x)); }

// See Activation in program/ops.py.
INLINE vf activate(int activation, vf gate, vf up) {
    if (activation == SILU) return silu(gate) * up;
    // (1 + tanh(x)) / 2 is sigmoid(2 x).
    if (activation == GELU)
        return gate * sigmoid(1.59576912f * (gate + 0.044715f * gate * gate * gate)) * up;
    vf limit = splat_float(7);
    gate = choose(gate > limit, limit, gate);
    up = choose(up > limit, limit, choose(up < -limit, -limit, up));
    return gate * sigmoid(1.702f * gate) * (up + 1);
}

INLINE float sum_of_squares(const float *x, int count) {
    vf even = {0}, odd = {0};
    int i = 0;
    for (; i + 2 * LANES <= count; i += 2 * LANES) {
        even = fmadd(load(x + i), load(x + i), even);
        odd = fmadd(load(x + i + LANES), load(x + i + LANES), odd);
    }
    if (i < count) even = fmadd(load(x + i), load(x + i), even);
    return sum_lanes(even + odd);
}

INLINE float inverse_rms(const float *x, int count, float epsilon) {
    return 1 / sqrtf(sum_of_squares(x, count) / (float)count + epsilon);
}
