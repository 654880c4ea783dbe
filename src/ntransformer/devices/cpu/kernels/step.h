// What Python hands to the kernels. library.py mirrors these structs field for field.
#pragma once

#include <stddef.h>
#include <stdint.h>

#define EXPORT __attribute__((visibility("default")))
#define INLINE static inline __attribute__((always_inline))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CEIL_DIV(a, b) (((a) + (b)-1) / (b))

enum { PAGE_CELLS = 16, MAX_HEAD_SIZE = 256, MAX_TAPS = 8, MAX_EXPERTS = 1024 };

typedef struct Pool Pool;

typedef struct {
    int32_t first_row, rows;
    int32_t start;          // the cell of the first row
    int32_t chain_length;   // cells from here on are tree nodes
    int32_t pages, parents; // where the span's lists start in Step.lists
    int32_t recurrent;      // which set of recurrent states
} Span;

typedef struct {
    Pool *pool;
    void *staging; // for one op at a time
    int64_t staging_bytes;
    const uint8_t *embeddings;
    const Span *spans;
    const int32_t *positions, *picked, *lists;
    const int32_t *routing; // [layer][row][used], in place of the routers' choices; or NULL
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
    const float *weight; // NULL for no norm
    float epsilon;
} Norm;

typedef struct {
    const uint8_t *data;
    const float *bias;
    int64_t row_bytes;
    int32_t type, rows;
} Matrix;

typedef struct {
    float *dst;
    int64_t row_bytes;
    int32_t type, width;
    float scale;
} Embed;

typedef struct {
    float *dst;
    const float *factors;
    double base, scale, ramp_start, ramp_end, magnitude;
    int32_t dims;
} Angles;

typedef struct {
    float *dst;
    const float *src, *residual;
    Norm norm;
    const Matrix *weights;
    int32_t weight_count, columns, width, gated, per_output;
    float scale;
} Linear;

typedef struct {
    uint8_t *pages;
    int32_t heads, head_size, quantized;
} Kv;

typedef struct {
    float *dst;
    const float *qkv, *angles, *sinks;
    Kv kv;
    int32_t heads, rotated, window; // INT32_MAX for no window
    float scale;
} Attention;

typedef struct {
    float *dst;
    const float *src;
    Norm query_norm, key_norm;
    int32_t heads, kv_heads, head_size, halves, gated;
} Heads;

typedef struct {
    float *dst;
    const float *src, *gates;
    int32_t width, gates_width, head_size;
} Gate;

typedef struct {
    float *dst;
    const float *src, *weight;
    float *states;
    int32_t channels, src_width, taps;
} Convolve;

typedef struct {
    float *dst;
    const float *qkv, *gates, *decay, *decay_bias;
    float *states;
    Norm norm;
    int32_t key_heads, heads, head_size, gates_width;
} DeltaRule;

typedef struct {
    float *dst;
    const float *logits, *bias;
    int32_t experts, used, layer, sigmoid, normalized;
    float scale;
} Route;

typedef struct {
    float *dst;
    const float *src, *choices;
    const uint8_t *const (*directory)[3];
    Norm norm;
    Matrix stacks[3]; // gate, up and down, without data and with the biases of all experts
    int32_t count, used, limited;
    float limit;
} Experts;

typedef struct {
    float *dst;
    const float *results, *choices, *shared, *shared_gate, *residual;
    int32_t width, used;
    float scale;
} Mix;

typedef struct {
    float *dst;
    const float *src;
    int32_t width;
} Pick;
