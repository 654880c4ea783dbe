// One decoder for each quantized type, shared by every kernel that reads weights.
//
// A decoder sees a row as units of 32 values, each of which is scale * int8 + offset.
//   word(block, unit, i, table)  the int8s 4i..4i+3 of a unit of the block
//   scales(block, unit)          its scale and offset, for each half if the type has two
// Asking word by word lets a lane take a whole unit (matvec, matmul_narrow) or its share of a
// tensor-core fragment (matmul); the compiler merges the loads that words have in common.
//
// Small codes are moved to the top of their byte and the sign bit is flipped. That centres them
// in one instruction, and keeps offsets small enough to be summed in TF32.
#pragma once
#include "common.cuh"

struct Scales {
    float scale[2];
    float offset[2];
};

// On the tensor cores, sums that start from these bits are the float 1.5 * 2^23 + sum, so none needs converting.
constexpr int BIAS_BITS = 0x4b400000;

// Such a sum times a scale. A scale has at most 19 bits, so the bias times it is exact.
DEVICE float scaled_dot(int biased, float scale) { return fmaf(as_float(biased), scale, -12582912.0f * scale); }

// A block that starts `at` bytes from the word boundary `base`, on a multiple of ALIGN.
// Up to a word may be read on either side of it.
template <int ALIGN>
struct BlockView {
    const u8* base;
    int at;

    DEVICE u32 byte(int offset) const { return base[at + offset]; }
    DEVICE u32 pair(int offset) const { return *(const u16*)(base + at + offset); }
    DEVICE float half(int offset) const { return half_to_float(pair(offset)); }

    // Word i of the run of bytes at `offset`, which is as aligned as the block is.
    DEVICE u32 word(int offset, int i = 0) const { return moved_word(offset, i, 0); }

    // The same, moved left by -7 to 7 bits, with rubbish moving in. It costs an unaligned block
    // nothing, since its words must be shifted into place anyway.
    DEVICE u32 moved_word(int offset, int i, int left) const {
        if constexpr (ALIGN >= 4) {
            const u32 word = ((const u32*)__builtin_assume_aligned(base + at + offset, ALIGN))[i];
            return (u32)(((u64)word << 32 | word) >> (-left & 31));
        }
        const int bit = 8 * (at + (offset & 3)) - left;
        const u32* words = (const u32*)(base + (offset & ~3)) + (bit >> 5) + i;
        return (u32)(((u64)words[1] << 32 | words[0]) >> (bit & 31));
    }
};

template <int UNITS_, int BYTES_, int SCALES_ = 1, int OFFSETS_ = 0, int TABLE_WORDS_ = 0>
struct Format {
    static constexpr int UNITS = UNITS_, BYTES = BYTES_;
    static constexpr int SCALES = SCALES_, OFFSETS = OFFSETS_;  // To a unit.
    static constexpr int TABLE_WORDS = TABLE_WORDS_;            // Of a codebook in shared memory.
    static constexpr int ALIGN = BYTES % 16 ? BYTES & -BYTES : 16;
    static constexpr int TWIN = 1;  // Units whose numbers differ in this bit have the most bytes in common.
    using Block = BlockView<ALIGN>;
    static DEVICE u32 table_word(int) { return 0; }
};

#ifndef TABLE_COPIES
#define TABLE_COPIES 1
#endif

// A codebook in shared memory, with each word TABLE_COPIES times over. Lanes that look up at random
// in one copy wait for each other's banks, 3.5 turns on average; with 32 each has a bank of its own.
struct Table {
    static constexpr u32 STRIDE = 4 * TABLE_COPIES, STRIDE_BITS = TABLE_COPIES == 32 ? 7 : TABLE_COPIES == 16 ? 6 : 2;
    static_assert(STRIDE == 1 << STRIDE_BITS);
    const u8* words;
    u32 own;  // Where this lane's copy of the first word is.

    // The offset of entry (`count` bits of `word`, from bit `from`) << `left`.
    DEVICE u32 field(u32 word, int from, int count, int left = 0) const {
        const u32 moved = (u32)(((u64)word << 32 | word) >> ((from - left - STRIDE_BITS) & 31));
        return mask_and_flip(moved, ((1u << count) - 1) << (left + STRIDE_BITS), own);
    }
    // `offset`, advanced by as many entries as byte i of `word` says, in one instruction.
    DEVICE u32 plus_byte(u32 offset, u32 word, int i) const { return dot4_unsigned(word, STRIDE << 8 * i, offset); }
    DEVICE u32 byte(u32 word, int i) const { return plus_byte(own, word, i); }
    DEVICE u32 at(u32 offset, int first = 0) const { return *(const u32*)(words + first * STRIDE + offset); }
};

