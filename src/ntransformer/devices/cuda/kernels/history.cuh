// Takes a `History` of LENGTH rows along a walk.
// Split:  a thread per channel, walk and segment of a chain. The first segment alone touches the
//         slots, since the one that it reads may be the one that is written.   Limit: latency.
#pragma once
#include "recurrent.cuh"

constexpr int HISTORY_THREADS = 128;

struct History {
    Recurrent state;
    const float* src;  // Null for zeros.
    int src_width;
    int width;
};

DEVICE int own_channel() { return blockIdx.x * HISTORY_THREADS + threadIdx.x; }

// Calls `visit(token, inputs)` for the walk's own tokens; `inputs` has the history and then the token's
// value. With KEEPS, the values go to the slots or the journal.
template <int LENGTH, bool KEEPS, class Visit>
DEVICE void walk_history(const History& op, Visit visit) {
    const int channel = own_channel();
    const Walker walk(op.state, channel);
    const int segment = walk.journal || gridDim.z == 1 ? walk.length : most(LENGTH, divide_up(walk.length, gridDim.z));
    const int own_first = blockIdx.z * segment, own_end = least(own_first + segment, walk.length);
    if (own_first >= walk.length || channel >= op.width) return await_previous_kernel();
    float inputs[LENGTH + 1] = {};
    const auto push = [&](float value) {
#pragma unroll
        for (int age = 0; age < LENGTH; age++) inputs[age] = inputs[age + 1];
        inputs[LENGTH] = value;
    };
#pragma unroll
    for (int age = 0; age < LENGTH; age++)
        if (walk.source && !own_first) inputs[age + 1] = walk.in_slot(walk.source)[age * op.width];
    for (int step = most(0, walk.journaled - LENGTH); step < walk.journaled; step++) push(walk.in_journal(step)[channel]);
    await_previous_kernel();
    allow_next_kernel();

    const auto value_of = [&](int token) { return op.src ? op.src[(u64)token * op.src_width + channel] : 0; };
    const auto skip = [&](int first, int end) {
        for (int step = most(first, end - LENGTH); step < end; step++) push(value_of(walk.token(step)));
    };
    constexpr int BATCH = 8;
    const auto advance = [&](int first, int end) {
        for (; first < end; first += BATCH) {
            int tokens[BATCH];
            float ahead[BATCH];
#pragma unroll
            for (int i = 0; i < BATCH; i++) tokens[i] = walk.token(least(first + i, end - 1));
#pragma unroll
            for (int i = 0; i < BATCH; i++) ahead[i] = value_of(tokens[i]);
            if (!walk.journal && first + BATCH <= end) {
                // Without branches, a prompt's tokens overlap.
#pragma unroll
                for (int i = 0; i < BATCH; i++) push(ahead[i]), visit((u64)tokens[i], inputs);
                continue;
            }
#pragma unroll
            for (int i = 0; i < BATCH; i++) {
                if (first + i >= end) break;
                push(ahead[i]);
                if (first + i < walk.borrowed) continue;
                visit((u64)tokens[i], inputs);
                if (KEEPS && walk.journal) walk.in_journal(first + i)[channel] = ahead[i];
            }
        }
    };
    if (own_first) return skip(0, own_first), advance(own_first, own_end);
    const auto cross = [&](int first, int end) { advance(first, least(end, own_end)), skip(most(first, own_end), end); };
    walk.run(cross, [&](float* stored) {
#pragma unroll
        for (int age = 0; KEEPS && age < LENGTH; age++) stored[age * op.width] = inputs[age + 1];
    });
}
