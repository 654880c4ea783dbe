// Rotates Q and K, stores K and V, then dst = softmax(scale * Q K^T) V over the tokens a row sees.
// Layout: see kv.h. A row takes its tokens in the order of their positions, a SEGMENT at a time,
//         and merges the segments in order, so neither pages nor trees nor tasks change a bit.
//         Segments before a window are skipped.
// Split:  a task for each bundle of up to BUNDLE queries of one span and KV head. If that leaves
//         threads idle, a task for each bundle and segment, and the merge follows from staging.
// Needs:  a head size that is a multiple of 16 (q8_0: of 32), up to MAX_HEAD_SIZE.
// Limit:  memory bandwidth for one row, the FMA units for many.
#include "pool.h"
#include "softmax.h"

enum { BUNDLE = 16 };

typedef struct {
    const Step *step;
    const Attention *op;
    int group;    // query heads for each KV head
    int bundles;  // for each KV head
    int segments; // of the longest row
} Job;

typedef struct {
    const Attention *op;
    const Kv *kv;
    const Span *span;
    const int64_t *frames;
    const int32_t *parents;
    int kv_head, count;
    int rows[BUNDLE], heads[BUNDLE];
    int starts[BUNDLE], lengths[BUNDLE]; // each query sees the positions between these
} Bundle;

// By head, not by row: the rows of a page share the cache lines of its keys.
static void store_head(const void *context, int head) {
    const Job *job = context;
    const Attention *op = job->op;
    const Kv *kv = &op->kv;
    for (const Span *span = job->step->spans; span < job->step->spans + job->step->span_count;
         span++) {
        const int64_t *frames = frames_of(job->step, kv, span);
        for (int i = 0; i < span->rows; i++) {
            int row = span->first_row + i, token = span->start + i;
            size_t value = (size_t)row * op->qkv_width + (op->heads + kv->heads + head) * kv->head_size;
            Head key;
            rotate(op, row, op->heads + head, 1, key);
            int64_t frame = frames[token / PAGE_TOKENS];
            int slot = token % PAGE_TOKENS;
            if (!kv->latent) write_side(kv, keys_of(kv, frame, head), 1, slot, key);
            write_side(kv, values_of(kv, frame, head), 0, slot, kv->latent ? key : op->qkv + value);
        }
    }
}

static int bundles_in(const Job *job, const Span *span) {
    return CEIL_DIV(span->rows * job->group, BUNDLE);
}

static void find_bundle(const Job *job, int index, Bundle *bundle, Head *queries) {
    const Step *step = job->step;
    const Span *span = step->spans;
    int kv_head = index / job->bundles;
    for (index %= job->bundles; index >= bundles_in(job, span); span++)
        index -= bundles_in(job, span);
    *bundle = (Bundle){.op = job->op, .kv = &job->op->kv, .span = span, .kv_head = kv_head};
    bundle->frames = frames_of(step, bundle->kv, span);
    bundle->parents = step->lists + span->parents;
    bundle->count = MIN(BUNDLE, span->rows * job->group - index * BUNDLE);
    for (int q = 0; q < bundle->count; q++) {
        bundle->rows[q] = span->first_row + (index * BUNDLE + q) / job->group;
        bundle->heads[q] = kv_head * job->group + (index * BUNDLE + q) % job->group;
        bundle->lengths[q] = step->positions[bundle->rows[q]] + 1;
        bundle->starts[q] = MAX(0, bundle->lengths[q] - job->op->window);
        float scale = job->op->scale;
        if (job->op->growth)
            scale *= 1 + job->op->growth * logf(1 + (bundle->lengths[q] - 1) / job->op->period);
        if (queries) rotate(job->op, bundle->rows[q], bundle->heads[q], scale, queries[q]);
    }
}

static Place key_place(const Bundle *bundle, int token) {
    return (Place){keys_of(bundle->kv, bundle->frames[token / PAGE_TOKENS], bundle->kv_head),
                   token % PAGE_TOKENS};
}

static Place value_place(const Bundle *bundle, int token) {
    return (Place){values_of(bundle->kv, bundle->frames[token / PAGE_TOKENS], bundle->kv_head),
                   token % PAGE_TOKENS};
}

static int within_segment(int length, int first) { return MAX(0, MIN(SEGMENT, length - first)); }

// The tokens of query q's tree nodes, at their positions within the segment from `first` on.
static void find_path(const Bundle *bundle, int q, int first, int tokens[SEGMENT]) {
    const Span *span = bundle->span;
    int node = span->start + bundle->rows[q] - span->first_row - span->chain_length;
    for (int at = bundle->lengths[q] - 1 - first; node >= 0 && at >= 0;
         node = bundle->parents[node], at--)
        if (at < SEGMENT) tokens[at] = span->chain_length + node;
}

