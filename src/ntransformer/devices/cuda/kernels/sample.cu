// Ranks the best tokens of each row of logits, as `Draw` in program/batch.py defines them. A list
// that is short ends with token -1, and is empty if a logit is not finite.
// Split:  a block per row. A first pass finds a floor under which no token can be chosen; the few
//         above it go to shared memory, where top-k and top-p are thresholds found bit by bit.
//         Counts and masses are integers, so the order of the candidates cannot matter.
// Limit:  one SM's bandwidth.
#include "step.cuh"

struct alignas(8) Choice {
    int token;
    float score;
};

struct Sample {
    float* logits;
    const Draw* draws;
    Choice* choices;
    int vocabulary;
    int ranked;
};

constexpr int THREADS = 1024, MOST_CANDIDATES = 4096;

// Below this a token has no mass in 32 fractional bits, and the noise, at most 17, cannot save it.
constexpr float HOPELESS = -23;

struct Shared {
    u64 by_warp[THREADS / 32];
    u32 count, padding[3];
    float logits[MOST_CANDIDATES];
    int tokens[MOST_CANDIDATES];
};

// An integer that sorts as the float does. Adding zero makes -0 equal to 0.
DEVICE u32 rank_of(float value) {
    const u32 bits = as_bits(value + 0.0f);
    return bits >> 31 ? ~bits : bits | 0x80000000u;
}

DEVICE float value_of(u32 rank) { return as_float(rank >> 31 ? rank & 0x7fffffffu : ~rank); }

// The largest of these is the best score, and the lowest id among equals.
DEVICE u64 entry_of(float score, int token) { return (u64)rank_of(score) << 32 | (u32)~token; }

template <class Combine>
DEVICE u64 reduce(Shared& shared, u64 value, Combine combine) {
    const auto over_warp = [&](u64 v) {
#pragma unroll
        for (int mask = 16; mask; mask /= 2)
            v = combine(v, (u64)shuffle_xor((u32)(v >> 32), mask) << 32 | shuffle_xor((u32)v, mask));
        return v;
    };
    value = over_warp(value);
    sync_block();
    if (threadIdx.x % 32 == 0) shared.by_warp[threadIdx.x / 32] = value;
    sync_block();
    return over_warp(shared.by_warp[threadIdx.x % 32]);
}

// The largest rank at which `enough` still holds.
template <class Enough>
DEVICE u32 highest_rank(Enough enough) {
    u32 rank = 0;
    for (u32 bit = 1u << 31; bit; bit >>= 1)
        if (enough(rank | bit)) rank |= bit;
    return rank;
}

DEVICE float gumbel_noise(u64 key, int token) {
    u64 h = key + (u64)(token + 1) * 0x9e3779b97f4a7c15ull;
    h = (h ^ h >> 30) * 0xbf58476d1ce4e5b9ull;
    h = (h ^ h >> 27) * 0x94d049bb133111ebull;
    h ^= h >> 31;
    return -logf(-logf(((float)(u32)(h >> 41) + 0.5f) * (1.0f / (1 << 23))));
}

KERNEL(THREADS, 1) sample(BY_VALUE Sample op) {
    await_previous_kernel();
    Shared& shared = *(Shared*)shared_memory();
    const Draw& draw = op.draws[blockIdx.x];
    float* logits = op.logits + (u64)blockIdx.x * op.vocabulary;
    const auto larger = [](u64 a, u64 b) { return most(a, b); };
    const auto sum = [](u64 a, u64 b) { return a + b; };

    if ((int)threadIdx.x < draw.penalized_count) {
        float& logit = logits[draw.penalized[threadIdx.x]];
        logit = logit > 0 ? logit / draw.penalty : logit * draw.penalty;
    }
    if (threadIdx.x == 0) shared.count = 0;
    sync_block();

    float own = minus_infinity(), poison = 0;
    int own_token = 0;
#pragma unroll 16
    for (int token = threadIdx.x; token < op.vocabulary; token += THREADS) {
        const float logit = logits[token];
        poison = fmaf(logit, 0, poison);
        if (logit > own) own = logit, own_token = token;
    }
    const bool broken = count_in_block(poison != 0);
    const u64 best = reduce(shared, entry_of(own, own_token), larger);
    Choice* choices = op.choices + blockIdx.x * op.ranked;
    const bool greedy = draw.temperature <= 0;
    if (broken || (greedy && op.ranked == 1)) {
        if (threadIdx.x == 0) choices[0] = {broken ? -1 : (int)~(u32)best, 0};
        return;
    }

    const float largest = value_of((u32)(best >> 32)), temperature = greedy ? 1 : draw.temperature;
    const int wanted_k = greedy ? op.ranked : draw.top_k, top_k = wanted_k < op.vocabulary ? wanted_k : 0;
    u32 floor = greedy ? 0 : rank_of(fmaf(HOPELESS, temperature, largest));
    // The k-th best of the threads' own best tokens is no better than the k-th best of all.
    if (top_k && top_k <= THREADS)
        floor = most(floor, highest_rank([&](u32 rank) { return count_in_block(rank_of(own) >= rank) >= top_k; }));

#pragma unroll 8
    for (int token = threadIdx.x; token < op.vocabulary; token += THREADS) {
        const float logit = logits[token];
        if (rank_of(logit) < floor) continue;
        const u32 place = atomic_add(&shared.count, 1);
        if (place < MOST_CANDIDATES) shared.logits[place] = logit, shared.tokens[place] = token;
    }
    sync_block();
    const bool listed = shared.count <= MOST_CANDIDATES;
    const int candidates = listed ? shared.count : op.vocabulary;

    const auto over_those_above = [&](u32 rank, auto combine, auto measure) {
        u64 total = 0;
        for (int i = threadIdx.x; i < candidates; i += THREADS) {
            const float logit = listed ? shared.logits[i] : logits[i];
            if (rank_of(logit) >= most(rank, floor))
                total = combine(total, measure((logit - largest) / temperature, listed ? shared.tokens[i] : i));
        }
        return reduce(shared, total, combine);
    };
    const auto one = [](float, int) { return (u64)1; };
    const auto mass = [](float z, int) { return (u64)(expf(z) * 4294967296.0f); };

    if (!greedy && top_k && top_k < candidates)
        floor = most(floor, highest_rank([&](u32 rank) { return over_those_above(rank, sum, one) >= (u64)top_k; }));
    if (!greedy && draw.top_p < 1) {
        const u64 wanted = most((u64)1, (u64)((double)over_those_above(0, sum, mass) * draw.top_p));
        floor = most(floor, highest_rank([&](u32 rank) { return over_those_above(rank, sum, mass) >= wanted; }));
    }
    u64 previous = ~0ull;
    for (int place = 0; place < op.ranked && previous; place++) {
        previous = over_those_above(0, larger, [&](float z, int token) {
            if (!greedy && expf(z) < draw.min_p) return (u64)0;
            const u64 entry = entry_of(greedy ? z : z + gumbel_noise(draw.key, token), token);
            return entry < previous ? entry : 0;
        });
        if (threadIdx.x == 0) choices[place] = {(int)~(u32)previous, value_of((u32)(previous >> 32)) * temperature};
    }
}