template <class T>
constexpr int TABLE_BYTES = T::TABLE_WORDS * Table::STRIDE;

// A barrier must follow.
template <class T, int THREADS>
DEVICE Table fill_table(u8* words) {
    constexpr int PASSES = divide_up(T::TABLE_WORDS, THREADS), QUADS = TABLE_COPIES / 4;
#pragma unroll 4
    for (int pass = 0; pass < PASSES; pass++) {
        const int i = pass * THREADS + threadIdx.x;
        if (T::TABLE_WORDS % THREADS && i >= T::TABLE_WORDS) break;
        const u32 word = T::table_word(i);
        if constexpr (TABLE_COPIES == 1) ((u32*)words)[i] = word;
        else {
            // Each lane starts at another place, so that together they use all banks.
#pragma unroll
            for (int quad = 0; quad < QUADS; quad++)
                ((Word4*)words)[i * QUADS + (quad + i * QUADS / 8) % QUADS] = {word, word, word, word};
        }
    }
    return {words, threadIdx.x % TABLE_COPIES * 4};
}

constexpr u32 SIGNS = 0x80808080u;

DEVICE Scales one_scale(float scale, float offset = 0) { return {{scale, scale}, {offset, offset}}; }

// 16 * (code - 8), of the low or the high nibbles. A multiplication leaves the shifter free.
DEVICE u32 centre_nibbles(u32 word, int high) { return mask_and_flip(word * (16 >> 4 * high), 0xf0f0f0f0u, SIGNS); }

// 8 * (code - 16), from bits 3 to 6 of each byte of `low` and bit 7 of each byte of `fifth`.
DEVICE u32 centre_five_bits(u32 low, u32 fifth) { return mask_and_flip(low, 0x78787878u, ~fifth & SIGNS); }

// Bits 4i..4i+3 to the top bits of four bytes, with other bits as rubbish.
DEVICE u32 spread_bits(u32 bits, int i) { return (bits >> 4 * i & 15) * 0x10204080u; }

struct Q8_0 : Format<1, 34> {
    static DEVICE u32 word(Block b, int, int i, Table) { return b.word(2, i); }
    static DEVICE Scales scales(Block b, int) { return one_scale(b.half(0)); }
};

// A bit of 1 gives 64, and one of 0 gives -64.
struct Q1_0 : Format<4, 18> {
    static DEVICE u32 word(Block b, int unit, int i, Table) {
        return mask_and_flip(spread_bits(b.word(2, unit), i), SIGNS, 0xc0c0c0c0u);
    }
    static DEVICE Scales scales(Block b, int) { return one_scale(b.half(0) * 0.015625f); }
};

// The even codes and the odd ones are each selectors as they stand, into the values -1 to 2.
struct Q2_0 : Format<2, 18> {
    static DEVICE u32 word(Block b, int unit, int i, Table) {
        const u32 codes = b.word(2 + 8 * unit, i >> 2), down = 8 * (i & 2);
        const u32 even = permute_bytes(0x020100ffu, 0, (codes & 0x33333333u) >> down);
        const u32 odd = permute_bytes(0x020100ffu, 0, (codes >> 2 & 0x33333333u) >> down);
        return permute_bytes(even, odd, 0x5140 + 0x2222 * (i & 1));
    }
    static DEVICE Scales scales(Block b, int) { return one_scale(b.half(0)); }
};

struct Q4_0 : Format<1, 18> {
    static DEVICE u32 word(Block b, int, int i, Table) { return centre_nibbles(b.word(2, i & 3), i >> 2); }
    static DEVICE Scales scales(Block b, int) { return one_scale(b.half(0) * 0.0625f); }
};

struct Q4_1 : Format<1, 20, 1, 1> {
    static DEVICE u32 word(Block b, int, int i, Table) { return centre_nibbles(b.word(4, i & 3), i >> 2); }
    static DEVICE Scales scales(Block b, int) {
        return one_scale(b.half(0) * 0.0625f, fmaf(b.half(0), 8, b.half(2)));
    }
};

struct Q5_0 : Format<1, 22> {
    static DEVICE u32 word(Block b, int, int i, Table) {
        return centre_five_bits(b.moved_word(6, i & 3, 3 - (i & 4)), spread_bits(b.word(2), i));
    }
    static DEVICE Scales scales(Block b, int) { return one_scale(b.half(0) * 0.125f); }
};

