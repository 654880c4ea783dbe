// `Activation` of program/ops.py, for every kernel that applies one.
#pragma once
#include "common.cuh"

enum Activation { SILU = 1, GELU = 2, CLAMPED = 3, CAPPED = 4 };

// Each is the gate times a sigmoid, since (1 + tanh x) / 2 is the sigmoid of 2x.
DEVICE float activated(int activation, float gate, float up) {
    float x = gate;
    if (activation == GELU) x = 1.59576912f * fmaf(0.044715f * gate * gate, gate, gate);
    if (activation == CLAMPED) {
        gate = -max_or_nan(-gate, -7), x = 1.702f * gate;
        up = max_or_nan(-max_or_nan(-up, -7), -7) + 1;
    }
    if (activation == CAPPED) gate = capped(gate, 4), up = capped(up, 25);
    return times_sigmoid(gate, x) * up;
}
