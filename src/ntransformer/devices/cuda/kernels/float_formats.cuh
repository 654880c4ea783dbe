// The unquantized types. Each reads 8 values from a 16-byte boundary.
#pragma once
#include "common.cuh"

struct F32 {
    static constexpr int BYTES = 4;
    static DEVICE void load(float (&v)[8], const u8* source) { load_8(v, (const float*)source); }
};

template <bool BRAIN>
struct SixteenBits {
    static constexpr int BYTES = 2;
    static DEVICE void load(float (&v)[8], const u8* source) {
        const Word4 all = *(const Word4*)source;
        const u32 words[4] = {all.x, all.y, all.z, all.w};
#pragma unroll
        for (int i = 0; i < 4; i++) {
            v[2 * i] = BRAIN ? as_float(words[i] << 16) : half_to_float(words[i]);
            v[2 * i + 1] = BRAIN ? as_float(words[i] & 0xffff0000u) : half_to_float(words[i] >> 16);
        }
    }
};

using F16 = SixteenBits<false>;
using BF16 = SixteenBits<true>;
