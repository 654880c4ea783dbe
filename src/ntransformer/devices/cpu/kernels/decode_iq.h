// Decoders of the IQ types whose blocks hold 256 weights. See blocks.h and grids.h.
#pragma once

#include "blocks.h"
#include "decode_small.h"
#include "grids.h"

enum { SIGN_BITS = 0x11111111 };

// Seven bits, each moved to the sign of its weight's nibble. The copies that the product makes lie
// seven bits apart, so they never carry into each other.
INLINE vu spread_signs(vu bits) { return (bits & 127) * 0x00204081 & SIGN_BITS; }

INLINE vu eight_signs(vu bits) { return spread_signs(bits) | (bits & 128) << 21; }

// The eighth sign makes their number even. The product counts them in its top nibble.
INLINE vu even_signs(vu bits) {
    vu signs = spread_signs(bits);
    return signs | (signs * SIGN_BITS & 1 << 28);
}

// A piece from two signed entries of eight weights.
INLINE void put_entries(Sink *sink, int piece, const Grid *grid, const vu entries[2]) {
    PUT_CODES(sink, piece, look_up(grid->codes, field(entries[i / 2], i % 2 * 4, 4, 0)));
}

// put_entries for the 32 weights of `group`, of an expression in `e`, the entry within the group.
#define PUT_GROUP(sink, group, grid, expression)                                               \
    UNROLL for (int half_ = 0; half_ < 2; half_++) {                                           \
        vu entries_[2];                                                                        \
        UNROLL for (int e = 2 * half_; e < 2 * half_ + 2; e++) entries_[e % 2] = (expression); \
        put_entries(sink, 2 * (group) + half_, grid, entries_);                                \
    }

INLINE vu odd_bytes(vu bytes) { return 2 * bytes + 0x01010101; }

// Four scales 2n + 1 from the nibbles of bytes `byte` and the next.
INLINE void put_nibble_scales(Sink *sink, int first, vu word, int byte) {
    vu doubled = pick_bytes(word, byte, byte, byte + 1, byte + 1);
    put_scales(sink, first, odd_bytes((doubled & 0x000f000f) | (doubled >> 4 & 0x0f000f00)));
}

// Two scales 2n + 1 from the top nibbles of two words.
INLINE void put_top_scales(Sink *sink, int first, vu a, vu b) {
    put_scale_pair(sink, first, (a >> 27 | (b >> 27) << 16) | 0x10001);
}

// F16 d; for each 32 weights, four index bytes and a word of 4 x 7 signs and a scale.
INLINE void decode_iq2_xxs(Sink *sink) {
    const Grid *grid = &grids.iq2_xxs;
    put_d(sink, fetch_half(sink, 0) * 0.125f);
    ROLLED for (int part = 0; part < 4; part++) {
        vu w[4];
        fetch(sink, 2 + 16 * part, w);
        put_top_scales(sink, 2 * part, w[1], w[3]);
        UNROLL for (int g = 0; g < 2; g++)
            PUT_GROUP(sink, 2 * part + g, grid,
                      gather(grid->entries, byte_of(w[2 * g], e)) |
                          even_signs(w[2 * g + 1] >> 7 * e));
    }
}

// F16 d; for each 8 weights, a 9-bit index and 7 signs; 16 scale nibbles.
INLINE void decode_iq2_xs(Sink *sink) {
    const Grid *grid = &grids.iq2_xs;
    vu w[4];
    put_d(sink, fetch_half(sink, 0) * 0.125f);
    fetch(sink, 66, w);
    UNROLL for (int i = 0; i < 4; i++) put_nibble_scales(sink, 4 * i, w[i / 2], i % 2 * 2);
    ROLLED for (int part = 0; part < 4; part++) {
        fetch(sink, 2 + 16 * part, w);
        UNROLL for (int g = 0; g < 2; g++)
            PUT_GROUP(sink, 2 * part + g, grid,
                      gather(grid->entries, w[2 * g + e / 2] >> e % 2 * 16 & 511) |
                          even_signs(w[2 * g + e / 2] >> (e % 2 * 16 + 9)));
    }
}

// F16 d; 32 index bytes; 32 sign bytes; 32 high bit pairs of the indices; 16 scale nibbles.
INLINE void decode_iq2_s(Sink *sink) {
    const Grid *grid = &grids.iq2_s;
    vu tail[4], low[4], signs[4];
    put_d(sink, fetch_half(sink, 0) * 0.125f);
    fetch(sink, 66, tail);
    UNROLL for (int i = 0; i < 4; i++) put_nibble_scales(sink, 4 * i, tail[2 + i / 2], i % 2 * 2);
    ROLLED for (int part = 0; part < 2; part++) {
        fetch(sink, 2 + 16 * part, low);
        fetch(sink, 34 + 16 * part, signs);
        ROLLED for (int g = 0; g < 4; g++) {
            vu high = tail[part] >> 8 * g;
            PUT_GROUP(sink, 4 * part + g, grid,
                      gather(grid->entries, byte_of(low[g], e) | (high << (8 - 2 * e) & 0x300)) |
                          eight_signs(signs[g] >> 8 * e));
        }
    }
}

INLINE vu gather_two(const Grid *grid, vu first, vu second) {
    return gather(grid->entries, first) | gather(grid->entries, second) << 4;
}

