// Gated DeltaNet: each token decays a head's matrix S, corrects it towards its value and reads it.
// Layout: S is [head][key dimension][value dimension], so no sum crosses lanes. A tree's node
//         leaves an entry for each head in the journal: its key, its correction and its decay.
// Split:  a task for each span and head, which takes the tokens in turn. A tree works on a copy of
//         S, made again from the journal for each node that does not follow its parent.
// Needs:  a head size that is a multiple of 16, up to 256.   Limit: two passes over S a token.
#include "pool.h"
#include "recurrent.h"
#include "rowwise.h"

enum { MOST_VECTORS = 4, DECAY_VALUES = 4 };

typedef struct {
    const Step *step;
    const void *op;
} Job;

// What one token brings to one head.
typedef struct {
    float query[MAX_HEAD_SIZE];
    const float *key, *value;
    float *correction;
    float kept, rate;
} Update;

static size_t head_values(const DeltaState *delta) {
    return (size_t)delta->head_size * delta->head_size;
}

static float *entry_of(const DeltaState *delta, int row, int head) {
    return journal_row(&delta->state, row) + head * (2 * delta->head_size + DECAY_VALUES);
}

// The one formula by which S changes, so that a replay repeats a chain to the bit.
INLINE vf corrected(vf s, vf kept, vf key, vf correction) {
    return fmadd(key, correction, s * kept);
}

static void apply_entry(const float *entry, int size, const float *from, float *to) {
    vf kept = splat_float(entry[2 * size]);
    for (int k = 0; k < size; k++, from += size, to += size) {
        vf key = splat_float(entry[k]);
        for (int v = 0; v < size; v += LANES)
            store(to + v, corrected(load(from + v), kept, key, load(entry + size + v)));
    }
}

static void to_unit_length(const DeltaRule *op, const float *x, float times, float *unit) {
    int size = op->delta.head_size;
    float gain = times / sqrtf(sum_of_squares(x, size) + op->norm.epsilon);
    for (int i = 0; i < size; i += LANES) store(unit + i, load(x + i) * gain);
}

static float softplus(float x) { return MAX(x, 0) + log1pf(expf(-fabsf(x))); }

INLINE void update_columns(const Update *update, const float *from, float *to, int size, int first,
                           int vectors, float *out) {
    vf change[MOST_VECTORS] = {0}, read[MOST_VECTORS] = {0}, kept = splat_float(update->kept);
    from += first, to += first;
    for (int k = 0; k < size; k++) {
        vf key = splat_float(update->key[k]);
        UNROLL for (int v = 0; v < vectors; v++)
            change[v] = fmadd(key, load(from + k * size + v * LANES), change[v]);
    }
    UNROLL for (int v = 0; v < vectors; v++) {
        change[v] = (load(update->value + first + v * LANES) - change[v] * kept) * update->rate;
        store(update->correction + first + v * LANES, change[v]);
    }
    for (int k = 0; k < size; k++) {
        vf key = splat_float(update->key[k]), query = splat_float(update->query[k]);
        UNROLL for (int v = 0; v < vectors; v++) {
            vf s = corrected(load(from + k * size + v * LANES), kept, key, change[v]);
            store(to + k * size + v * LANES, s);
            read[v] = fmadd(query, s, read[v]);
        }
    }
    UNROLL for (int v = 0; v < vectors; v++) store(out + first + v * LANES, read[v]);
}

