// Keeps each token's row for `recall`.
#include "history.cuh"

struct Remember {
    History history;
};

KERNEL(HISTORY_THREADS, 1) remember(BY_VALUE Remember op) {
    walk_history<1, true>(op.history, [](u64, const float (&)[2]) {});
}
