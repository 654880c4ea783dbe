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
    static DEVICE u32 word(Block b, int, int i, Table) { return iq4_values(b.word(2, i & 3), i >> 2); }
    static DEVICE Scales scales(Block b, int) { return one_scale(b.half(0)); }
};

struct IQ4_XS : Format<8, 136> {
    static DEVICE u32 word(Block b, int unit, int i, Table) {
        return iq4_values(b.word(8 + 16 * unit, i & 3), i >> 2);
    }
    static DEVICE Scales scales(Block b, int unit) {
        const int scale = (b.word(0, 1) >> 4 * unit & 15) | (b.word(0) >> (16 + 2 * unit) & 3) << 4;
        return one_scale(half_to_float(b.word(0)) * (scale - 32));
    }
};

struct MXFP4 : Format<1, 17> {
    static DEVICE u32 word(Block b, int, int i, Table) {
        return look_up_nibbles<MXFP4_VALUES_0, MXFP4_VALUES_1, MXFP4_VALUES_2, MXFP4_VALUES_3>(
            b.word(1, i & 3), i >> 2);
    }
    // 2^(e - 128), as the values are doubled. The two smallest are subnormal.
    static DEVICE Scales scales(Block b, int) {
        const u32 e = b.byte(0);
        return one_scale(as_float(e < 2 ? 0x00200000u << e : (e - 1) << 23));
    }
};

struct NVFP4 : Format<2, 36, 2> {
    static DEVICE u32 word(Block b, int unit, int i, Table) {
        return look_up_nibbles<MXFP4_VALUES_0, MXFP4_VALUES_1, MXFP4_VALUES_2, MXFP4_VALUES_3>(
            b.word(4 + 16 * unit, (i >> 2) * 2 + (i & 1)), i >> 1 & 1);
    }
    // As a half, unsigned E4M3 means 256 times less, and the values are doubled. Its NaN is zero.
    static DEVICE float scale(u32 byte) { return byte == 0x7f ? 0 : half_to_float((byte & 0x7f) << 7) * 128; }
    static DEVICE Scales scales(Block b, int unit) {
        const u32 both = b.pair(2 * unit);
        return {{scale(both & 255), scale(both >> 8)}, {0, 0}};
    }
};

// Bits `shift` and `shift` + 1 of each of 8 bytes, as 8 nibbles.
DEVICE u32 to_selectors(u64 entry, int shift) {
    const u32 low = (u32)(entry >> shift) & 0x03030303u, high = (u32)(entry >> (32 + shift)) & 0x03030303u;
    return permute_bytes(low | low >> 4, high | high >> 4, 0x6420);
}

// The four of eight selectors that word i needs. Given a shift, the compiler would read the table twice.
DEVICE u32 selectors_for(int i, u32 eight) { return i & 1 ? permute_bytes(eight, 0, 0x32) : eight; }

// Eight signs as bit 2 of 8 nibbles. Where seven are stored they imply the eighth: the count is even.
template <int PATTERNS>
DEVICE u32 sign_selectors(u32 signs) {
    if (PATTERNS == 128) signs |= (count_ones(signs) & 1) << 7;
    u32 selectors = 0;
#pragma unroll
    for (int bit = 0; bit < 8; bit++) selectors |= (signs >> bit & 1) << (4 * bit + 2);
    return selectors;
}

// The table is the grid, then each pattern of signs. `values` takes an offset into each.
template <int BYTES, int SCALES, int GRID, int PATTERNS>
struct Iq2 : Format<8, BYTES, SCALES, 0, GRID + PATTERNS> {
    // The magnitudes are 0x08, 0x19 and 0x2b, so the high nibble numbers them.
    static DEVICE u32 entry(const unsigned long long* grid, int i) {
        return i < GRID ? to_selectors(grid[i], 4) : sign_selectors<PATTERNS>(i - GRID);
    }
    static DEVICE u32 values(Table table, u32 point, u32 signs, int i) {
        return permute_bytes(0x002b1908u, 0x00d5e7f8u, selectors_for(i, table.at(point) | table.at(signs, GRID)));
    }
    static DEVICE Scales nibble_scales(float d, u32 both) {
        return {{d * 0.125f * (int)(2 * (both & 15) + 1), d * 0.125f * (int)(2 * (both >> 4) + 1)}, {0, 0}};
    }
};

struct IQ2_XXS : Iq2<66, 1, 256, 128> {
    static DEVICE u32 table_word(int i) { return entry(iq2_xxs_grid, i); }
    static DEVICE u32 word(Block b, int unit, int i, Table table) {
        const u32 indices = b.word(2 + 8 * unit), signs = b.word(2 + 8 * unit, 1);
        return values(table, table.byte(indices, i >> 1), table.field(signs, 7 * (i >> 1), 7), i);
    }
    static DEVICE Scales scales(Block b, int unit) {
        return one_scale(nibble_scales(b.half(0), b.word(2 + 8 * unit, 1) >> 28).scale[0]);
    }
};

