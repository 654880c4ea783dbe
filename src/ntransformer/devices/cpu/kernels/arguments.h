// What Python hands to the kernels. It reads this file with devices/structs.py, which says what a
// struct may hold, so this one source is shipped with the package.
#pragma once

#include <stdint.h>

enum { PAGE_TOKENS = 16 };                            // PAGE_SIZE in program/batch.py
enum { SILU = 1, GELU = 2, CLAMPED = 3, CAPPED = 4 }; // Activation in program/ops.py
enum { MAX_HEAD_SIZE = 576, MAX_TAPS = 8, MAX_EXPERTS = 1024, MAX_WEIGHTS = 8 };
enum { MAX_INDEX_HEADS = 8, MAX_CHOSEN_BLOCKS = 2048, MAX_MIXED_BLOCKS = 15, MAX_BIAS_RANK = 32 };

// What the size of Step.staging follows from.
enum {
    SLAB = 256,       // columns: one block of a K or IQ type, or several of the others
    SLAB_BYTES = 416, // of that many activations, staged
    USE_BYTES = 16,   // of the tables for each use of an expert
    SEGMENT = 256,    // positions that share a softmax maximum
};

typedef struct Pool Pool;

typedef struct {
    int32_t first_row, rows;
    int32_t start;                       // the index of the first row's token
    int32_t chain_length;                // tokens from here on are tree nodes
    int32_t pages;                       // where its pages start in each part of Step.frames
    int32_t parents, checkpoints;        // where its lists start in Step.lists
    int32_t checkpoint_count;
    int32_t recurrent; // the slot of its recurrent states
    int32_t journal;   // the journal's row for node 0
} Span;

typedef struct {
    int32_t row;    // of the span, after which it is taken
    int32_t number; // counted from the first checkpoint slot
} Checkpoint;

// Rows of the journal to replay into a slot.
typedef struct {
    int32_t slot;
    int32_t rows, count; // `rows` is where they start in Step.lists
} Path;

typedef struct {
    Pool *pool;
    void *staging; // for one op at a time
    int64_t staging_bytes;
    const uint8_t *embeddings;
    const Span *spans;
    const int64_t *frames; // addresses, as [part][page]
    int64_t listed_pages;
    const Path *paths; // a replay has these instead
    const int32_t *positions, *gathered, *lists;
    const int32_t *routing; // [layer][row][used], in place of the routers' choices; or NULL
    int32_t span_count, path_count, rows, outputs;
} Step;

typedef void Kernel(const Step *step, const void *op);

typedef struct {
    Kernel *kernel;
    const void *op;
} Call;

typedef struct {
    const Call *calls;
    int32_t count;
    int32_t is_experts; // its one call is of `Experts`
} CallList;

// The mailbox's words, and what each job is, by its number.
typedef struct {
    uint32_t *posted, *answered;
    const uint32_t *expected, *foreseen;
    const CallList *jobs;
    Call warm; // its op is left to the server
} Server;

// How far a pass has been served.
typedef struct {
    int64_t busy; // nanoseconds spent on jobs, and on reading ahead for them
    uint32_t served, last, warmed; // a count of jobs, and the numbers of two
} Served;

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
    const float *bias, *multiplier;
    int64_t row_bytes;
    int32_t type, rows;
} Matrix;

typedef struct {
    float *dst;
    int64_t offset, stride; // of its table's rows in Step.embeddings
    int32_t type, width;
    float scale;
} Embed;

typedef struct {
    float *dst;
    const float *factors;
    double base, scale, ramp_start, ramp_end, magnitude;
    int32_t dims, shift;
} RopeTable;

typedef struct {
    float *dst;
    const float *src;
    Norm norm;
    int32_t width, per_output, groups, shares_weight;
} RmsNorm;

typedef struct {
    float *dst;
    const float *src, *branch;
    int32_t width, per_output;
} Add;

typedef struct {
    float *dst;
    const float *src, *weight;
    int32_t width, per_output;
    float factor;
} Scale;

typedef struct {
    float *dst;
    const float *src;
    float limit;
    int32_t width, per_output;
} Cap;

typedef struct {
    float *dst;
    const float *src;
    int32_t width, per_output, activation;
} Activate;

typedef struct {
    float *dst;
    const float *left, *right;
    int32_t left_width, right_width, per_output;
} Concatenate;

typedef struct {
    float *dst;
    const float *src;
    int32_t width, src_width, first, activated, per_output;
} Slice;

// In these three, `width` is that of one stream.
typedef struct {
    float *dst;
    const float *src, *gates;
    int32_t width, streams, per_output;
} MixStreams;

typedef struct {
    float *dst;
    const float *src, *branch, *gates;
    int32_t width, streams, gates_width;
} AddToStreams;

