// The codebooks, in the form that the decoders use.
#pragma once

#include <stdint.h>

// What makes each type's values unsigned.
enum { IQ1_OFFSET = 9, IQ2_OFFSET = 43, IQ3_XXS_OFFSET = 62, IQ3_S_OFFSET = 15, MXFP4_OFFSET = 12 };

// An entry is a word of nibbles, so that one gather fetches eight weights: weight j is the low
// nibble of byte j, and weight j + 4 the high one. A nibble is twice the rank of its magnitude;
// with the sign added as bit 0 it indexes `codes`.
typedef struct {
    uint8_t codes[16];
    uint32_t entries[2048];
} Grid;

typedef struct {
    Grid iq1, iq2_xxs, iq2_xs, iq2_s, iq3_xxs, iq3_s;
    uint8_t iq4[16], mxfp4[16];
} Grids;

// Filled when the library is loaded, and only read after that.
extern __attribute__((visibility("hidden"))) Grids grids;
