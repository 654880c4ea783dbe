// simd.h's primitives for AVX2 with FMA and F16C, with or without AVX-VNNI.
#pragma once

#include <immintrin.h>

INLINE __m128i load_16_bytes(const void *at) { return _mm_loadu_si128((const __m128i *)at); }

INLINE vf fmadd(vf a, vf b, vf c) { return _mm256_fmadd_ps(a, b, c); }
INLINE vi nearest(vf v) { return (vi)_mm256_cvtps_epi32(v); }
INLINE vf load_halves(const void *at) { return _mm256_cvtph_ps(load_16_bytes(at)); }

INLINE vf splat_half(const void *at) {
    return _mm256_cvtph_ps(_mm_set1_epi16(*(const int16_t *)at));
}

INLINE vf load_bfloats(const void *at) {
    return (vf)((vu)_mm256_cvtepu16_epi32(load_16_bytes(at)) << 16);
}

INLINE vf load_bytes(const void *at) {
    return to_float((vi)_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i *)at)));
}

INLINE void store_halves(void *at, vf v) {
    _mm_storeu_si128((__m128i *)at, _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
}

INLINE vf from_halves(vu v) {
    __m256i packed = _mm256_shuffle_epi8((__m256i)v, _mm256_set1_epi64x(0x0d0c090805040100));
    return _mm256_cvtph_ps(_mm256_castsi256_si128(_mm256_permute4x64_epi64(packed, 0x08)));
}

INLINE void load_rows(const uint8_t *const *rows, size_t at, vu out[4]) {
    __m256i in[4];
    UNROLL for (int i = 0; i < 4; i++)
        in[i] = _mm256_inserti128_si256(_mm256_castsi128_si256(load_16_bytes(rows[i] + at)),
                                        load_16_bytes(rows[i + 4] + at), 1);
    __m256i a = _mm256_unpacklo_epi32(in[0], in[1]), b = _mm256_unpacklo_epi32(in[2], in[3]);
    __m256i c = _mm256_unpackhi_epi32(in[0], in[1]), d = _mm256_unpackhi_epi32(in[2], in[3]);
    out[0] = (vu)_mm256_unpacklo_epi64(a, b);
    out[1] = (vu)_mm256_unpackhi_epi64(a, b);
    out[2] = (vu)_mm256_unpacklo_epi64(c, d);
    out[3] = (vu)_mm256_unpackhi_epi64(c, d);
}

INLINE vf load_row_halves(const uint8_t *const *rows, size_t at) {
    typedef int16_t Halves __attribute__((vector_size(16)));
    Halves halves = (Halves)load_16_bytes(rows[0] + at);
    UNROLL for (int i = 1; i < LANES; i++) {
        int16_t half;
        memcpy(&half, rows[i] + at, sizeof half);
        halves[i] = half;
    }
    return _mm256_cvtph_ps((__m128i)halves);
}

INLINE vu pick_bytes(vu v, uint32_t a, uint32_t b, uint32_t c, uint32_t d) {
    vu order = (vu){0, 4, 8, 12, 0, 4, 8, 12} * 0x01010101 + (a | b << 8 | c << 16 | d << 24);
    return (vu)_mm256_shuffle_epi8((__m256i)v, (__m256i)order);
}

INLINE vu look_up(const void *table, vu v) {
    return (vu)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load_16_bytes(table)), (__m256i)v);
}

INLINE vu gather(const uint32_t *table, vu v) {
    return (vu)_mm256_i32gather_epi32((const int *)table, (__m256i)v, 4);
}

INLINE vu held(vu v) {
    __asm__("" : "+x"(v));
    return v;
}

INLINE vi dot_pairs(vu a, vu b) { return (vi)_mm256_madd_epi16((__m256i)a, (__m256i)b); }

// The sums are in assembly. Given intrinsics, GCC regroups them until they spill, or else copies
// each to another register after every step.
#if defined(ISA_avx_vnni)
#define NARROW_RUNS 0

INLINE vi add_pairs(vi sum, vu a, vu b) {
    __asm__("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sum) : "x"(a), "xm"(b));
    return sum;
}

INLINE vu dot_add(vu run, vu w, vu x) {
    __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(run) : "x"(w), "x"(x));
    return run;
}

INLINE vu dot_start(vu w, vu x) { return dot_add((vu){0}, w, x); }
INLINE vi dot_total(vu run, vu factor) { return (vi)(run * factor); }
#else
#define NARROW_RUNS 1

INLINE vi add_pairs(vi sum, vu a, vu b) { return sum + dot_pairs(a, b); }

INLINE vu dot_start(vu w, vu x) {
    vu run;
    __asm__("vpmaddubsw %2, %1, %0" : "=x"(run) : "x"(w), "x"(x));
    return run;
}

INLINE vu dot_add(vu run, vu w, vu x) {
    __asm__("vpaddw %2, %1, %0" : "=x"(run) : "x"(run), "x"(dot_start(w, x)));
    return run;
}

INLINE vu dot_signed(vu w, vu x) {
    return dot_start((vu)_mm256_abs_epi8((__m256i)w), (vu)_mm256_sign_epi8((__m256i)x, (__m256i)w));
}

INLINE vi dot_total(vu run, vu factor) { return dot_pairs(run, factor); }
#endif
