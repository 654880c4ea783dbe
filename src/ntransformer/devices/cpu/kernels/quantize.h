// F32 values to int8, for activations and for the KV cache.
#pragma once

#include "simd.h"

// Compares the values' bits, by which a NaN is the largest and so is not lost.
INLINE float largest_magnitude(const float *values, int count) {
    int32_t largest = 0;
    for (int i = 0; i < count; i++) {
        int32_t bits;
        memcpy(&bits, values + i, sizeof bits);
        largest = MAX(largest, bits & INT32_MAX);
    }
    float magnitude;
    memcpy(&magnitude, &largest, sizeof magnitude);
    return magnitude;
}

// Writes codes from -127 to 127 and returns their scale. `count` is a multiple of 32.
INLINE float quantize(const float *values, int count, int8_t *restrict codes) {
    float largest = largest_magnitude(values, count);
    float inverse = largest > 1e-35f ? 127 / largest : 0;
    for (int first = 0; first < count; first += 32) {
        int32_t rounded[32];
        UNROLL for (int i = 0; i < 32; i += LANES) {
            vi lanes = nearest(load(values + first + i) * inverse);
            memcpy(rounded + i, &lanes, sizeof lanes);
        }
        for (int i = 0; i < 32; i++) codes[first + i] = (int8_t)rounded[i];
    }
    return largest / 127;
}
