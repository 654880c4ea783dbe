// Decoders of the K types, whose blocks hold 256 weights. See blocks.h.
#pragma once

#include "blocks.h"

INLINE void put_d_and_dmin(Sink *sink, vu halves) {
    put_d(sink, from_halves(halves));
    put_dmin(sink, from_halves(halves >> 16));
}

INLINE vu minus_32(vu bytes) { return (vu)((vu8)bytes - 32); }

// 16 bytes of scale and min nibbles; 2 x 32 bytes, each with four 2-bit planes of 32 weights;
// F16 d and dmin.
INLINE void decode_q2_k(Sink *sink) {
    vu both[4], q[4];
    fetch(sink, 0, both);
    UNROLL for (int i = 0; i < 4; i++) {
        put_scales(sink, 4 * i, field(both[i], 0, 4, 0));
        put_mins(sink, 4 * i, field(both[i], 4, 4, 0));
    }
    UNROLL for (int part = 0; part < 4; part++) {
        fetch(sink, 16 + 16 * part, q);
        UNROLL for (int plane = 0; plane < 4; plane++)
            PUT_CODES(sink, part / 2 * 8 + 2 * plane + part % 2, field(q[i], 2 * plane, 2, 0));
    }
    put_d_and_dmin(sink, fetch_word(sink, 80));
}

// 32 bytes with eight planes of high bits; low bits as in Q2_K; sixteen 6-bit scales, as 8 bytes
// of nibbles and 4 of bit pairs; F16 d.
INLINE void decode_q3_k(Sink *sink) {
    vu tail[4], high[4], q[4];
    fetch(sink, 96, tail);
    UNROLL for (int i = 0; i < 4; i++)
        put_scales(sink, 4 * i,
                   minus_32(field(tail[i % 2], i / 2 * 4, 4, 0) | field(tail[2], 2 * i, 2, 4)));
    put_d(sink, from_halves(tail[3]));
    UNROLL for (int half = 0; half < 2; half++) {
        fetch(sink, 16 * half, high);
        UNROLL for (int part = 0; part < 2; part++) {
            fetch(sink, 32 + 32 * part + 16 * half, q);
            UNROLL for (int plane = 0; plane < 4; plane++)
                PUT_CODES(sink, 8 * part + 2 * plane + half,
                          field(q[i], 2 * plane, 2, 0) | field(high[i], 4 * part + plane, 1, 2));
        }
    }
}

// F16 d and dmin, then eight 6-bit scales and mins. The first four of each have a byte; the last
// four share nibbles, and keep their top bits above the first four.
INLINE void put_head_of_q4_k(Sink *sink) {
    vu head[4];
    fetch(sink, 0, head);
    put_d_and_dmin(sink, head[0]);
    put_scales(sink, 0, field(head[1], 0, 6, 0));
    put_scales(sink, 4, field(head[3], 0, 4, 0) | field(head[1], 6, 2, 4));
    put_mins(sink, 0, field(head[2], 0, 6, 0));
    put_mins(sink, 4, field(head[3], 4, 4, 0) | field(head[2], 6, 2, 4));
}

// The head; 4 x 32 bytes, each with two 4-bit planes of 32 weights.
INLINE void decode_q4_k(Sink *sink) {
    put_head_of_q4_k(sink);
    UNROLL for (int part = 0; part < 8; part++) {
        vu q[4];
        fetch(sink, 16 + 16 * part, q);
        UNROLL for (int plane = 0; plane < 2; plane++)
            PUT_CODES(sink, part / 2 * 4 + 2 * plane + part % 2, field(q[i], 4 * plane, 4, 0));
    }
}

// The head; 32 bytes with eight planes of high bits; low bits as in Q4_K.
INLINE void decode_q5_k(Sink *sink) {
    put_head_of_q4_k(sink);
    vu high[2][4], q[4];
    UNROLL for (int half = 0; half < 2; half++) fetch(sink, 16 + 16 * half, high[half]);
    UNROLL for (int part = 0; part < 4; part++) {
        UNROLL for (int half = 0; half < 2; half++) {
            fetch(sink, 48 + 32 * part + 16 * half, q);
            UNROLL for (int plane = 0; plane < 2; plane++)
                PUT_CODES(sink, 4 * part + 2 * plane + half,
                          field(q[i], 4 * plane, 4, 0) |
                              field(high[half][i], 2 * part + plane, 1, 4));
        }
    }
}

// 2 x 64 bytes, each with two 4-bit planes of 64 weights; 2 x 32 bytes, each with four planes of
// high bit pairs; 16 signed scales; F16 d.
INLINE void decode_q6_k(Sink *sink) {
    vu scales[4], high[4], q[4];
    fetch(sink, 192, scales);
    UNROLL for (int i = 0; i < 4; i++) put_scales(sink, 4 * i, scales[i]);
    UNROLL for (int quarter = 0; quarter < 4; quarter++) {
        int part = quarter / 2, half = quarter % 2;
        fetch(sink, 128 + 16 * quarter, high);
        UNROLL for (int side = 0; side < 2; side++) {
            fetch(sink, 64 * part + 32 * side + 16 * half, q);
            UNROLL for (int plane = 0; plane < 2; plane++)
                PUT_CODES(sink, 8 * part + 4 * plane + 2 * side + half,
                          field(q[i], 4 * plane, 4, 0) |
                              field(high[i], 4 * plane + 2 * side, 2, 4));
        }
    }
    put_d(sink, fetch_half(sink, 208));
}
