// Gated DeltaNet: each token decays a head's matrix S, corrects it towards its value and reads it.
// Layout: S is [sequence][head][key dimension][value dimension], so no sum crosses lanes.
// Split:  a task for each span and head, which takes the tokens in turn.
// Needs:  a head size that is a multiple of 16, up to 256.   Limit: two passes over S a token.
#include "pool.h"
#include "rowwise.h"

enum { MOST_VECTORS = 4 };

typedef struct {
    const Step *step;
    const DeltaRule *op;
} Job;

// What one token brings to one head.
typedef struct {
    float query[MAX_HEAD_SIZE], key[MAX_HEAD_SIZE];
    const float *value;
    float kept, rate;
} Update;

static void to_unit_length(const DeltaRule *op, const float *x, float times, float *unit) {
    float gain = times / sqrtf(sum_of_squares(x, op->head_size) + op->norm.epsilon);
    for (int i = 0; i < op->head_size; i += LANES) store(unit + i, load(x + i) * gain);
}

static float softplus(float x) { return MAX(x, 0) + log1pf(expf(-fabsf(x))); }

INLINE void update_columns(const Update *update, float *state, int size, int first, int vectors,
                           float *out) {
    vf change[MOST_VECTORS] = {0}, read[MOST_VECTORS] = {0}, kept = splat_float(update->kept);
    state += first;
    for (int k = 0; k < size; k++) {
        vf key = splat_float(update->key[k]);
        UNROLL for (int v = 0; v < vectors; v++)
            change[v] = fmadd(key, load(state + k * size + v * LANES), change[v]);
    }
    UNROLL for (int v = 0; v < vectors; v++)
        change[v] = (load(update->value + first + v * LANES) - change[v] * kept) * update->rate;
    for (int k = 0; k < size; k++) {
        vf key = splat_float(update->key[k]), query = splat_float(update->query[k]);
        UNROLL for (int v = 0; v < vectors; v++) {
            vf s = fmadd(key, change[v], load(state + k * size + v * LANES) * kept);
            store(state + k * size + v * LANES, s);
            read[v] = fmadd(query, s, read[v]);
        }
    }
    UNROLL for (int v = 0; v < vectors; v++) store(out + first + v * LANES, read[v]);
}

static void take_token(const DeltaRule *op, size_t row, int head, float *state) {
    int size = op->head_size, heads = op->heads;
    const float *qkv = op->qkv + row * (2 * op->key_heads + heads) * size;
    const float *a = op->gates + (row + 1) * op->gates_width - heads, *b = a - heads;
    const float *z = b - (heads - head) * size;
    Update update;
    to_unit_length(op, qkv + head % op->key_heads * size, 1 / sqrtf((float)size), update.query);
    to_unit_length(op, qkv + (op->key_heads + head % op->key_heads) * size, 1, update.key);
    update.value = qkv + (2 * op->key_heads + head) * size;
    float step = softplus(a[head] + weight_at(op->decay_bias, head));
    update.kept = expf(weight_at(op->decay, head) * step);
    update.rate = sigmoid_of(b[head]);

    float *dst = op->dst + (row * heads + head) * size;
    int first = 0;
    for (; first + MOST_VECTORS * LANES <= size; first += MOST_VECTORS * LANES)
        update_columns(&update, state, size, first, MOST_VECTORS, dst);
    for (; first < size; first += LANES) update_columns(&update, state, size, first, 1, dst);
    float gain = inverse_rms(dst, size, op->norm.epsilon);
    for (int i = 0; i < size; i += LANES)
        store(dst + i, load(dst + i) * gain * load(op->norm.weight + i) * silu(load(z + i)));
}

static void run_head(const void *context, int index) {
    const Job *job = context;
    const DeltaRule *op = job->op;
    const Span *span = &job->step->spans[index / op->heads];
    int head = index % op->heads, values = op->head_size * op->head_size;
    float *state = op->states + ((size_t)span->recurrent * op->heads + head) * values;
    if (!span->start) memset(state, 0, values * sizeof *state);
    // In address order, since the passes go down the columns.
    for (int at = 0; at < values; at += CACHE_LINE / 4) __builtin_prefetch(state + at, 1, 2);
    for (int i = 0; i < span->rows; i++) take_token(op, span->first_row + i, head, state);
}

EXPORT void ISA(nt_delta_rule)(const Step *step, const DeltaRule *op) {
    pool_for(step->pool, run_head, &(Job){step, op}, step->span_count * op->heads);
}
