// Small pieces that several kernels share.
#pragma once
#include "ptx.cuh"

struct alignas(8) Float2 { float x, y; };
struct alignas(16) Float4 { float x, y, z, w; };
struct alignas(8) Word2 { u32 x, y; };
struct alignas(16) Word4 { u32 x, y, z, w; };

template <class T> DEVICE constexpr T least(T a, T b) { return a < b ? a : b; }
template <class T> DEVICE constexpr T most(T a, T b) { return a > b ? a : b; }
DEVICE constexpr int divide_up(int a, int b) { return (a + b - 1) / b; }
DEVICE constexpr int round_up(int a, int b) { return divide_up(a, b) * b; }
// The shuffle tells the compiler that all lanes agree, so what follows from it costs one register
// for the warp and its branches need no reconverging.
DEVICE int warp_index() { return shuffle(threadIdx.x / 32, 0); }

DEVICE float minus_infinity() { return as_float(0xff800000u); }

DEVICE float times_sigmoid(float value, float x) { return fast_divide(value, 1 + fast_exp2(-1.44269504f * x)); }
DEVICE float sigmoid(float x) { return times_sigmoid(1, x); }
DEVICE float silu(float x) { return times_sigmoid(x, x); }

// An infinity must not come out finite, or the fault behind it would go unseen.
DEVICE float capped(float x, float limit) { return limit * tanhf(x / limit) + x * 0; }

// Over each aligned run of LANES lanes; every lane gets the result.

template <int LANES = 32>
DEVICE float sum_lanes(float value) {
#pragma unroll
    for (int mask = LANES / 2; mask; mask /= 2) value += as_float(shuffle_xor(as_bits(value), mask));
    return value;
}

template <int LANES = 32>
DEVICE float max_lanes(float value) {
#pragma unroll
    for (int mask = LANES / 2; mask; mask /= 2)
        value = max_or_nan(value, as_float(shuffle_xor(as_bits(value), mask)));
    return value;
}

DEVICE void load_8(float (&v)[8], const float* source) {
    const Float4 a = ((const Float4*)source)[0], b = ((const Float4*)source)[1];
    v[0] = a.x, v[1] = a.y, v[2] = a.z, v[3] = a.w, v[4] = b.x, v[5] = b.y, v[6] = b.z, v[7] = b.w;
}

// One lane's 8 of 32 values that share an int8 scale.
struct Quantized {
    Word2 bytes;
    float scale;
    float half_sum;  // Of the 16 values around this lane's, as quantized.
    float sum;       // Of all 32.
};

// Four adjacent lanes quantize 32 values together. The whole warp must call it.
template <bool SUMS>
DEVICE Quantized quantize_8(const float (&v)[8]) {
    // A NaN must reach the scale, or a broken activation would turn into plausible text.
    float largest = fabsf(v[0]);
#pragma unroll
    for (int i = 1; i < 8; i++) largest = max_or_nan(largest, fabsf(v[i]));
    largest = max_lanes<4>(largest);
    const float inverse = largest > 1e-30f ? fast_divide(127, largest) : 0;
    u32 q[8];
    // Adding 1.5 * 2^23 leaves the rounded integer in the low bits.
#pragma unroll
    for (int i = 0; i < 8; i++) q[i] = as_bits(fmaf(v[i], inverse, 12582912.0f));
    Quantized out = {};
    out.bytes.x = permute_bytes(permute_bytes(q[0], q[1], 0x40), permute_bytes(q[2], q[3], 0x40), 0x5410);
    out.bytes.y = permute_bytes(permute_bytes(q[4], q[5], 0x40), permute_bytes(q[6], q[7], 0x40), 0x5410);
    out.scale = largest * (1.0f / 127);
    if (!SUMS) return out;
    int sum = dot4(out.bytes.x, 0x01010101u, dot4(out.bytes.y, 0x01010101u, 0));
    sum += (int)shuffle_xor(sum, 1);
    out.half_sum = sum * out.scale;
    sum += (int)shuffle_xor(sum, 2);
    out.sum = sum * out.scale;
    return out;
}