// Scores scattered tokens with a chain's arithmetic, by keeping one lane of each vector.
static void score_path(const Bundle *bundle, const Head *query, const int *tokens, int from, int to,
                       float *scores) {
    for (; from < to; from += MOST_VECTORS) {
        Place keys[2 * MOST_VECTORS];
        Scores lanes;
        for (int v = 0; v < 2 * MOST_VECTORS; v++)
            keys[v] = key_place(bundle, tokens[MIN(from + v, to - 1)] / LANES * LANES);
        score(bundle->kv, query, 1, keys, 0, MOST_VECTORS, &lanes);
        for (int v = 0; v < MIN(MOST_VECTORS, to - from); v++)
            scores[from + v] = lanes[v * LANES + tokens[from + v] % LANES];
    }
}

static void add_bias(const Bundle *bundle, int q, int first, int from, int to,
                     float *restrict scores) {
    const float *bias = bias_of(bundle->op, bundle->rows[q], bundle->heads[q]);
    int farthest = bundle->lengths[q] - bundle->op->extent - first;
    for (int i = MAX(from, farthest); i < to; i++) scores[i] += bias[i - farthest];
}

// The chain's tokens in one segment, which all queries of a bundle have in common.
typedef struct {
    int first;
    Place keys[SEGMENT / LANES + MOST_VECTORS], values[SEGMENT];
} Segment;

static int longest(const Bundle *bundle) {
    int length = 0;
    for (int q = 0; q < bundle->count; q++) length = MAX(length, bundle->lengths[q]);
    return length;
}

static int earliest(const Bundle *bundle) {
    int start = INT32_MAX;
    for (int q = 0; q < bundle->count; q++) start = MIN(start, bundle->starts[q]);
    return start;
}

static void find_segment(const Bundle *bundle, int first, Segment *segment) {
    int length = MIN(longest(bundle), bundle->span->chain_length),
        tokens = within_segment(length, first);
    int vectors = tokens ? (CEIL_DIV(tokens, MOST_VECTORS * LANES) + 1) * MOST_VECTORS : 0;
    segment->first = first;
    for (int v = 0; v < vectors; v++)
        segment->keys[v] = key_place(bundle, MIN(first + v * LANES, (length - 1) / LANES * LANES));
    for (int i = 0; i < tokens; i += PAGE_TOKENS) {
        const uint8_t *side = value_place(bundle, first + i).side;
        for (int token = 0; token < PAGE_TOKENS; token++)
            segment->values[i + token] = (Place){side, token};
    }
}

// The segment's part for `count` queries from `q0` on. Those that see nothing of it get none.
static void attend(const Bundle *bundle, const Segment *segment, const Head *queries, int q0,
                   int count, Partial *const *parts) {
    const Kv *kv = bundle->kv;
    // A query sees the positions from `from` to `to`, and those before `chained` are the chain's.
    int from[QUERIES_AT_ONCE], to[QUERIES_AT_ONCE], chained[QUERIES_AT_ONCE];
    int any_from = SEGMENT, any_to = 0, all_from = 0, all_to = SEGMENT;
    for (int q = 0; q < count; q++) {
        from[q] = within_segment(bundle->starts[q0 + q], segment->first);
        to[q] = within_segment(bundle->lengths[q0 + q], segment->first);
        chained[q] = MIN(to[q], within_segment(bundle->span->chain_length, segment->first));
        any_from = MIN(any_from, from[q]), any_to = MAX(any_to, chained[q]);
        all_from = MAX(all_from, from[q]), all_to = MIN(all_to, chained[q]);
    }
    if (all_from >= all_to) all_from = all_to = 0;
    _Alignas(CACHE_LINE) Scores scores[QUERIES_AT_ONCE];
    _Alignas(CACHE_LINE) Head mixed[QUERIES_AT_ONCE];
    int paths[QUERIES_AT_ONCE][SEGMENT], skipped = any_from / LANES / MOST_VECTORS * MOST_VECTORS;
    score(kv, queries + q0, count, segment->keys, skipped, CEIL_DIV(any_to, LANES), scores);
    for (int q = 0; q < count; q++) {
        if (from[q] == to[q]) continue;
        find_path(bundle, q0 + q, segment->first, paths[q]);
        score_path(bundle, queries + q0 + q, paths[q], MAX(from[q], chained[q]), to[q], scores[q]);
        if (bundle->op->bias) add_bias(bundle, q0 + q, segment->first, from[q], to[q], scores[q]);
        parts[q]->total = soften(scores[q], from[q], to[q], &parts[q]->largest);
        memset(mixed[q], 0, kv->head_size * sizeof(float));
        mix(kv, scores + q, 1, segment->values, from[q], all_from, mixed + q);
    }
    mix(kv, scores, count, segment->values, all_from, all_to, mixed);
    for (int q = 0; q < count; q++) {
        if (from[q] == to[q]) continue;
        Place path[SEGMENT];
        int nodes = MAX(from[q], chained[q]);
        for (int i = nodes; i < to[q]; i++) path[i] = value_place(bundle, paths[q][i]);
        mix(kv, scores + q, 1, segment->values, MAX(from[q], all_to), chained[q], mixed + q);
        mix(kv, scores + q, 1, path, nodes, to[q], mixed + q);
        memcpy(parts[q]->mixed, mixed[q], kv->head_size * sizeof(float));
    }
}

