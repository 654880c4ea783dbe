// Vectors of LANES 32-bit lanes. Every kernel is written once against this header and compiled
// once for each instruction set. Arithmetic uses the compiler's vector operators; what they cannot
// say comes from simd_<isa>.h:
//
//   fmadd(a, b, c)             a * b + c, fused where the instruction set can
//   nearest(v)                 to the nearest integer, ties to even
//   from_halves(v)             the F16 in each lane's low 16 bits
//   splat_half(at)             one F16, in every lane
//   load_halves, load_bfloats, load_bytes      LANES packed values, as floats
//   load_rows(rows, at, out)   16 bytes of each of LANES rows: word i of row r is lane r of out[i]
//   load_row_halves(rows, at)  one F16 of each of LANES rows, as floats
//   pick_bytes(v, a, b, c, d)  each lane's bytes in a new order; NONE gives 0
//   look_up(table, v)          each byte of v, below 16, replaced from a table of 16 bytes
//   gather(table, v)           each lane replaced from a table of words
//   held(v)                    v, from a register: few as they are, the compiler would reload it
//   dot_pairs(a, b)            each lane's two signed 16-bit products, summed
//   add_pairs(sum, a, b)       sum + dot_pairs(a, b)
//   dot_add(run, w, x)         adds each lane's four products of unsigned w and signed x to a run
//   dot_start(w, x)            a run of one such step
//   dot_signed(w, x)           the same for signed w; only if NARROW_RUNS
//   dot_total(run, factor)     a run's sum times a factor, which is laid out like the run
//
// A run holds two 16-bit sums in each lane if NARROW_RUNS, and else one 32-bit sum. The sums wrap
// around, so only their final values need to fit.
#pragma once

#include <string.h>

#include "common.h"

#if defined(ISA_avx512)
#define ISA(name) name##_avx512
#define LANES 16
#elif defined(ISA_avx_vnni)
#define ISA(name) name##_avx_vnni
#define LANES 8
#elif defined(ISA_avx2)
#define ISA(name) name##_avx2
#define LANES 8
#else
#define ISA(name) name##_plain
#define LANES 4
#endif

#if defined(__clang__)
#define UNROLL _Pragma("unroll")
#else
#define UNROLL _Pragma("GCC unroll 16")
#endif
#define ROLLED _Pragma("GCC unroll 1")

typedef float vf __attribute__((vector_size(4 * LANES)));
typedef int32_t vi __attribute__((vector_size(4 * LANES)));
typedef uint32_t vu __attribute__((vector_size(4 * LANES)));
typedef int16_t vi16 __attribute__((vector_size(4 * LANES)));
typedef uint16_t vu16 __attribute__((vector_size(4 * LANES)));
typedef uint8_t vu8 __attribute__((vector_size(4 * LANES)));

enum { NONE = 0x80, CACHE_LINE = 64 };

INLINE vu splat(uint32_t value) { return (vu){0} + value; }
INLINE vf splat_float(float value) { return value - (vf){0}; }
INLINE vf to_float(vi v) { return __builtin_convertvector(v, vf); }
INLINE vf choose(vi mask, vf yes, vf no) { return (vf)((mask & (vi)yes) | (~mask & (vi)no)); }

INLINE vu splat_word(const void *at) {
    uint32_t word;
    memcpy(&word, at, sizeof word);
    return splat(word);
}

INLINE vf load(const void *at) {
    vf v;
    memcpy(&v, at, sizeof v);
    return v;
}

INLINE void store(float *at, vf v) { memcpy(at, &v, sizeof v); }

#if defined(ISA_avx512)
#include "simd_avx512.h"
#elif defined(ISA_avx2) || defined(ISA_avx_vnni)
#include "simd_avx2.h"
#else
#include "simd_plain.h"
#endif

// Byte k of each lane.
INLINE vu byte_of(vu v, int k) { return k == 3 ? v >> 24 : pick_bytes(v, k, NONE, NONE, NONE); }

// Into L2: requests for L1 would hold its few miss buffers for the whole trip to memory.
INLINE void prefetch(const uint8_t *from, int bytes) {
    UNROLL for (int at = 0; at < bytes; at += CACHE_LINE) __builtin_prefetch(from + at, 0, 2);
}

INLINE float sum_lanes(vf v) {
    typedef float quad __attribute__((vector_size(16)));
    quad parts[LANES / 4];
    memcpy(parts, &v, sizeof v);
    UNROLL for (int i = 1; i < LANES / 4; i++) parts[0] += parts[i];
    return (parts[0][0] + parts[0][2]) + (parts[0][1] + parts[0][3]);
}

// e^x within 2 ulp; 0 below -87, and e^88 above 88. A NaN stays one.
INLINE vf exponential(vf x) {
    vi vanishes = x < -87.0f;
    x = choose(vanishes, (vf){0}, choose(x > 88.0f, splat_float(88.0f), x));
    vi n = nearest(x * 1.44269504f);
    // ln 2 in two parts, the first short enough for its product to be exact.
    vf r = fmadd(to_float(n), splat_float(-0.693359375f), x);
    r = fmadd(to_float(n), splat_float(2.12194440e-4f), r);
    const float taylor[] = {1 / 720.0f, 1 / 120.0f, 1 / 24.0f, 1 / 6.0f, 0.5f, 1, 1};
    vf series = splat_float(1 / 5040.0f);
    UNROLL for (int i = 0; i < 7; i++) series = fmadd(series, r, splat_float(taylor[i]));
    return choose(vanishes, (vf){0}, series * (vf)(((vu)n + 127) << 23));
}
