// The types whose codes index a table: part of formats.cuh, which explains a decoder.
//
// Grids of three levels are held in shared memory with a nibble for each value. One 4-byte read
// then brings 8 values, as selectors for a byte permutation that also applies the signs.
#pragma once
#define TABLE DEVICE_TABLE
#include "codebooks.h"

// Looks up the low or the high nibbles of a word in 16 bytes.
template <u32 A, u32 B, u32 C, u32 D>
DEVICE u32 look_up_nibbles(u32 word, int high) {
    const u32 index = word & 0x77777777u, side = (word >> 1 & 0x44444444u) | 0x32103210u;
    const u32 first = permute_bytes(permute_bytes(A, B, index), permute_bytes(C, D, index), side);
    const u32 second = permute_bytes(permute_bytes(A, B, index >> 16), permute_bytes(C, D, index >> 16), side >> 16);
    return permute_bytes(first, second, 0x6420 + 0x1111 * high);
}

DEVICE u32 iq4_values(u32 word, int high) {
    return look_up_nibbles<IQ4_VALUES_0, IQ4_VALUES_1, IQ4_VALUES_2, IQ4_VALUES_3>(word, high);
}

struct IQ4_NL : Format<1, 18> {
    static DEVICE u32 word(Block b, int, int i, const u32*) { return iq4_values(b.word(2, i & 3), i >> 2); }
    static DEVICE Scales scales(Block b, int) { return one_scale(b.half(0)); }
};

struct IQ4_XS : Format<8, 136> {
    static DEVICE u32 word(Block b, int unit, int i, const u32*) {
        return iq4_values(b.word(8 + 16 * unit, i & 3), i >> 2);
    }
    static DEVICE Scales scales(Block b, int unit) {
        const int scale = (b.word(0, 1) >> 4 * unit & 15) | (b.word(0) >> (16 + 2 * unit) & 3) << 4;
        return one_scale(half_to_float(b.word(0)) * (scale - 32));
    }
};

struct MXFP4 : Format<1, 17> {
    static DEVICE u32 word(Block b, int, int i, const u32*) {
        return look_up_nibbles<MXFP4_VALUES_0, MXFP4_VALUES_1, MXFP4_VALUES_2, MXFP4_VALUES_3>(
            b.word(1, i & 3), i >> 2);
    }
    // 2^(e - 128), as the values are doubled. The two smallest are subnormal.
    static DEVICE Scales scales(Block b, int) {
        const u32 e = b.byte(0);
        return one_scale(as_float(e < 2 ? 0x00200000u << e : (e - 1) << 23));
    }
};

// Bits `shift` and `shift` + 1 of each of 8 bytes, as 8 nibbles.
DEVICE u32 to_selectors(u64 entry, int shift) {
    const u32 low = (u32)(entry >> shift) & 0x03030303u, high = (u32)(entry >> (32 + shift)) & 0x03030303u;
    return permute_bytes(low | low >> 4, high | high >> 4, 0x6420);
}

// Seven stored signs imply the eighth: their count is even.
DEVICE u32 with_parity(u32 seven) { return seven | (count_ones(seven) & 1) << 7; }

// The table is the grid, then each pattern of signs as bit 2 of 8 nibbles.
template <int BYTES, int SCALES, int GRID, int PATTERNS>
struct Iq2 : Format<8, BYTES, SCALES, 0, GRID + PATTERNS> {
    static DEVICE u32 entry(const unsigned long long* grid, int i) {
        // The magnitudes are 0x08, 0x19 and 0x2b, so the high nibble numbers them.
        if (i < GRID) return to_selectors(grid[i], 4);
        const u32 signs = PATTERNS == 128 ? with_parity(i - GRID) : i - GRID;
        u32 selectors = 0;
#pragma unroll
        for (int bit = 0; bit < 8; bit++) selectors |= (signs >> bit & 1) << (4 * bit + 2);
        return selectors;
    }
    static DEVICE u32 values(const u32* table, u32 index, u32 signs, int i) {
        return permute_bytes(0x002b1908u, 0x00d5e7f8u, (table[index] | table[GRID + signs]) >> 16 * (i & 1));
    }
    static DEVICE Scales nibble_scales(float d, u32 both) {
        return {{d * 0.125f * (int)(2 * (both & 15) + 1), d * 0.125f * (int)(2 * (both >> 4) + 1)}, {0, 0}};
    }
};

struct IQ2_XXS : Iq2<66, 1, 256, 128> {
    static DEVICE u32 table_word(int i) { return entry(iq2_xxs_grid, i); }
    static DEVICE u32 word(Block b, int unit, int i, const u32* table) {
        const u32 indices = b.word(2 + 8 * unit), signs = b.word(2 + 8 * unit, 1);
        return values(table, indices >> 8 * (i >> 1) & 255, signs >> 7 * (i >> 1) & 127, i);
    }
    static DEVICE Scales scales(Block b, int unit) {
        return one_scale(nibble_scales(b.half(0), b.word(2 + 8 * unit, 1) >> 28).scale[0]);
    }
};

