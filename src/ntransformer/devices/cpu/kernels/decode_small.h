// Decoders of the types whose blocks hold fewer weights than a slab. See blocks.h.
#pragma once

#include "blocks.h"
#include "grids.h"

// 16 bytes: weights 0-15 in the low nibbles, and 16-31 in the high ones.
INLINE void put_nibbles(Sink *sink, int at) {
    vu q[4];
    fetch(sink, at, q);
    UNROLL for (int half = 0; half < 2; half++) PUT_CODES(sink, half, field(q[i], 4 * half, 4, 0));
}

// The same, as indices into 16 codes.
INLINE void put_table_nibbles(Sink *sink, int at, int piece, const uint8_t *table) {
    vu q[4];
    fetch(sink, at, q);
    UNROLL for (int half = 0; half < 2; half++)
        PUT_CODES(sink, piece + half, look_up(table, field(q[i], 4 * half, 4, 0)));
}

// 16 in byte j if bit 4 * word + j of `bits` is set.
INLINE vu fifth_bits(vu bits, int word) {
    vu mask = splat(0x08040201u << word % 2 * 4);
    vu spread = pick_bytes(bits, word / 2, word / 2, word / 2, word / 2);
    return (vu)((vu8)(spread & mask) == (vu8)mask) & 0x10101010;
}

// The same nibbles, below bit j of `high` for weight j.
INLINE void put_five_bits(Sink *sink, int at, vu high) {
    vu q[4];
    fetch(sink, at, q);
    UNROLL for (int half = 0; half < 2; half++)
        PUT_CODES(sink, half, field(q[i], 4 * half, 4, 0) | fifth_bits(high, 4 * half + i));
}

INLINE void put_d_and_min(Sink *sink, vu halves) {
    put_d(sink, from_halves(halves));
    put_dmin(sink, -from_halves(halves >> 16));
}

// F16 d, nibbles.
INLINE void decode_q4_0(Sink *sink) {
    put_d(sink, fetch_half(sink, 0));
    put_nibbles(sink, 2);
}

// F16 d, F16 min, nibbles.
INLINE void decode_q4_1(Sink *sink) {
    put_d_and_min(sink, fetch_word(sink, 0));
    put_nibbles(sink, 4);
}

// F16 d, 32 high bits, nibbles.
INLINE void decode_q5_0(Sink *sink) {
    vu head[4];
    fetch(sink, 0, head);
    put_d(sink, from_halves(head[0]));
    put_five_bits(sink, 6, head[0] >> 16 | head[1] << 16);
}

// F16 d, F16 min, 32 high bits, nibbles.
INLINE void decode_q5_1(Sink *sink) {
    vu head[4];
    fetch(sink, 0, head);
    put_d_and_min(sink, head[0]);
    put_five_bits(sink, 8, head[1]);
}

// F16 d, 32 signed bytes.
INLINE void decode_q8_0(Sink *sink) {
    put_d(sink, fetch_half(sink, 0));
    UNROLL for (int half = 0; half < 2; half++) {
        vu q[4];
        fetch(sink, 2 + 16 * half, q);
        PUT_CODES(sink, half, q[i] ^ 0x80808080);
    }
}

// F16 d, nibbles that index a fixed table.
INLINE void decode_iq4_nl(Sink *sink) {
    put_d(sink, fetch_half(sink, 0));
    put_table_nibbles(sink, 2, 0, grids.iq4);
}

// An exponent byte, then E2M1 nibbles. The table holds them doubled, so d is 2^(exponent - 128).
INLINE void decode_mxfp4(Sink *sink) {
    vu exponent = fetch_word(sink, 0) & 0xff;
    vu subnormal = ((exponent & 1) + 1) << 21;
    put_d(sink, choose((vi)exponent < 2, (vf)subnormal, (vf)((exponent - 1) << 23)));
    put_table_nibbles(sink, 1, 0, grids.mxfp4);
}

// F16 d, then 128 bits, the lowest first: 1 is d, and 0 is -d.
INLINE void decode_q1_0(Sink *sink) {
    vu q[4];
    put_d(sink, fetch_half(sink, 0));
    fetch(sink, 2, q);
    UNROLL for (int piece = 0; piece < 8; piece++)
        PUT_CODES(sink, piece, field(q[piece / 2], piece % 2 * 4 + i, 1, 1));
}

// F16 d, then 64 codes of two bits, the lowest first.
INLINE void decode_q2_0(Sink *sink) {
    vu q[4];
    put_d(sink, fetch_half(sink, 0));
    fetch(sink, 2, q);
    UNROLL for (int piece = 0; piece < 4; piece++)
        PUT_CODES(sink, piece, field(q[piece], 2 * i, 2, 0));
}

// Four unsigned E4M3 scales, then 8 bytes for each group: weights 0-7 in the low nibbles.
INLINE void decode_nvfp4(Sink *sink) {
    vu scales = fetch_word(sink, 0);
    scales &= ~(vu)((vu8)scales == 0x7f) & 0x7f7f7f7f; // Its NaN counts as zero.
    UNROLL for (int pair = 0; pair < 2; pair++) {
        vu q[4];
        fetch(sink, 4 + 16 * pair, q);
        UNROLL for (int side = 0; side < 2; side++) {
            int group = 2 * pair + side;
            // As an F16 its bits mean 256 times less, and the table's values are doubled.
            sink->panel->d[4 * sink->block + group] = from_halves(byte_of(scales, group) << 7) * 128;
            PUT_CODES(sink, group, look_up(grids.mxfp4, field(q[2 * side + i % 2], i / 2 * 4, 4, 0)));
        }
    }
}
