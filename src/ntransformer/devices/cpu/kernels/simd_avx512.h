// simd.h's primitives for AVX-512 with BW, DQ, VL and VNNI.
#pragma once

#include <immintrin.h>

#define NARROW_RUNS 0

INLINE __m128i load_16_bytes(const void *at) { return _mm_loadu_si128((const __m128i *)at); }
INLINE __m256i load_32_bytes(const void *at) { return _mm256_loadu_si256((const __m256i *)at); }

INLINE vf fmadd(vf a, vf b, vf c) { return _mm512_fmadd_ps(a, b, c); }
INLINE vi nearest(vf v) { return (vi)_mm512_cvtps_epi32(v); }
INLINE vf load_halves(const void *at) { return _mm512_cvtph_ps(load_32_bytes(at)); }
INLINE vf load_bytes(const void *at) {
    return to_float((vi)_mm512_cvtepi8_epi32(load_16_bytes(at)));
}
INLINE vf from_halves(vu v) { return _mm512_cvtph_ps(_mm512_cvtepi32_epi16((__m512i)v)); }

INLINE vf splat_half(const void *at) {
    return _mm512_cvtph_ps(_mm256_set1_epi16(*(const int16_t *)at));
}

INLINE vf load_bfloats(const void *at) {
    return (vf)((vu)_mm512_cvtepu16_epi32(load_32_bytes(at)) << 16);
}

INLINE void store_halves(void *at, vf v) {
    _mm256_storeu_si256((__m256i *)at, _mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
}

INLINE void load_rows(const uint8_t *const *rows, size_t at, vu out[4]) {
    __m512i in[4];
    UNROLL for (int i = 0; i < 4; i++) {
        in[i] = _mm512_castsi128_si512(load_16_bytes(rows[i] + at));
        in[i] = _mm512_inserti32x4(in[i], load_16_bytes(rows[i + 4] + at), 1);
        in[i] = _mm512_inserti32x4(in[i], load_16_bytes(rows[i + 8] + at), 2);
        in[i] = _mm512_inserti32x4(in[i], load_16_bytes(rows[i + 12] + at), 3);
    }
    __m512i a = _mm512_unpacklo_epi32(in[0], in[1]), b = _mm512_unpacklo_epi32(in[2], in[3]);
    __m512i c = _mm512_unpackhi_epi32(in[0], in[1]), d = _mm512_unpackhi_epi32(in[2], in[3]);
    out[0] = (vu)_mm512_unpacklo_epi64(a, b);
    out[1] = (vu)_mm512_unpackhi_epi64(a, b);
    out[2] = (vu)_mm512_unpacklo_epi64(c, d);
    out[3] = (vu)_mm512_unpackhi_epi64(c, d);
}

INLINE vf load_row_halves(const uint8_t *const *rows, size_t at) {
    vu words[4];
    load_rows(rows, at, words);
    return from_halves(words[0]);
}

INLINE vu pick_bytes(vu v, uint32_t a, uint32_t b, uint32_t c, uint32_t d) {
    vu starts = {0, 4, 8, 12, 0, 4, 8, 12, 0, 4, 8, 12, 0, 4, 8, 12};
    vu order = starts * 0x01010101 + (a | b << 8 | c << 16 | d << 24);
    return (vu)_mm512_shuffle_epi8((__m512i)v, (__m512i)order);
}

INLINE vu look_up(const void *table, vu v) {
    return (vu)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(load_16_bytes(table)), (__m512i)v);
}

INLINE vu gather(const uint32_t *table, vu v) {
    return (vu)_mm512_i32gather_epi32((__m512i)v, table, 4);
}

INLINE vu held(vu v) { return v; }

INLINE vi dot_pairs(vu a, vu b) { return (vi)_mm512_madd_epi16((__m512i)a, (__m512i)b); }

INLINE vi add_pairs(vi sum, vu a, vu b) {
    return (vi)_mm512_dpwssd_epi32((__m512i)sum, (__m512i)a, (__m512i)b);
}

INLINE vu dot_add(vu run, vu w, vu x) {
    return (vu)_mm512_dpbusd_epi32((__m512i)run, (__m512i)w, (__m512i)x);
}

INLINE vu dot_start(vu w, vu x) { return dot_add((vu){0}, w, x); }
INLINE vi dot_total(vu run, vu factor) { return (vi)(run * factor); }
