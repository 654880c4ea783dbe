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
    uint32_t served, last, warmed; // a count of jobs, and the numbers of two
    int64_t busy;
} Serving;

static void run(Serving *serving, const Call *calls, int count) {
    int64_t began = pool_now();
    nt_run(serving->step, calls, count, &(Cursor){0}, INT64_MAX / 2);
    serving->busy += pool_now() - began;
}

// Memory would stand idle until the next job comes, so its likely experts are read meanwhile.
static void warm_if_foreseen(Serving *serving) {
    const Server *server = serving->server;
    uint32_t job = __atomic_load_n(server->foreseen, __ATOMIC_ACQUIRE);
    if (!job || job == serving->warmed || job == serving->last) return;
    serving->warmed = job;
    WarmExperts op = {server->jobs[job].calls->op, server->foreseen + 1, server->posted};
    run(serving, &(Call){server->warm.kernel, &op}, 1);
}

// The job's number, or 0 if no more are expected.
static uint32_t await_job(Serving *serving) {
    const Server *server = serving->server;
    int64_t began = pool_now(), roused = 0;
    for (unsigned spin = 0;; spin++) {
        if (serving->served >= __atomic_load_n(server->expected, __ATOMIC_RELAXED)) return 0;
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

// Returns the nanoseconds that it spent on jobs, and on reading ahead for them.
EXPORT int64_t nt_serve(const Step *step, const Server *server) {
    Serving serving = {.step = step, .server = server};
    for (; (serving.last = await_job(&serving)); serving.served++) {
        __atomic_store_n(server->posted, 0, __ATOMIC_RELAXED);
        run(&serving, server->jobs[serving.last].calls, server->jobs[serving.last].count);
        __atomic_store_n(server->answered, serving.last, __ATOMIC_RELEASE);
    }
    return serving.busy;
}