struct IQ2_XS : Iq2<74, 2, 512, 128> {
    static DEVICE u32 table_word(int i) { return entry(iq2_xs_grid, i); }
    static DEVICE u32 word(Block b, int unit, int i, Table table) {
        const u32 codes = b.word(2 + 8 * unit, i >> 2);
        return values(table, table.field(codes, 8 * (i & 2), 9), table.field(codes, 8 * (i & 2) + 9, 7), i);
    }
    static DEVICE Scales scales(Block b, int unit) { return nibble_scales(b.half(0), b.byte(66 + unit)); }
};

struct IQ2_S : Iq2<82, 2, 1024, 256> {
    static DEVICE u32 table_word(int i) { return entry(iq2_s_grid, i); }
    static DEVICE u32 word(Block b, int unit, int i, Table table) {
        const u32 upper = table.field(b.byte(66 + unit), 2 * (i >> 1), 2, 8);
        const u32 point = table.plus_byte(upper, b.word(2 + 4 * unit), i >> 1);
        return values(table, point, table.byte(b.word(34 + 4 * unit), i >> 1), i);
    }
    static DEVICE Scales scales(Block b, int unit) { return nibble_scales(b.half(0), b.byte(74 + unit)); }
};

// The grid holds four magnitudes to a word, and the signs choose between it and its negation.
template <int BYTES, int GRID, int PATTERNS>
struct Iq3 : Format<8, BYTES, 1, 0, GRID + PATTERNS> {
    static DEVICE u32 entry(const unsigned int* grid, int i) {
        return i < GRID ? grid[i] : sign_selectors<PATTERNS>(i - GRID) | 0x32103210u;
    }
    static DEVICE u32 values(Table table, u32 point, u32 signs, int i) {
        const u32 magnitudes = table.at(point);
        // No magnitude is zero, so every byte of the negation borrows one from the next.
        return permute_bytes(magnitudes, 0x01010100u - magnitudes, selectors_for(i, table.at(signs, GRID)));
    }
};

struct IQ3_XXS : Iq3<98, 256, 128> {
    static DEVICE u32 table_word(int i) { return entry(iq3_xxs_grid, i); }
    static DEVICE u32 word(Block b, int unit, int i, Table table) {
        const u32 point = table.byte(b.word(2 + 8 * unit, i >> 2), i & 3);
        return values(table, point, table.field(b.word(66 + 4 * unit), 7 * (i >> 1), 7), i);
    }
    static DEVICE Scales scales(Block b, int unit) {
        return one_scale(b.half(0) * 0.25f * (int)(2 * (b.word(66 + 4 * unit) >> 28) + 1));
    }
};

struct IQ3_S : Iq3<110, 512, 256> {
    static DEVICE u32 table_word(int i) { return entry(iq3_s_grid, i); }
    static DEVICE u32 word(Block b, int unit, int i, Table table) {
        const u32 upper = table.field(b.byte(66 + unit), i, 1, 8);
        const u32 point = table.plus_byte(upper, b.word(2 + 8 * unit, i >> 2), i & 3);
        return values(table, point, table.byte(b.word(74 + 4 * unit), i >> 1), i);
    }
    static DEVICE Scales scales(Block b, int unit) {
        return one_scale(b.half(0) * (int)(2 * (b.byte(106 + (unit >> 1)) >> 4 * (unit & 1) & 15) + 1));
    }
};

// A value is -1, 0 or 1, plus or minus 1/8: eight times that is a whole number.
template <int BYTES, int SCALES>
struct Iq1 : Format<8, BYTES, SCALES, 0, 2048> {
    static DEVICE u32 table_word(int i) { return to_selectors(iq1_grid[i], 0); }
    static DEVICE u32 values(Table table, u32 point, bool minus, int i) {
        return permute_bytes(minus ? 0xf70007ffu : 0xf9000901u, 0, selectors_for(i, table.at(point)));
    }
};

struct IQ1_S : Iq1<50, 1> {
    static DEVICE u32 word(Block b, int unit, int i, Table table) {
        const u32 extra = b.pair(34 + 2 * unit), upper = table.field(extra, 3 * (i >> 1), 3, 8);
        return values(table, table.plus_byte(upper, b.word(2 + 4 * unit), i >> 1), extra >> 15, i);
    }
    static DEVICE Scales scales(Block b, int unit) {
        return one_scale(b.half(0) * 0.125f * (int)(2 * (b.pair(34 + 2 * unit) >> 12 & 7) + 1));
    }
};

struct IQ1_M : Iq1<56, 2> {
    static DEVICE u32 word(Block b, int unit, int i, Table table) {
        const u32 extra = b.pair(32 + 2 * unit), upper = table.field(extra, 4 * (i >> 1), 3, 8);
        return values(table, table.plus_byte(upper, b.word(0, unit), i >> 1), extra & 8 << 4 * (i >> 1), i);
    }
    // The block's half is spread over the top nibbles of its four words of scales.
    static DEVICE Scales scales(Block b, int unit) {
        const u32 tops = permute_bytes(b.word(48), b.word(48, 1), 0x7531) & 0xf0f0f0f0u;
        const float d = half_to_float(permute_bytes(tops >> 4 | tops >> 8, 0, 0x20)) * 0.125f;
        const u32 both = b.pair(48 + (unit & 6)) >> 6 * (unit & 1);
        return {{d * (int)(2 * (both & 7) + 1), d * (int)(2 * (both >> 3 & 7) + 1)}, {0, 0}};
    }
};
