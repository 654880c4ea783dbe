// ldmatrix and mma for a whole warp. Each layout is the formula of the PTX ISA manual's "Matrix
// Fragments" section for that shape: element i of a lane with g = lane / 4 and t = lane % 4.
#pragma once
#include <string.h>

#include "machine.h"

namespace emulation {

struct Place { int row, column; };

struct Bytes {
    typedef int Sum;
    static int element(const u32* r, int i) { return (i8)(r[i / 4] >> 8 * (i % 4)); }
};

struct Halves {
    typedef float Sum;
    static float element(const u32* r, int i) { return half_to_float(r[i / 2] >> 16 * (i % 2)); }
};

// The hardware ignores the low 13 bits.
struct Tf32 {
    typedef float Sum;
    static float element(const u32* r, int i) { return as_float(r[i] & ~0x1fffu); }
};

struct I8K32 : Bytes {
    static constexpr int K = 32;
    static Place a(int g, int t, int i) {
        return {i < 4 || (8 <= i && i < 12) ? g : g + 8, t * 4 + (i & 3) + (i < 8 ? 0 : 16)};
    }
    static Place b(int g, int t, int i) { return {t * 4 + (i & 3) + (i < 4 ? 0 : 16), g}; }
};

struct I8K16 : Bytes {
    static constexpr int K = 16;
    static Place a(int g, int t, int i) { return {i < 4 ? g : g + 8, t * 4 + (i & 3)}; }
    static Place b(int g, int t, int i) { return {t * 4 + i, g}; }
};

struct F16K16 : Halves {
    static constexpr int K = 16;
    static Place a(int g, int t, int i) {
        return {i < 2 || (4 <= i && i < 6) ? g : g + 8, t * 2 + (i & 1) + (i < 4 ? 0 : 8)};
    }
    static Place b(int g, int t, int i) { return {t * 2 + (i & 1) + (i < 2 ? 0 : 8), g}; }
};

struct Tf32K8 : Tf32 {
    static constexpr int K = 8;
    static Place a(int g, int t, int i) { return {i == 0 || i == 2 ? g : g + 8, i < 2 ? t : t + 4}; }
    static Place b(int g, int t, int i) { return {i == 0 ? t : t + 4, g}; }
};

struct Tf32K4 : Tf32 {
    static constexpr int K = 4;
    static Place a(int g, int t, int i) { return {i == 0 ? g : g + 8, t}; }
    static Place b(int g, int t, int) { return {t, g}; }
};

template <class Shape>
void multiply(Registers* lanes) {
    typedef typename Shape::Sum Sum;
    typedef Sum Row __attribute__((vector_size(8 * sizeof(Sum))));
    constexpr int K = Shape::K;
    Sum a[16][K], b[K][8], product[16][8];
    for (int lane = 0; lane < 32; lane++) {
#pragma GCC unroll 16
        for (int i = 0; i < K / 2; i++) {
            Place at = Shape::a(lane / 4, lane % 4, i);
            a[at.row][at.column] = Shape::element(lanes[lane].a, i);
        }
#pragma GCC unroll 8
        for (int i = 0; i < K / 4; i++) {
            Place at = Shape::b(lane / 4, lane % 4, i);
            b[at.row][at.column] = Shape::element(lanes[lane].b, i);
        }
    }
    Row sums[16] = {};
    for (int k = 0; k < K; k++) {
        Row right;
        memcpy(&right, b[k], sizeof right);
#pragma GCC unroll 16
        for (int row = 0; row < 16; row++) sums[row] += a[row][k] * right;
    }
    memcpy(product, sums, sizeof product);
    for (int lane = 0; lane < 32; lane++) {
        Sum d[4];
        memcpy(d, lanes[lane].d, sizeof d);
#pragma GCC unroll 4
        for (int i = 0; i < 4; i++) d[i] += product[lane / 4 + (i < 2 ? 0 : 8)][lane % 4 * 2 + (i & 1)];
        memcpy(lanes[lane].d, d, sizeof d);
    }
}

// Lanes 8m to 8m + 7 give the rows of matrix m. A lane gets columns 2t and 2t + 1 of row g.
inline void load_matrices(Registers* lanes, bool transposed) {
    for (int m = 0; m < 4; m++) {
        u16 matrix[8][8];
        for (int row = 0; row < 8; row++) memcpy(matrix[row], lanes[8 * m + row].address, 16);
        for (int lane = 0; lane < 32; lane++) {
            int g = lane / 4, t = lane % 4;
            lanes[lane].d[m] = transposed ? matrix[2 * t][g] | (u32)matrix[2 * t + 1][g] << 16
                                          : matrix[g][2 * t] | (u32)matrix[g][2 * t + 1] << 16;
        }
    }
}

}  // namespace emulation
