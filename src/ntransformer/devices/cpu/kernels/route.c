// dst[t] = the numbers of token t's best experts, and then their weights.
// Split:  a task for each token.   Needs: at most MAX_EXPERTS.   Limit: libm.
#include "pool.h"
#include "rowwise.h"

typedef struct {
    const Step *step;
    const Route *op;
} Job;

static void score_experts(const Route *op, const float *logits, float *scores) {
    if (op->sigmoid) {
        for (int e = 0; e < op->experts; e++) scores[e] = sigmoid_of(logits[e]);
        return;
    }
    float top = logits[0];
    double total = 0;
    for (int e = 1; e < op->experts; e++) top = MAX(top, logits[e]);
    for (int e = 0; e < op->experts; e++) total += scores[e] = expf(logits[e] - top);
    for (int e = 0; e < op->experts; e++) scores[e] /= (float)total;
}

static int best_but(const float *keys, int count, int left_out) {
    int best = left_out == 0;
    for (int i = 0; i < count; i++)
        if (i != left_out && keys[i] > keys[best]) best = i;
    return best;
}

static void drop_groups(const Route *op, float *keys) {
    int size = op->experts / op->groups;
    float sums[MAX_EXPERTS];
    for (int group = 0; group < op->groups; group++) {
        const float *own = keys + group * size;
        int first = best_but(own, size, -1);
        sums[group] = own[first] + own[best_but(own, size, first)];
    }
    for (int group = 0; group < op->groups; group++) {
        int place = 0;
        for (int other = 0; other < op->groups; other++)
            place += other < group ? sums[other] >= sums[group] : sums[other] > sums[group];
        for (int i = 0; place >= op->groups_used && i < size; i++) keys[group * size + i] = -INFINITY;
    }
}

// Without a bias or groups the logits are ranked, as unequal ones may round to the same score.
static void rank(const Route *op, const float *logits, const float *scores, int32_t *chosen) {
    float best[MAX_EXPERTS]; // with a place for one that drops out
    float keys[MAX_EXPERTS];
    for (int e = 0; e < op->experts; e++) {
        keys[e] = op->bias ? scores[e] + weight_at(op->bias, e) : (op->groups > 1 ? scores : logits)[e];
        // A NaN must not upset the order, which makes addresses. It reaches the weights instead.
        if (isnan(keys[e])) keys[e] = -INFINITY;
    }
    if (op->groups > 1) drop_groups(op, keys);
    for (int e = 0; e < op->experts; e++) {
        float key = keys[e];
        int place = MIN(e, op->used);
        for (; place && key > best[place - 1]; place--)
            best[place] = best[place - 1], chosen[place] = chosen[place - 1];
        best[place] = key, chosen[place] = e;
    }
}

static void route_token(const void *context, int token) {
    const Job *job = context;
    const Route *op = job->op;
    const float *logits = op->logits + (size_t)token * op->experts;
    float *dst = op->dst + (size_t)token * 2 * op->used, scores[MAX_EXPERTS], total = 0;
    int32_t ranked[MAX_EXPERTS];
    const int32_t *chosen = ranked, *imposed = job->step->routing;
    score_experts(op, logits, scores);
    if (imposed) chosen = imposed + ((size_t)op->layer * job->step->rows + token) * op->used;
    else rank(op, logits, scores, ranked);
    for (int i = 0; i < op->used; i++) total += scores[chosen[i]];
    float divisor = op->normalized ? MAX(1e-30f, total) : 1;
    for (int i = 0; i < op->used; i++) {
        dst[i] = (float)chosen[i];
        dst[op->used + i] = scores[chosen[i]] / divisor * op->scale;
    }
}

EXPORT void ISA(nt_route)(const Step *step, const Route *op) {
    pool_for(step->pool, route_token, &(Job){step, op}, step->rows);
}