struct Q5_1 : Format<1, 24, 1, 1> {
    static DEVICE u32 word(Block b, int, int i, Table) {
        return centre_five_bits(b.moved_word(8, i & 3, 3 - (i & 4)), spread_bits(b.word(0, 1), i));
    }
    static DEVICE Scales scales(Block b, int) {
        return one_scale(b.half(0) * 0.125f, fmaf(b.half(0), 16, b.half(2)));
    }
};

// The 4-bit scales times the 2-bit codes fit in a byte, so only the offsets go by halves.
struct Q2_K : Format<8, 84, 1, 2> {
    static DEVICE u32 word(Block b, int unit, int i, Table) {
        const u32 codes = b.word(16 + 32 * (unit >> 2), i) >> 2 * (unit & 3) & 0x03030303u;
        return codes * (b.pair(2 * unit) >> 8 * (i >> 2) & 15);
    }
    static DEVICE Scales scales(Block b, int unit) {
        const u32 both = b.word(80), mins = b.pair(2 * unit);
        const float d = half_to_float(both), step = -half_to_float(both >> 16);
        return {{d, d}, {step * (int)(mins >> 4 & 15), step * (int)(mins >> 12)}};
    }
};

struct Q3_K : Format<8, 110, 2> {
    static DEVICE u32 word(Block b, int unit, int i, Table) {
        const u32 low = b.moved_word(32 + 32 * (unit >> 2), i, 5 - 2 * (unit & 3));
        return mask_and_flip(low, 0x60606060u, ~b.moved_word(0, i, 7 - unit) & SIGNS);
    }
    static DEVICE Scales scales(Block b, int unit) {
        const u32 low = b.pair(96 + 2 * (unit & 3)) >> 4 * (unit >> 2) & 0x0f0f;
        const u32 both = low | (b.pair(104 + 2 * (unit & 1)) >> 2 * (unit >> 1) & 0x0303) << 4;
        const float d = b.half(108) * 0.03125f;
        return {{d * ((int)(both & 63) - 32), d * ((int)(both >> 8) - 32)}, {0, 0}};
    }
};

// The head of Q4_K and Q5_K: two halves, then eight 6-bit scales and eight 6-bit minimums.
DEVICE Scales six_bit_scales(BlockView<16> b, int unit, float centre) {
    const u32 halves = b.word(0, 0), lane = 0x40 + 0x11 * (unit & 3);
    // Byte 0 is for the scale and byte 1 for the minimum.
    const u32 first = permute_bytes(b.word(0, 1), b.word(0, 2), lane);
    const u32 nibbles = permute_bytes(b.word(0, 3), b.word(0, 3) >> 4, lane);
    const u32 both = unit < 4 ? first : (nibbles & 0x0f0f) | (first >> 2 & 0x3030);
    const float scale = half_to_float(halves) * (int)(both & 63);
    const float minimum = half_to_float(halves >> 16) * (int)(both >> 8 & 63);
    return one_scale(scale * (centre / 128), fmaf(scale, centre, -minimum));
}

struct Q4_K : Format<8, 144, 1, 1> {
    static DEVICE u32 word(Block b, int unit, int i, Table) {
        return centre_nibbles(b.word(16 + 32 * (unit >> 1), i), unit & 1);
    }
    static DEVICE Scales scales(Block b, int unit) { return six_bit_scales(b, unit, 8); }
};

struct Q5_K : Format<8, 176, 1, 1> {
    static DEVICE u32 word(Block b, int unit, int i, Table) {
        return centre_five_bits(b.moved_word(48 + 32 * (unit >> 1), i, 3 - 4 * (unit & 1)), b.word(16, i) * (128 >> unit));
    }
    static DEVICE Scales scales(Block b, int unit) { return six_bit_scales(b, unit, 16); }
};

struct Q6_K : Format<8, 210, 2> {
    static constexpr int TWIN = 2;
    static DEVICE u32 word(Block b, int unit, int i, Table) {
        const u32 low = b.moved_word(64 * (unit >> 2) + 32 * (unit & 1), i, 2 - 2 * (unit & 2));
        const u32 high = b.moved_word(128 + 32 * (unit >> 2), i, 6 - 2 * (unit & 3));
        return mask_and_flip(low, 0x3c3c3c3cu, mask_and_flip(high, 0xc0c0c0c0u, SIGNS));
    }
    static DEVICE Scales scales(Block b, int unit) {
        const u32 both = b.pair(192 + 2 * unit);
        const float d = b.half(208) * 0.25f;
        return {{d * (int)(i8)both, d * (int)(i8)(both >> 8)}, {0, 0}};
    }
};

#include "codebook_formats.cuh"