struct IQ2_XS : Iq2<74, 2, 512, 128> {
    static DEVICE u32 table_word(int i) { return entry(iq2_xs_grid, i); }
    static DEVICE u32 word(Block b, int unit, int i, const u32* table) {
        const u32 code = b.word(2 + 8 * unit, i >> 2) >> 8 * (i & 2);
        return values(table, code & 511, code >> 9 & 127, i);
    }
    static DEVICE Scales scales(Block b, int unit) { return nibble_scales(b.half(0), b.byte(66 + unit)); }
};

struct IQ2_S : Iq2<82, 2, 1024, 256> {
    static DEVICE u32 table_word(int i) { return entry(iq2_s_grid, i); }
    static DEVICE u32 word(Block b, int unit, int i, const u32* table) {
        const int group = i >> 1;
        const u32 index = (b.word(2 + 4 * unit) >> 8 * group & 255) | (b.byte(66 + unit) >> 2 * group & 3) << 8;
        return values(table, index, b.word(34 + 4 * unit) >> 8 * group & 255, i);
    }
    static DEVICE Scales scales(Block b, int unit) { return nibble_scales(b.half(0), b.byte(74 + unit)); }
};

// Negates the bytes that the low four bits mark. No magnitude is zero, so nothing carries.
DEVICE u32 apply_signs(u32 magnitudes, u32 signs) {
    const u32 ones = (signs & 15) * 0x00204081u & 0x01010101u;
    return (magnitudes ^ ones * 255) + ones;
}

struct IQ3_XXS : Format<8, 98, 1, 0, 256> {
    static DEVICE u32 table_word(int i) { return iq3_xxs_grid[i]; }
    static DEVICE u32 word(Block b, int unit, int i, const u32* table) {
        const u32 index = b.word(2 + 8 * unit, i >> 2) >> 8 * (i & 3) & 255;
        return apply_signs(table[index], with_parity(b.word(66 + 4 * unit) >> 7 * (i >> 1) & 127) >> 4 * (i & 1));
    }
    static DEVICE Scales scales(Block b, int unit) {
        return one_scale(b.half(0) * 0.25f * (int)(2 * (b.word(66 + 4 * unit) >> 28) + 1));
    }
};

struct IQ3_S : Format<8, 110, 1, 0, 512> {
    static DEVICE u32 table_word(int i) { return iq3_s_grid[i]; }
    static DEVICE u32 word(Block b, int unit, int i, const u32* table) {
        const u32 index = (b.word(2 + 8 * unit, i >> 2) >> 8 * (i & 3) & 255) | (b.byte(66 + unit) >> i & 1) << 8;
        return apply_signs(table[index], b.word(74 + 4 * unit) >> 4 * i);
    }
    static DEVICE Scales scales(Block b, int unit) {
        return one_scale(b.half(0) * (int)(2 * (b.byte(106 + (unit >> 1)) >> 4 * (unit & 1) & 15) + 1));
    }
};

// A value is -1, 0 or 1, plus or minus 1/8: eight times that is a whole number.
template <int BYTES, int SCALES>
struct Iq1 : Format<8, BYTES, SCALES, 0, 2048> {
    static DEVICE u32 table_word(int i) { return to_selectors(iq1_grid[i], 0); }
    static DEVICE u32 values(const u32* table, u32 index, bool minus, int i) {
        return permute_bytes(minus ? 0xf70007ffu : 0xf9000901u, 0, table[index] >> 16 * (i & 1));
    }
};

struct IQ1_S : Iq1<50, 1> {
    static DEVICE u32 word(Block b, int unit, int i, const u32* table) {
        const u32 extra = b.pair(34 + 2 * unit);
        const u32 index = (b.word(2 + 4 * unit) >> 8 * (i >> 1) & 255) | (extra >> 3 * (i >> 1) & 7) << 8;
        return values(table, index, extra >> 15, i);
    }
    static DEVICE Scales scales(Block b, int unit) {
        return one_scale(b.half(0) * 0.125f * (int)(2 * (b.pair(34 + 2 * unit) >> 12 & 7) + 1));
    }
};

struct IQ1_M : Iq1<56, 2> {
    static DEVICE u32 word(Block b, int unit, int i, const u32* table) {
        const u32 extra = b.pair(32 + 2 * unit) >> 4 * (i >> 1);
        return values(table, (b.word(0, unit) >> 8 * (i >> 1) & 255) | (extra & 7) << 8, extra & 8, i);
    }
    // The block's half is spread over the top nibbles of its four words of scales.
    static DEVICE Scales scales(Block b, int unit) {
        const u32 tops = permute_bytes(b.word(48), b.word(48, 1), 0x7531) & 0xf0f0f0f0u;
        const float d = half_to_float(permute_bytes(tops >> 4 | tops >> 8, 0, 0x20)) * 0.125f;
        const u32 both = b.pair(48 + (unit & 6)) >> 6 * (unit & 1);
        return {{d * (int)(2 * (both & 7) + 1), d * (int)(2 * (both >> 3 & 7) + 1)}, {0, 0}};
    }
};