typedef struct {
    float *dst;
    const float *src, *keys, *queries;
    int32_t width, streams;
} GateByKey;

typedef struct {
    float *dst;
    const float *src, *blocks, *queries;
    int32_t width, count, row;
    float epsilon;
} MixBlocks;

typedef struct {
    float *dst;
    const float *src, *gates;
    int32_t width;
} Blend;

typedef struct {
    float *dst;
    const float *src;
    int32_t width, per_output;
} Copy;

typedef struct {
    float *dst;
    const float *src, *residual;
    Norm norm;
    Matrix weights[MAX_WEIGHTS];
    int32_t weight_count, columns, width, per_output;
    int32_t activation; // 0 for none
    float scale;
} Linear;

typedef struct {
    float *dst;
    const float *src;
    Matrix weight; // of the first head
    int32_t heads, columns, passed;
} HeadLinear;

typedef struct {
    int64_t in_frame;
    int32_t part, heads, head_size, quantized;
    int32_t latent;
} Kv;

// StoreKv and Index too, each with the members that it has.
typedef struct {
    float *dst;
    const float *qkv, *angles, *sinks, *chosen, *bias;
    Kv kv;
    int32_t heads, rotated, window; // INT32_MAX for no window
    int32_t period, block, chosen_width, qkv_width, extent;
    float scale, growth;
} Attention;

typedef struct {
    float *dst;
    const float *src;
    Norm query_norm, key_norm;
    int32_t heads, kv_heads, head_size, halves, gated, sides;
    float value_epsilon;
} QkNorm;

// What ClipHeads does to a query, and DistanceBias to a head's vector.
typedef struct {
    const float *gains;
    int32_t heads, size, period;
    float limit, growth;
} Clip;

typedef struct {
    float *dst;
    const float *queries, *keys, *values;
    Clip clip;
    int32_t queries_width, kv_heads;
    float epsilon;
} ClipHeads;

typedef struct {
    float *dst;
    const float *src, *table;
    Clip clip;
    int32_t src_width, extent;
} DistanceBias;

typedef struct {
    float *dst;
    const float *src, *gates;
    int32_t width, gates_width, head_size;
} Gate;

// One recurrent state: where it is in the first live slot, checkpoint and row of the journal, and
// how many values on in the next.
typedef struct {
    float *live, *checkpoints, *journal;
    int64_t slot_values, journal_values;
} Recurrent;

typedef struct {
    Recurrent state;
    int32_t width, length;
} History;

typedef struct {
    Recurrent state;
    int32_t heads, head_size;
} DeltaState;

typedef struct {
    float *dst;
    const float *src, *residual;
    const uint8_t *weight;
    History history;
    int32_t src_width, weight_type, dilation, heads;
    float gain;
} Convolve;

typedef struct {
    float *dst;
    const float *src;
    History history;
    int32_t src_width;
} PoolKey;

typedef struct {
    float *dst;
    const float *qkv, *gates, *decay, *decay_bias;
    DeltaState delta;
    Norm norm;
    int32_t key_heads, gates_width, grouped, sigmoid_gate;
} DeltaRule;

typedef struct {
    float *dst;
    const float *src; // or NULL
    History history;
} Recall;

typedef struct {
    const float *src;
    History history;
} Remember;

typedef struct {
    float *dst;
    const float *logits, *bias;
    int32_t experts, used, layer, sigmoid, normalized, groups, groups_used;
    float scale;
} Route;

typedef struct {
    float *dst;
    const float *src, *choices;
    const uint8_t *const *pointer_table; // [expert][gate, up, down]
    Norm norm;
    Matrix stacks[3]; // gate, up and down, without data and with the vectors of all experts
    int32_t count, used, activation;
    int32_t warmed_rows; // up to which each thread takes the slices that it may have warmed
} Experts;

typedef struct {
    const Experts *experts;
    const uint32_t *foreseen; // `used` of their numbers; those past `count` are passed over
    const uint32_t *posted;   // it stops once this is set
} WarmExperts;

typedef struct {
    float *dst;
    const float *results, *choices, *shared, *shared_gate, *residual;
    int32_t width, used;
    float scale;
} CombineExperts;

typedef struct {
    float *dst;
    const float *src;
    int32_t width;
} GatherRows;

typedef struct {
    const Kv *layers;
    const int64_t *slots; // [move][source, target]: a frame's address plus the slot's number
    int32_t layer_count, part, count;
} Moves;

typedef struct {
    const uint8_t *data;
    int64_t bytes;
} Memory;

typedef struct {
    uint8_t *dst;
    const float *src;
    const float *importance; // of each column's error
    int64_t row_bytes;
    int32_t type, rows, columns;
} Requantize;