static void run_bundle(const void *context, int index) {
    const Job *job = context;
    Bundle bundle;
    Head queries[BUNDLE];
    float wholes[BUNDLE][2 + MAX_HEAD_SIZE], later[QUERIES_AT_ONCE][2 + MAX_HEAD_SIZE];
    find_bundle(job, index, &bundle, queries);
    int first = earliest(&bundle) / SEGMENT * SEGMENT;
    for (; first < longest(&bundle); first += SEGMENT) {
        Segment segment;
        find_segment(&bundle, first, &segment);
        for (int q0 = 0; q0 < bundle.count; q0 += QUERIES_AT_ONCE) {
            int count = MIN(QUERIES_AT_ONCE, bundle.count - q0);
            Partial *parts[QUERIES_AT_ONCE];
            for (int q = 0; q < count; q++)
                parts[q] = (Partial *)(first > bundle.starts[q0 + q] ? later[q] : wholes[q0 + q]);
            attend(&bundle, &segment, queries, q0, count, parts);
            for (int q = 0; q < count; q++)
                if (first > bundle.starts[q0 + q] && first < bundle.lengths[q0 + q])
                    merge((Partial *)wholes[q0 + q], parts[q], bundle.kv->head_size);
        }
    }
    for (int q = 0; q < bundle.count; q++)
        write_output(job->op, bundle.rows[q], bundle.heads[q], (Partial *)wholes[q]);
}

static size_t partial_bytes(const Attention *op) {
    return sizeof(Partial) + op->kv.head_size * sizeof(float);
}

static Partial *staged_part(const Job *job, const Bundle *bundle, int q, int segment) {
    size_t index =
        ((size_t)bundle->rows[q] * job->op->heads + bundle->heads[q]) * job->segments + segment;
    return (Partial *)((uint8_t *)job->step->staging + index * partial_bytes(job->op));
}

static void run_segment(const void *context, int index) {
    const Job *job = context;
    Bundle bundle;
    Head queries[BUNDLE];
    Segment segment;
    find_bundle(job, index / job->segments, &bundle, queries);
    if (index % job->segments < earliest(&bundle) / SEGMENT) return;
    find_segment(&bundle, index % job->segments * SEGMENT, &segment);
    for (int q0 = 0; q0 < bundle.count; q0 += QUERIES_AT_ONCE) {
        int count = MIN(QUERIES_AT_ONCE, bundle.count - q0);
        Partial *parts[QUERIES_AT_ONCE];
        for (int q = 0; q < count; q++)
            parts[q] = staged_part(job, &bundle, q0 + q, index % job->segments);
        attend(&bundle, &segment, queries, q0, count, parts);
    }
}

static void merge_segments(const void *context, int index) {
    const Job *job = context;
    Bundle bundle;
    find_bundle(job, index, &bundle, NULL);
    for (int q = 0; q < bundle.count; q++) {
        int first = bundle.starts[q] / SEGMENT;
        Partial *whole = staged_part(job, &bundle, q, first);
        for (int segment = first + 1; segment * SEGMENT < bundle.lengths[q]; segment++)
            merge(whole, staged_part(job, &bundle, q, segment), bundle.kv->head_size);
        write_output(job->op, bundle.rows[q], bundle.heads[q], whole);
    }
}

EXPORT void ISA(nt_store_kv)(const Step *step, const Attention *op) {
    pool_for(step->pool, store_head, &(Job){.step = step, .op = op}, op->kv.heads);
}

EXPORT void ISA(nt_attention)(const Step *step, const Attention *op) {
    Job job = {.step = step, .op = op, .group = op->heads / op->kv.heads};
    for (int i = 0; i < step->span_count; i++) job.bundles += bundles_in(&job, &step->spans[i]);
    for (int row = 0; row < step->rows; row++)
        job.segments = MAX(job.segments, step->positions[row] / SEGMENT + 1);

    if (op->qkv_width > op->heads * op->kv.head_size)
        pool_for(step->pool, store_head, &job, op->kv.heads);

    int bundles = job.bundles * op->kv.heads;
    size_t staged = (size_t)step->rows * op->heads * job.segments * partial_bytes(op);
    if (job.segments > 1 && bundles < 4 * pool_threads(step->pool) &&
        staged <= (size_t)step->staging_bytes) {
        pool_for(step->pool, run_segment, &job, bundles * job.segments);
        pool_for(step->pool, merge_segments, &job, bundles);
    } else {
        pool_for(step->pool, run_bundle, &job, bundles);
    }
}
