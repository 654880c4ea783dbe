// simd.h's primitives for any little-endian processor. The compiler maps them to SSE2 or NEON.
#pragma once

#define NARROW_RUNS 1

typedef uint16_t PackedHalves __attribute__((vector_size(2 * LANES)));

INLINE vf fmadd(vf a, vf b, vf c) { return a * b + c; }

// Adding 1.5 * 2^23 leaves the rounded integer in the low bits. Holds for |v| < 2^22.
INLINE vi nearest(vf v) { return (vi)((vu)(v + 0x1.8p23f) - 0x4b400000); }

INLINE vf from_halves(vu v) {
    vi magnitude = (vi)(v & 0x7fff);
    vi bias = (112 << 23) + ((magnitude >= 0x7c00) & (112 << 23));
    vf normal = (vf)((magnitude << 13) + bias), subnormal = to_float(magnitude) * 0x1p-24f;
    return (vf)((vu)choose(magnitude < 0x400, subnormal, normal) | (v & 0x8000) << 16);
}

INLINE vu load_shorts(const void *at) {
    PackedHalves packed;
    memcpy(&packed, at, sizeof packed);
    return __builtin_convertvector(packed, vu);
}

INLINE vf load_halves(const void *at) { return from_halves(load_shorts(at)); }
INLINE vf splat_half(const void *at) { return from_halves(splat(*(const uint16_t *)at)); }
INLINE vf load_bfloats(const void *at) { return (vf)(load_shorts(at) << 16); }

INLINE vf load_bytes(const void *at) {
    const int8_t *bytes = at;
    return to_float((vi){bytes[0], bytes[1], bytes[2], bytes[3]});
}

INLINE void store_halves(void *at, vf v) {
    vu magnitude = (vu)v & 0x7fffffff;
    vu normal = (magnitude - (112 << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
    vu bits =
        (vu)choose((vf)magnitude < 0x1p-14f, (vf)nearest((vf)magnitude * 0x1p24f), (vf)normal);
    bits = (vu)choose((vf)magnitude >= 65520.0f, (vf)splat(0x7c00), (vf)bits);
    bits = (vu)choose(v != v, (vf)splat(0x7e00), (vf)bits);
    PackedHalves packed = __builtin_convertvector(bits | ((vu)v >> 16 & 0x8000), PackedHalves);
    memcpy(at, &packed, sizeof packed);
}

#if defined(__clang__)
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (vu){__VA_ARGS__})
#endif

INLINE void load_rows(const uint8_t *const *rows, size_t at, vu out[4]) {
    vu in[4];
    UNROLL for (int i = 0; i < 4; i++) in[i] = (vu)load(rows[i] + at);
    vu a = SHUFFLE(in[0], in[1], 0, 4, 1, 5), b = SHUFFLE(in[2], in[3], 0, 4, 1, 5);
    vu c = SHUFFLE(in[0], in[1], 2, 6, 3, 7), d = SHUFFLE(in[2], in[3], 2, 6, 3, 7);
    out[0] = SHUFFLE(a, b, 0, 1, 4, 5);
    out[1] = SHUFFLE(a, b, 2, 3, 6, 7);
    out[2] = SHUFFLE(c, d, 0, 1, 4, 5);
    out[3] = SHUFFLE(c, d, 2, 3, 6, 7);
}

INLINE vf load_row_halves(const uint8_t *const *rows, size_t at) {
    vu words[4];
    load_rows(rows, at, words);
    return from_halves(words[0]);
}

INLINE vu move_byte(vu v, uint32_t from, int to) {
    return from == NONE ? (vu){0} : (v >> 8 * (from & 3) & 0xff) << 8 * to;
}

INLINE vu pick_bytes(vu v, uint32_t a, uint32_t b, uint32_t c, uint32_t d) {
    return move_byte(v, a, 0) | move_byte(v, b, 1) | move_byte(v, c, 2) | move_byte(v, d, 3);
}

#if defined(__aarch64__) && !defined(__clang__)
INLINE vu look_up(const void *table, vu v) {
    return (vu)__builtin_shuffle((vu8)load(table), (vu8)v);
}
#else
static __attribute__((noinline, unused)) vu look_up(const void *table, vu v) {
    vu8 bytes = (vu8)v;
    UNROLL for (int i = 0; i < 16; i++) bytes[i] = ((const uint8_t *)table)[bytes[i]];
    return (vu)bytes;
}
#endif

INLINE vu gather(const uint32_t *table, vu v) {
    return (vu){table[v[0]], table[v[1]], table[v[2]], table[v[3]]};
}

INLINE vu held(vu v) { return v; }

INLINE vi dot_pairs(vu a, vu b) {
    return ((vi)(a << 16) >> 16) * ((vi)(b << 16) >> 16) + ((vi)a >> 16) * ((vi)b >> 16);
}

INLINE vi add_pairs(vi sum, vu a, vu b) { return sum + dot_pairs(a, b); }

INLINE vu dot_start(vu w, vu x) {
    vi16 even = (vi16)((vu16)w & 0xff) * ((vi16)((vu16)x << 8) >> 8);
    return (vu)(even + (vi16)((vu16)w >> 8) * ((vi16)x >> 8));
}

INLINE vu dot_add(vu run, vu w, vu x) { return (vu)((vu16)run + (vu16)dot_start(w, x)); }

INLINE vu dot_signed(vu w, vu x) {
    vi16 even = ((vi16)((vu16)w << 8) >> 8) * ((vi16)((vu16)x << 8) >> 8);
    return (vu)(even + ((vi16)w >> 8) * ((vi16)x >> 8));
}

INLINE vi dot_total(vu run, vu factor) { return dot_pairs(run, factor); }
