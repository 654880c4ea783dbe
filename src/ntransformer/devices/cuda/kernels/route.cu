// Chooses each token's experts, and gives the host the token and the choices if it wants them.
// Split:  a block per token, a thread per expert. An expert's place is the number that beat it,
//         and only those are compared that are no worse than the `used`th best of the lanes' best.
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
    int candidates[ROUTE_THREADS], chosen[32];
    u32 count;
};

KERNEL(ROUTE_THREADS, 1) route(BY_VALUE Route op) {
    await_previous_kernel();
    allow_next_kernel();
    const int token = blockIdx.x, expert = threadIdx.x, lane = threadIdx.x % 32;
    auto& [keys, scores, of_group, candidates, chosen, count] = *(RouteShared*)shared_memory();
    if (op.posted_inputs)
        for (int at = threadIdx.x; at < op.width / 4; at += ROUTE_THREADS)
            ((Float4*)op.posted_inputs)[token * (op.width / 4) + at] = ((const Float4*)op.src)[token * (op.width / 4) + at];

    const float* logits = op.logits + (u64)token * op.experts;
    const float logit = logits[least(expert, op.experts - 1)];
    float score = sigmoid(logit);
    if (!op.sigmoid) {
        float top = minus_infinity(), sum = 0;
#pragma unroll 8
        for (int at = lane; at < op.experts; at += 32) top = max_or_nan(top, logits[at]);
        of_group[expert] = score = expf(logit - max_lanes(top));
        sync_block();
#pragma unroll 8
        for (int at = lane; at < op.experts; at += 32) sum += of_group[at];
        score /= sum_lanes(sum);
    }
    // A NaN must not upset the order, which makes addresses. It reaches the weights instead.
    float key = op.bias ? score + op.bias[least(expert, op.experts - 1)] : op.groups > 1 ? score : logit;
    keys[expert] = key = fmaxf(key, minus_infinity()), scores[expert] = score;
    if (expert == 0) count = 0;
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
    } else {
        float best = minus_infinity();
#pragma unroll 8
        for (int at = lane; at < op.experts; at += 32) best = fmaxf(best, keys[at]);
        int better = 0;
#pragma unroll
        for (int other = 0; other < 32; other++) better += as_float(shuffle(as_bits(best), other)) > key;
        const bool is_candidate = expert < op.experts && better < op.used;
        if (is_candidate) candidates[atomic_add(&count, 1)] = expert;
        sync_block();
        int place = 0;
#pragma unroll 4
        for (u32 i = 0; is_candidate && i < count; i++) {
            const int other = candidates[i];
            place += other < expert ? keys[other] >= key : keys[other] > key;
        }
        if (is_candidate && place < op.used) chosen[place] = expert;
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