// S goes from `from` to `to`, which may be the same.
static void take_token(const DeltaRule *op, size_t row, int head, const float *from, float *to,
                       float *entry) {
    int size = op->delta.head_size, heads = op->delta.heads;
    const float *qkv = op->qkv + row * (2 * op->key_heads + heads) * size;
    const float *rates = op->gates + (row + 1) * op->gates_width - 2 * heads;
    const float *z = rates - (heads - head) * size;
    int group = op->grouped ? heads / op->key_heads : heads;
    int key = op->grouped ? head / group : head % op->key_heads;
    const float *b = rates + head + head / group * group, *a = b + group;
    Update update;
    to_unit_length(op, qkv + key * size, 1 / sqrtf((float)size), update.query);
    to_unit_length(op, qkv + (op->key_heads + key) * size, 1, entry);
    update.key = entry;
    update.correction = entry + size;
    update.value = qkv + (2 * op->key_heads + head) * size;
    float step = softplus(*a + weight_at(op->decay_bias, head));
    update.kept = entry[2 * size] = expf(weight_at(op->decay, head) * step);
    update.rate = sigmoid_of(*b);

    float *dst = op->dst + (row * heads + head) * size;
    int first = 0;
    for (; first + MOST_VECTORS * LANES <= size; first += MOST_VECTORS * LANES)
        update_columns(&update, from, to, size, first, MOST_VECTORS, dst);
    for (; first < size; first += LANES) update_columns(&update, from, to, size, first, 1, dst);
    float gain = inverse_rms(dst, size, op->norm.epsilon);
    for (int i = 0; i < size; i += LANES) {
        vf gate = op->sigmoid_gate ? sigmoid(load(z + i)) : silu(load(z + i));
        store(dst + i, load(dst + i) * gain * load(op->norm.weight + i) * gate);
    }
}

static void run_chain(const Step *step, const DeltaRule *op, const Span *span, int head,
                      float *state) {
    size_t values = head_values(&op->delta);
    const Checkpoint *next = checkpoints_of(step, span), *end = next + span->checkpoint_count;
    float entry[2 * MAX_HEAD_SIZE + DECAY_VALUES];
    if (!span->start) memset(state, 0, values * sizeof *state);
    for (int i = 0; i < span->rows; i++) {
        take_token(op, span->first_row + i, head, state, state, entry);
        for (; next < end && next->row == i; next++)
            memcpy(checkpoint_state(&op->delta.state, next->number) + head * values, state,
                   values * sizeof *state);
    }
}

static void run_tree(const Step *step, const DeltaRule *op, const Span *span, int head,
                     const float *root) {
    const DeltaState *delta = &op->delta;
    const int32_t *parents = step->lists + span->parents;
    _Alignas(CACHE_LINE) float copy[head_values(delta)];
    int path[first_node(span) + span->rows];
    for (int i = 0, copied = -1; i < span->rows; i++) {
        int node = first_node(span) + i, above = parents[node], count = 0;
        for (; above >= 0 && above != copied; above = parents[above]) path[count++] = above;
        const float *from = above < 0 ? root : copy;
        for (; count--; from = copy)
            apply_entry(entry_of(delta, span->journal + path[count], head), delta->head_size, from,
                        copy);
        take_token(op, span->first_row + i, head, from, copy,
                   entry_of(delta, span->journal + node, head));
        copied = node;
    }
}

static void run_head(const void *context, int index) {
    const Job *job = context;
    const DeltaRule *op = job->op;
    const Span *span = &job->step->spans[index / op->delta.heads];
    int head = index % op->delta.heads;
    size_t values = head_values(&op->delta);
    float *state = live_state(&op->delta.state, span->recurrent) + head * values;
    // In address order, since the passes go down the columns.
    for (size_t at = 0; at < values; at += CACHE_LINE / 4) __builtin_prefetch(state + at, 1, 2);
    if (is_tree(span)) run_tree(job->step, op, span, head, state);
    else run_chain(job->step, op, span, head, state);
}

EXPORT void ISA(nt_delta_rule)(const Step *step, const DeltaRule *op) {
    pool_for(step->pool, run_head, &(Job){step, op}, step->span_count * op->delta.heads);
}

static void replay_head(const void *context, int head) {
    const Job *job = context;
    const Step *step = job->step;
    const DeltaState *delta = job->op;
    for (const Path *path = step->paths; path < step->paths + step->path_count; path++) {
        float *state = live_state(&delta->state, path->slot) + head * head_values(delta);
        for (int i = 0; i < path->count; i++)
            apply_entry(entry_of(delta, step->lists[path->rows + i], head), delta->head_size, state,
                        state);
    }
}

EXPORT void ISA(nt_replay_delta)(const Step *step, const DeltaState *delta) {
    pool_for(step->pool, replay_head, &(Job){step, delta}, delta->heads);
}
