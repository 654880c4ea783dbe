// What ClipHeads does to a query, and DistanceBias to a head's vector. Both have SIZE values.
#pragma once
#include "common.cuh"

struct Clip {
    const float* gains;
    const int* positions;
    int heads;
    int period;
    float limit;
    float growth;
};

// A length that is not finite must not come out as a factor of 0 or 1.
DEVICE float shortening(const Clip& clip, float squares) { return fminf(1, clip.limit / (sqrtf(squares) + 1e-6f)) + squares * 0; }

DEVICE float growth_at(const Clip& clip, int row) { return 1 + clip.growth * logf(fmaxf(1, (clip.positions[row] + 1.0f) / clip.period)); }
