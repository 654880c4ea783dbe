// dst[token] = the row of the token before it.
#include "history.cuh"

struct Recall {
    History history;
    float* dst;
};

KERNEL(HISTORY_THREADS, 1) recall(BY_VALUE Recall op) {
    walk_history<1, false>(op.history, [&](u64 token, const float (&inputs)[2]) {
        op.dst[token * op.history.width + own_channel()] = inputs[0];
    });
}