// F16 d; 64 index bytes, each for 4 weights; for each 32 weights, a word as in IQ2_XXS.
INLINE void decode_iq3_xxs(Sink *sink) {
    const Grid *grid = &grids.iq3_xxs;
    vu signs[8], w[4];
    put_d(sink, fetch_half(sink, 0) * 0.25f);
    fetch(sink, 66, signs);
    fetch(sink, 82, signs + 4);
    ROLLED for (int part = 0; part < 4; part++) {
        fetch(sink, 2 + 16 * part, w);
        put_top_scales(sink, 2 * part, signs[2 * part], signs[2 * part + 1]);
        UNROLL for (int g = 0; g < 2; g++)
            PUT_GROUP(sink, 2 * part + g, grid,
                      gather_two(grid, byte_of(w[2 * g + e / 2], e % 2 * 2),
                                 byte_of(w[2 * g + e / 2], e % 2 * 2 + 1)) |
                          even_signs(signs[2 * part + g] >> 7 * e));
    }
}

INLINE vu nine_bit_index(const vu low[2], vu high, int index) {
    return byte_of(low[index / 4], index % 4) | (high << (8 - index) & 256);
}

// F16 d; 64 index bytes; their 64 high bits; 32 sign bytes; 8 scale nibbles.
INLINE void decode_iq3_s(Sink *sink) {
    const Grid *grid = &grids.iq3_s;
    vu tail[12], w[4];
    put_d(sink, fetch_half(sink, 0));
    UNROLL for (int i = 0; i < 3; i++) fetch(sink, 66 + 16 * i, tail + 4 * i);
    UNROLL for (int i = 0; i < 2; i++) put_nibble_scales(sink, 4 * i, tail[10], 2 * i);
    ROLLED for (int part = 0; part < 4; part++) {
        fetch(sink, 2 + 16 * part, w);
        UNROLL for (int g = 0; g < 2; g++) {
            vu high = tail[part / 2] >> (part % 2 * 16 + 8 * g);
            PUT_GROUP(sink, 2 * part + g, grid,
                      gather_two(grid, nine_bit_index(w + 2 * g, high, 2 * e),
                                 nine_bit_index(w + 2 * g, high, 2 * e + 1)) |
                          eight_signs(tail[2 + 2 * part + g] >> 8 * e));
        }
    }
}

// The sign of all eight weights of an entry, from one bit.
INLINE vu common_sign(vu word, int bit) { return (vu)((vi)(word << (31 - bit)) >> 31) & SIGN_BITS; }

// F16 d; 32 index bytes; for each 32 weights, 16 bits: 4 x 3 high index bits, a scale and a sign.
INLINE void decode_iq1_s(Sink *sink) {
    const Grid *grid = &grids.iq1;
    vu low[8], tail[4];
    put_d(sink, fetch_half(sink, 0) * 0.125f);
    fetch(sink, 2, low);
    fetch(sink, 18, low + 4);
    fetch(sink, 34, tail);
    ROLLED for (int part = 0; part < 4; part++) {
        put_scale_pair(sink, 2 * part, (tail[part] >> 11 & 0xe000e) | 0x10001);
        UNROLL for (int g = 0; g < 2; g++) {
            vu high = tail[part] >> 16 * g;
            PUT_GROUP(
                sink, 2 * part + g, grid,
                gather(grid->entries, byte_of(low[2 * part + g], e) | (high >> 3 * e & 7) << 8) |
                    common_sign(high, 15));
        }
    }
}

// 32 index bytes; for each a nibble of 3 high bits and a sign; 4 x 16 bits, each with four 3-bit
// scales below a nibble of the F16 d.
INLINE void decode_iq1_m(Sink *sink) {
    const Grid *grid = &grids.iq1;
    vu low[8], nibbles[4], tail[4], d = {0};
    fetch(sink, 0, low);
    fetch(sink, 16, low + 4);
    fetch(sink, 32, nibbles);
    fetch(sink, 48, tail);
    ROLLED for (int part = 0; part < 4; part++) {
        vu scales = tail[part / 2] >> part % 2 * 16;
        d |= (scales >> 12 & 15) << 4 * part;
        UNROLL for (int g = 0; g < 2; g++) {
            vu pair = scales >> 6 * g, high = nibbles[part] >> 16 * g;
            put_scale_pair(sink, 4 * part + 2 * g, (pair & 7) << 1 | (pair & 56) << 14 | 0x10001);
            PUT_GROUP(
                sink, 2 * part + g, grid,
                gather(grid->entries, byte_of(low[2 * part + g], e) | (high >> 4 * e & 7) << 8) |
                    common_sign(high, 4 * e + 3));
        }
    }
    put_d(sink, from_halves(d) * 0.125f);
}

// F16 d; eight 6-bit scales, as 16 bits of high pairs and 32 of nibbles; 8 x IQ4_NL's nibbles.
INLINE void decode_iq4_xs(Sink *sink) {
    vu head[4];
    fetch(sink, 0, head);
    put_d(sink, from_halves(head[0]));
    ROLLED for (int part = 0; part < 4; part++) {
        vu low = head[1] >> 8 * part, high = head[0] >> (16 + 4 * part);
        vu pair = (low & 15) | (high & 3) << 4 | (low & 240) << 12 | (high & 12) << 18;
        put_scale_pair(sink, 2 * part, (vu)((vi16)pair - 32));
        UNROLL for (int g = 0; g < 2; g++)
            put_table_nibbles(sink, 8 + 32 * part + 16 * g, 4 * part + 2 * g, grids.iq4);
    }
}
