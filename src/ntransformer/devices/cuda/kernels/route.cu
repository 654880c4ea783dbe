// Chooses each token's experts, and gives the host the token and the choices if it wants them.
// Split:  a block per token, a thread per expert. An expert's place is the number that beat it.
// Needs:  at most 512 experts, and 32 in use.   Limit: latency.
#include "common.cuh"
#include "ptx_system.cuh"

struct Route {
    const float* logits;
    const float* bias;
    const int* imposed;
    float* dst;
    const float* src;
    int* log;
    float* posted_inputs;
    int experts;
    int used;
    int width;
    int sigmoid;
    int normalized;
    int groups;
    int groups_used;
    float scale;
};

constexpr int ROUTE_THREADS = 512;

struct RouteShared {
    float keys[ROUTE_THREADS], scores[ROUTE_THREADS], of_group[ROUTE_THREADS];
    int chosen[32];
};

KERNEL(ROUTE_THREADS, 1) route(BY_VALUE Route op) {
    await_previous_kernel();
    allow_next_kernel();
    const int token = blockIdx.x, expert = threadIdx.x, lane = threadIdx.x % 32;
    auto& [keys, scores, of_group, chosen] = *(RouteShared*)shared_memory();
    if (op.posted_inputs)
        for (int at = threadIdx.x; at < op.width / 4; at += ROUTE_THREADS)
            ((Float4*)op.posted_inputs)[token * (op.width / 4) + at] = ((const Float4*)op.src)[token * (op.width / 4) + at];

    const float* logits = op.logits + (u64)token * op.experts;
    const float logit = logits[least(expert, op.experts - 1)];
    float score = sigmoid(logit);
    if (!op.sigmoid) {
        float top = minus_infinity(), sum = 0;
        for (int at = lane; at < op.experts; at += 32) top = max_or_nan(top, logits[at]);
        top = max_lanes(top);
        for (int at = lane; at < op.experts; at += 32) sum += expf(logits[at] - top);
        score = expf(logit - top) / sum_lanes(sum);
    }
    // A NaN must not upset the order, which makes addresses. It reaches the weights instead.
    float key = op.bias ? score + op.bias[least(expert, op.experts - 1)] : op.groups > 1 ? score : logit;
    keys[expert] = key = fmaxf(key, minus_infinity()), scores[expert] = score;
    sync_block();
    if (op.groups > 1) {
        const int size = op.experts / op.groups, group = least(expert / size, op.groups - 1);
        float first = minus_infinity(), second = first;
        for (int other = group * size; other < (group + 1) * size; other++)
            second = fmaxf(second, -fmaxf(-first, -keys[other])), first = fmaxf(first, keys[other]);
        const float own = first + second;
        if (expert == group * size) of_group[group] = own;
        sync_block();
        int place = 0;
        for (int other = 0; other < op.groups; other++) place += other < group ? of_group[other] >= own : of_group[other] > own;
        if (place >= op.groups_used) keys[expert] = key = minus_infinity();
        sync_block();
    }

    if (op.imposed) {
        if (expert < op.used) chosen[expert] = op.imposed[token * op.used + expert];
    } else if (expert < op.experts) {
        int place = 0;
#pragma unroll 8
        for (int other = 0; other < op.experts; other++) place += other < expert ? keys[other] >= key : keys[other] > key;
        if (place < op.used) chosen[place] = expert;
    }
    sync_block();

    if (warp_index() == 0) {
        float weight = lane < op.used ? scores[chosen[lane]] : 0;
        const float sum = sum_lanes(weight);
        weight = (op.normalized ? weight / most(1e-30f, sum) : weight) * op.scale;
        const int at = 2 * token * op.used + lane;
        if (lane < op.used) op.dst[at] = chosen[lane], op.dst[at + op.used] = weight;
        if (lane < op.used && op.log) op.log[token * op.used + lane] = chosen[lane];
    }
    if (!op.posted_inputs) return;
    sync_block();
    if (threadIdx.x == 0) fence_system();
}
