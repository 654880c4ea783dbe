// Ranks the best tokens of each row of logits, as `SamplingParams` in batch.py defines them. A list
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
    const SamplingParams* draws;
    Choice* choices;
    int vocabulary;
    int ranked;
};

constexpr int SAMPLE_THREADS = 1024, THREADS = SAMPLE_THREADS, MOST_CANDIDATES = 4096;

// Up to so many, comparing each with each is quicker than the block's many reductions.
constexpr int FEW_CANDIDATES = 128;

// Below this a token has no mass in 32 fractional bits, and the noise, at most 17, cannot save it.
constexpr float HOPELESS = -23;

struct SampleShared {
    u64 by_warp[32], entries[FEW_CANDIDATES];
    u32 count;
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
DEVICE u64 reduce(SampleShared& shared, u64 value, Combine combine) {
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

DEVICE void rank_tokens(const Sample& op, const SamplingParams& draw, const float* logits, SampleShared& shared) {
    const auto larger = [](u64 a, u64 b) { return most(a, b); };
    const auto sum = [](u64 a, u64 b) { return a + b; };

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

    constexpr int BATCH = 24;
    for (int first = threadIdx.x; first < op.vocabulary && rank_of(own) >= floor; first += BATCH * THREADS) {
        float ahead[BATCH];
#pragma unroll
        for (int i = 0; i < BATCH; i++) ahead[i] = logits[least(first + i * THREADS, op.vocabulary - 1)];
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
            if (rank_of(ahead[i]) < floor || first + i * THREADS >= op.vocabulary) continue;
            const u32 place = atomic_add(&shared.count, 1);
            if (place >= MOST_CANDIDATES) own = minus_infinity();  // The list is of no use now.
            else shared.logits[place] = ahead[i], shared.tokens[place] = first + i * THREADS;
        }
    }
    sync_block();
    const bool listed = shared.count <= MOST_CANDIDATES;
    const int candidates = listed ? shared.count : op.vocabulary;

    // Visits every `stride`-th candidate that reaches both the rank and the floor.
    const auto for_those_above = [&](u32 rank, int first, int stride, auto visit) {
        for (int i = first; i < candidates; i += stride) {
            const float logit = listed ? shared.logits[i] : logits[i];
            if (rank_of(logit) >= most(rank, floor)) visit((logit - largest) / temperature, listed ? shared.tokens[i] : i);
        }
    };
    const auto total_above = [&](u32 rank, int first, int stride, auto measure) {
        u64 total = 0;
        for_those_above(rank, first, stride, [&](float z, int) { total += measure(z); });
        return total;
    };
    const auto over_block = [&](u32 rank, auto measure) { return reduce(shared, total_above(rank, threadIdx.x, THREADS, measure), sum); };
    const auto raise_floor = [&](u64 wanted, auto measure) {
        if (candidates > FEW_CANDIDATES) {
            floor = most(floor, highest_rank([&](u32 rank) { return over_block(rank, measure) >= wanted; }));
        } else {
            const u32 rank = (int)threadIdx.x < candidates ? rank_of(shared.logits[threadIdx.x]) : 0;
            floor = reduce(shared, rank > floor && total_above(rank, 0, 1, measure) >= wanted ? rank : floor, larger);
        }
    };
    const auto mass = [](float z) { return (u64)(expf(z) * 4294967296.0f); };
    if (!greedy && top_k && top_k < candidates) raise_floor(top_k, [](float) { return (u64)1; });
    if (!greedy && draw.top_p < 1) raise_floor(most((u64)1, (u64)((double)over_block(0, mass) * draw.top_p)), mass);

    const auto entry_for = [&](float z, int token) {
        if (!greedy && draw.min_p > 0 && expf(z) < draw.min_p) return (u64)0;
        return entry_of(greedy ? z : z + gumbel_noise(draw.key, token), token);
    };
    const auto choice_of = [&](u64 entry) { return Choice{(int)~(u32)entry, value_of((u32)(entry >> 32)) * temperature}; };
    if (candidates <= FEW_CANDIDATES) {
        u64 entry = 0;
        for_those_above(0, threadIdx.x, THREADS, [&](float z, int token) { entry = entry_for(z, token); });
        if ((int)threadIdx.x < candidates) shared.entries[threadIdx.x] = entry;
        const int kept = count_in_block(entry);
        int place = 0;
        for (int i = 0; entry && i < candidates; i++) place += shared.entries[i] > entry;
        if (entry && place < op.ranked) choices[place] = choice_of(entry);
        if (threadIdx.x == 0 && kept < op.ranked) choices[kept] = choice_of(0);
        return;
    }

    // A thread holds its three best, so it seldom has to work out its tokens' noise again.
    u64 previous = ~0ull, first = 0, second = 0, third = 0;
    for (int place = 0, held = 0; place < op.ranked && previous; place++) {
        if (!held) {
            held = 3;
            for_those_above(0, threadIdx.x, THREADS, [&](float z, int token) {
                const u64 entry = entry_for(z, token);
                if (entry >= previous || entry < third) return;
                third = least(entry, second), second = most(second, least(entry, first)), first = most(first, entry);
            });
        }
        previous = reduce(shared, first, larger);
        if (first == previous) first = second, second = third, third = 0, held--;
        if (threadIdx.x == 0) choices[place] = choice_of(previous);
    }
}

KERNEL(THREADS, 1) sample(BY_VALUE Sample op) {
    await_previous_kernel();
    SampleShared& shared = *(SampleShared*)shared_memory();
    const SamplingParams& draw = op.draws[blockIdx.x];
    float* logits = op.logits + (u64)blockIdx.x * op.vocabulary;
    // Penalties are applied in place, and taken back for whoever reads the logits afterwards.
    const bool penalizes = (int)threadIdx.x < draw.penalized_count;
    const float logit = penalizes ? logits[draw.penalized[threadIdx.x]] : 0;
    if (penalizes) logits[draw.penalized[threadIdx.x]] = logit > 0 ? logit / draw.penalty : logit * draw.penalty;
    if (threadIdx.x == 0) shared.count = 0;
    sync_block();
    rank_tokens(op, draw, logits, shared);
    sync_block();
    if (penalizes) logits[draw.penalized[threadIdx.x]] = logit;
}
