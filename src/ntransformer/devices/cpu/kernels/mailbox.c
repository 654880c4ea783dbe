// Runs the jobs that a GPU posts, for a whole pass. See program/mailbox.py.
// Split:  the caller polls, and is then thread 0 of the pool.
#define _GNU_SOURCE
#include <time.h>

#include "pool.h"

enum {
    // A GPU that takes longer than this is waiting for the link, and the cores are better given up.
    EAGER_NANOSECONDS = 2000000,
    NAP_NANOSECONDS = 20000,
    ROUSE_NANOSECONDS = 50000,
};

typedef struct {
    const Step *step;
    const Server *server;
    Served *so_far;
} Serving;

static void run(Serving *serving, const Call *calls, int count) {
    int64_t began = pool_now();
    nt_run(serving->step, calls, count, &(Cursor){0}, INT64_MAX / 2);
    serving->so_far->busy += pool_now() - began;
}

// Memory would stand idle until the next job comes, so its likely experts are read meanwhile.
static void warm_if_foreseen(Serving *serving) {
    const Server *server = serving->server;
    uint32_t job = __atomic_load_n(server->foreseen, __ATOMIC_ACQUIRE);
    if (!job || job == serving->so_far->warmed || job == serving->so_far->last) return;
    serving->so_far->warmed = job;
    WarmExperts op = {server->jobs[job].calls->op, server->foreseen + 1, server->posted};
    run(serving, &(Call){server->warm.kernel, &op}, 1);
}

// The job's number, or 0 if no more are expected.
static uint32_t await_job(Serving *serving) {
    const Server *server = serving->server;
    int64_t began = pool_now(), roused = 0;
    for (unsigned spin = 0;; spin++) {
        uint32_t expected = __atomic_load_n(server->expected, __ATOMIC_RELAXED);
        if (serving->so_far->served >= expected) return 0;
        uint32_t job = __atomic_load_n(server->posted, __ATOMIC_ACQUIRE);
        if (job) return job;
        warm_if_foreseen(serving);
        pool_relax();
        if (spin % 64) continue;
        int64_t time = pool_now();
        if (time - began > EAGER_NANOSECONDS) {
            nanosleep(&(struct timespec){0, NAP_NANOSECONDS}, NULL);
        } else if (time - roused > ROUSE_NANOSECONDS) {
            pool_rouse(serving->step->pool);
            roused = time;
        }
    }
}

static bool lacks_an_expert(const Experts *op, int rows) {
    for (int row = 0; row < rows; row++)
        for (int i = 0; i < op->used; i++) {
            float chosen = op->choices[(size_t)row * 2 * op->used + i];
            if (chosen >= 0 && chosen < op->count && !op->pointer_table[3 * (int)chosen])
                return true;
        }
    return false;
}

// Returns 0 once no more jobs are expected, or the number of one that wants an expert which is not
// in RAM. The caller then runs and answers that, and calls again.
EXPORT uint32_t nt_serve(const Step *step, const Server *server, Served *so_far) {
    Serving serving = {step, server, so_far};
    while ((so_far->last = await_job(&serving))) {
        const CallList *job = &server->jobs[so_far->last];
        __atomic_store_n(server->posted, 0, __ATOMIC_RELAXED);
        so_far->served++;
        if (job->is_experts && lacks_an_expert(job->calls->op, step->rows)) break;
        run(&serving, job->calls, job->count);
        __atomic_store_n(server->answered, so_far->last, __ATOMIC_RELEASE);
    }
    return so_far->last;
}
