// products[t][r] = sum_k W[r, k] * x[t, k] for one tile of an F32, F16 or BF16 matrix.
// Layout: W at any address; x as F32.
// Split:  four rows of W by a few tokens in registers, lanes across columns. Every pair of row and
//         token has an accumulator of its own, so the grouping cannot change a result.
// Needs:  columns a multiple of LANES.
// Limit:  memory bandwidth for one token, the FMA units for many.
#include "types.h"

enum { ROWS_AT_ONCE = FLOAT_ROWS_AT_ONCE, TOKENS_AT_ONCE = LANES == 16 ? 6 : 3 };

INLINE void multiply_rows(int type, const Tile *tile, int row, int token, int tokens,
                          vf products[][2]) {
    const float *x = tile->floats + (size_t)token * tile->columns;
    vf sums[TOKENS_AT_ONCE][ROWS_AT_ONCE] = {0};
    for (size_t column = 0; column < (size_t)tile->columns; column += LANES) {
        vf values[TOKENS_AT_ONCE];
        UNROLL for (int t = 0; t < tokens; t++)
            values[t] = load(x + (size_t)t * tile->columns + column);
        UNROLL for (int r = 0; r < ROWS_AT_ONCE; r++) {
            vf w = load_floats(type, tile->rows[row + r], column);
            UNROLL for (int t = 0; t < tokens; t++) sums[t][r] = fmadd(w, values[t], sums[t][r]);
        }
    }
    UNROLL for (int t = 0; t < tokens; t++) {
        UNROLL for (int r = 0; r < ROWS_AT_ONCE; r++)
            ((float *)products[token + t])[row + r] = sum_lanes(sums[t][r]);
    }
}

INLINE int multiply_tokens(int type, const Tile *tile, int token, int tokens, vf products[][2]) {
    for (; token + tokens <= tile->tokens; token += tokens)
        for (int row = 0; row < TILE_ROWS; row += ROWS_AT_ONCE)
            multiply_rows(type, tile, row, token, tokens, products);
    return token;
}

INLINE void multiply(int type, const Tile *tile, vf products[][2]) {
    int token = multiply_tokens(type, tile, 0, TOKENS_AT_ONCE, products);
    token = multiply_tokens(type, tile, token, 2, products);
    multiply_tokens(type, tile, token, 1, products);
}

void ISA(multiply_floats)(int type, const Tile *tile, vf products[][2]) {
    if (type == F32) multiply(F32, tile, products);
    else if (type == F16) multiply(F16, tile, products);
    else multiply(BF16, tile, products);
}
