// The plain ops that were not folded into a neighbour. Send and Receive are copies.
// Split:  a task for each row.   Needs: for RmsNorm and Slice, a width that is a multiple of 16.
#include "pool.h"
#include "rowwise.h"

static void norm_row(const void *context, int row) {
    const RmsNorm *op = context;
    int width = op->width / op->groups;
    for (int first = 0; first < op->width; first += width) {
        size_t at = (size_t)row * op->width;
        float gain = inverse_rms(op->src + at + first, width, op->norm.epsilon);
        for (int i = first; i < first + width; i += LANES) {
            vf normed = load(op->src + at + i) * gain;
            if (op->norm.weight) normed *= load(op->norm.weight + i - first * op->shares_weight);
            store(op->dst + at + i, normed);
        }
    }
}

static void add_row(const void *context, int row) {
    const Add *op = context;
    for (size_t i = (size_t)row * op->width, end = i + op->width; i < end; i++)
        op->dst[i] = op->src[i] + op->branch[i];
}

static void scale_row(const void *context, int row) {
    const Scale *op = context;
    float factor = op->factor * (op->weight ? weight_at(op->weight, 0) : 1);
    for (size_t i = (size_t)row * op->width, end = i + op->width; i < end; i++)
        op->dst[i] = op->src[i] * factor;
}

static void cap_row(const void *context, int row) {
    const Cap *op = context;
    for (size_t i = (size_t)row * op->width, end = i + op->width; i < end; i += LANES) {
        size_t bytes = MIN(LANES, end - i) * sizeof(float);
        vf x = {0};
        memcpy(&x, op->src + i, bytes);
        x = capped(x, op->limit);
        memcpy(op->dst + i, &x, bytes);
    }
}

INLINE void activate_lanes(const Activate *op, const float *src, float *dst, int count) {
    vf gate = {0}, up = {0};
    memcpy(&gate, src, count * sizeof *src);
    memcpy(&up, src + op->width, count * sizeof *src);
    vf hidden = activate(op->activation, gate, up);
    memcpy(dst, &hidden, count * sizeof *dst);
}

static void activate_row(const void *context, int row) {
    const Activate *op = context;
    const float *src = op->src + (size_t)row * 2 * op->width;
    float *dst = op->dst + (size_t)row * op->width;
    int i = 0;
    for (; i + LANES <= op->width; i += LANES) activate_lanes(op, src + i, dst + i, LANES);
    if (i < op->width) activate_lanes(op, src + i, dst + i, op->width - i);
}

static void concatenate_row(const void *context, int row) {
    const Concatenate *op = context;
    size_t left = op->left_width, right = op->right_width;
    float *dst = op->dst + row * (left + right);
    memcpy(dst, op->left + row * left, left * sizeof *dst);
    memcpy(dst + left, op->right + row * right, right * sizeof *dst);
}

static void slice_row(const void *context, int row) {
    const Slice *op = context;
    for (int i = 0; i < op->width; i += LANES) {
        vf x = load(op->src + (size_t)row * op->src_width + op->first + i);
        store(op->dst + (size_t)row * op->width + i, op->activated ? silu(x) : x);
    }
}

#define DEFINE_OP(name, Op, task)                                                    \
    EXPORT void ISA(name)(const Step *step, const Op *op) {                          \
        pool_for(step->pool, task, op, op->per_output ? step->outputs : step->rows); \
    }
DEFINE_OP(nt_rms_norm, RmsNorm, norm_row)
DEFINE_OP(nt_add, Add, add_row)
DEFINE_OP(nt_scale, Scale, scale_row)
DEFINE_OP(nt_cap, Cap, cap_row)
DEFINE_OP(nt_activate, Activate, activate_row)
DEFINE_OP(nt_concatenate, Concatenate, concatenate_row)
DEFINE_OP(nt_slice, Slice, slice_row)

// A few rows are not worth a round of the pool.
EXPORT void ISA(nt_copy)(const Step *step, const Copy *op) {
    size_t rows = op->per_output ? step->outputs : step->rows;
    memcpy(op->dst, op->src, rows * op->width * sizeof(float));
}
