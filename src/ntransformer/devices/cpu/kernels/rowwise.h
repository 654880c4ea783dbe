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

// limit * tanh(x / limit). An infinity must not come out finite, or its fault would go unseen.
INLINE vf capped(vf x, float limit) {
    // Near 0 the sigmoid's form would cancel, so the series serves there.
    const float taylor[] = {-1382 / 155925.0f, 62 / 2835.0f, -17 / 315.0f, 2 / 15.0f, -1 / 3.0f, 1};
    vf square = x * x * (1 / (limit * limit)), series = splat_float(21844 / 6081075.0f);
    UNROLL for (int i = 0; i < 6; i++) series = fmadd(series, square, splat_float(taylor[i]));
    return choose(square < 0.25f, x * series, limit * (2 * sigmoid(2 / limit * x) - 1) + x * 0);
}

// See Activation in program/ops.py.
INLINE vf activate(int activation, vf gate, vf up) {
    if (activation == SILU) return silu(gate) * up;
    // (1 + tanh(x)) / 2 is sigmoid(2 x).
    if (activation == GELU)
        return gate * sigmoid(1.59576912f * (gate + 0.044715f * gate * gate * gate)) * up;
    if (activation == CAPPED) return capped(gate, 4) * sigmoid(gate) * capped(up, 25);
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
