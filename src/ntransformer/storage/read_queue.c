// The queue behind read_queue.py. Its threads stay in here from one direct read to the next, since
// the drive would stand idle for as long as they waited for the interpreter's lock.
// Python owns all memory, and keeps a job until `nt_reads_wait` has said that it has ended.
#include <errno.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>
#include <time.h>
#include <unistd.h>

#define EXPORT __attribute__((visibility("default")))

enum { BLOCK = 4096, SECOND = 1000000000 };
enum { UNDER_WAY, READ, DROPPED };

// With a descriptor of -1 it is the caller's to read.
typedef struct {
    int64_t descriptor, offset, needed, address;
} Chunk;

// In its line while it has chunks that no thread has claimed. Zeroed, it has ended.
typedef struct Job {
    struct Job *before, *after;
    const Chunk *chunks;
    int count, claimed, unfinished;
    bool early, dropped;
} Job;

typedef struct {
    pthread_mutex_t mutex;
    pthread_cond_t work, ended;
    Job lines[2]; // the heads of two rings, by `early`
    int early_room;
    bool closed;
} Queue;

// What a thread holds. `error` is that of a direct read, or 0 if the file ended too soon.
typedef struct {
    int64_t job, index, error;
} Turn;

EXPORT const int nt_reads_queue_bytes = sizeof(Queue), nt_reads_job_bytes = sizeof(Job);

static Job *next_job(Queue *queue) {
    for (int early = 0; early <= (queue->early_room > 0); early++)
        if (queue->lines[early].after != &queue->lines[early]) return queue->lines[early].after;
    return NULL;
}

// Returns the first of them.
static int claim(Job *job, int count) {
    if ((job->claimed += count) == job->count) {
        job->before->after = job->after;
        job->after->before = job->before;
    }
    return job->claimed - count;
}

static void finish(Queue *queue, Job *job, int count) {
    if (!(job->unfinished -= count)) pthread_cond_broadcast(&queue->ended);
}

static bool read_whole(Chunk chunk, int64_t *error) {
    int64_t room = (chunk.needed + BLOCK - 1) / BLOCK * BLOCK;
    for (int64_t done = 0; done < chunk.needed;) {
        char *to = (char *)(intptr_t)chunk.address + done;
        ssize_t count = pread((int)chunk.descriptor, to, (size_t)(room - done), chunk.offset + done);
        *error = count < 0 ? errno : 0;
        if (count > 0) done += count;
        else if (*error != EINTR) return false;
    }
    return true;
}

EXPORT void nt_reads_open(Queue *queue, int most_early) {
    pthread_mutex_init(&queue->mutex, NULL);
    pthread_cond_init(&queue->work, NULL);
    pthread_cond_init(&queue->ended, NULL);
    for (Job *head = queue->lines; head < queue->lines + 2; head++) head->before = head->after = head;
    queue->early_room = most_early;
}

// Returns false if the queue has been closed.
EXPORT bool nt_reads_submit(Queue *queue, Job *job, const Chunk *chunks, int count, bool early) {
    pthread_mutex_lock(&queue->mutex);
    bool is_open = !queue->closed;
    if (is_open && count) {
        Job *head = &queue->lines[early];
        *job = (Job){head->before, head, chunks, count, 0, count, early, false};
        job->before->after = head->before = job;
        if (next_job(queue)) pthread_cond_signal(&queue->work);
    }
    pthread_mutex_unlock(&queue->mutex);
    return is_open;
}

// Ends the turn, if it holds a chunk, and reads on. Returns true with a chunk that it has not read
// whole, and false once the queue is closed and empty.
EXPORT bool nt_reads_serve(Queue *queue, Turn *turn) {
    for (Job *job = (Job *)(intptr_t)turn->job;;) {
        pthread_mutex_lock(&queue->mutex);
        if (job) {
            queue->early_room += job->early;
            finish(queue, job, 1);
        }
        while (!(job = next_job(queue)) && !queue->closed)
            pthread_cond_wait(&queue->work, &queue->mutex);
        if (job) {
            queue->early_room -= job->early;
            *turn = (Turn){.job = (intptr_t)job, .index = claim(job, 1)};
            // Each wakes the next, so that the caller pays for only one.
            if (next_job(queue)) pthread_cond_signal(&queue->work);
        }
        pthread_mutex_unlock(&queue->mutex);
        if (!job) return false;
        Chunk chunk = job->chunks[turn->index];
        if (chunk.descriptor < 0 || !read_whole(chunk, &turn->error)) return true;
    }
}

// Returns how the job stands, after so long at most.
EXPORT int nt_reads_wait(Queue *queue, const Job *job, int nanoseconds) {
    struct timespec until;
    clock_gettime(CLOCK_REALTIME, &until);
    int64_t sum = (int64_t)until.tv_nsec + nanoseconds;
    until = (struct timespec){until.tv_sec + sum / SECOND, sum % SECOND};
    pthread_mutex_lock(&queue->mutex);
    while (job->unfinished && nanoseconds)
        if (pthread_cond_timedwait(&queue->ended, &queue->mutex, &until)) break;
    int state = job->unfinished ? UNDER_WAY : job->dropped ? DROPPED : READ;
    pthread_mutex_unlock(&queue->mutex);
    return state;
}

// The chunks that no thread has claimed will not be read.
EXPORT void nt_reads_drop(Queue *queue, Job *job) {
    pthread_mutex_lock(&queue->mutex);
    int count = job->count - job->claimed;
    if (count) {
        job->dropped = true;
        claim(job, count);
        finish(queue, job, count);
    }
    pthread_mutex_unlock(&queue->mutex);
}

EXPORT void nt_reads_close(Queue *queue) {
    pthread_mutex_lock(&queue->mutex);
    queue->closed = true;
    pthread_cond_broadcast(&queue->work);
    pthread_mutex_unlock(&queue->mutex);
}
