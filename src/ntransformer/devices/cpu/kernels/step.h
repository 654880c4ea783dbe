// What Python hands to the kernels. library.py mirrors these structs field for field.
#pragma once

#include <stddef.h>
#include <stdint.h>

#define EXPORT __attribute__((visibility("default")))
#define INLINE static inline __attribute__((always_inline))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CEIL_DIV(a, b) (((a) + (b)-1) / (b))

enum { PAGE_CELLS = 16 };

typedef struct Pool Pool;

typedef struct {
    int32_t first_row, rows;
    int32_t start;          // the cell of the first row
    int32_t chain_length;   // cells from here on are tree nodes
    int32_t pages, parents; // where the span's lists start in Step.lists
} Span;

typedef struct {
    Pool *pool;
    void *staging; // for one op at a time
    int64_t staging_bytes;
    const uint8_t *embeddings;
    const Span *spans;
    const int32_t *positions, *picked, *lists;
    int32_t span_count, rows, outputs;
} Step;

typedef struct {
    void (*kernel)(const Step *step, const void *op);
    const void *op;
} Call;

// How far a list of calls has come: to a call, one of its kernel's pool_for loops, and a task.
typedef struct {
    int32_t call, loop, task;
} Cursor;

typedef struct {
    const uint8_t *data;
    int64_t row_bytes;
    int32_t type, rows;
} Matrix;

typedef struct {
    float *dst;
    int64_t row_bytes;
    int32_t type, width;
} Embed;

typedef struct {
    float *dst;
    const float *factors;
    double base, scale;
    int32_t dims;
} Angles;

typedef struct {
    float *dst;
    const float *src, *norm, *residual;
    const Matrix *weights;
    int32_t weight_count, columns, width, gated, per_output;
    float epsilon;
} Linear;

typedef struct {
    uint8_t *pages;
    int32_t heads, head_size, quantized;
} Kv;

typedef struct {
    float *dst;
    const float *qkv, *angles;
    Kv kv;
    int32_t heads, rotated;
    float scale;
} Attention;

typedef struct {
    float *dst;
    const float *src;
    int32_t width;
} Pick;
