// The functions of ntransformer.h. Each is one request to the engine's worker.
#define _GNU_SOURCE
#include <limits.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "worker.h"

#pragma GCC visibility push(default)
#include "../include/ntransformer.h"
#pragma GCC visibility pop

// Options are kept here and sent with each request, so that they outlive a worker.
typedef struct Option {
    struct Option *next;
    char *value;
    char name[];
} Option;

typedef struct {
    int32_t vocabulary, layers, width;
} Sizes;

typedef struct {
    pthread_mutex_t turn;
    Worker worker;
    Option *options;
    Sizes sizes;
    char error[ERROR_BYTES];
} Engine;

typedef struct {
    int32_t max_tokens, top_k;
    float temperature, top_p;
} Sampling;

typedef struct {
    char kind;
    Sampling sampling;
    const char *text;
    const char *value;
    nt_text_callback_t callback;
    void *user;
} Request;

static bool fail(Engine *engine, const char *message) {
    snprintf(engine->error, ERROR_BYTES, "%s", message);
    return false;
}

static bool lose_worker(Engine *engine) {
    int status = worker_stop(&engine->worker);
    engine->sizes = (Sizes){0};
    if (WIFSIGNALED(status))
        snprintf(engine->error, ERROR_BYTES,
                 "The engine's process was ended by signal %d. Load the model again; if memory "
                 "ran out, with a lower \"ram\".",
                 WTERMSIG(status));
    else
        fail(engine, "The engine's process has ended. See stderr, and check that "
                     "NTRANSFORMER_PYTHON names the Python in which ntransformer is installed.");
    return false;
}

static void put(FILE *body, const char *text) { fwrite(text, 1, strlen(text) + 1, body); }

// The sampling, then strings: the current folder, the text, the value, and each option's two.
static char *encode(const Engine *engine, const Request *request, size_t *size) {
    char *bytes = NULL, folder[PATH_MAX];
    FILE *body = open_memstream(&bytes, size);
    if (!body) return NULL;
    fwrite(&request->sampling, sizeof(Sampling), 1, body);
    put(body, getcwd(folder, sizeof folder) ? folder : "/");
    put(body, request->text);
    put(body, request->value ? request->value : "");
    for (const Option *option = engine->options; option; option = option->next) {
        put(body, option->name);
        put(body, option->value);
    }
    bool failed = ferror(body);
    if (fclose(body) == 0 && !failed) return bytes;
    free(bytes);
    return NULL;
}

static bool exchange(Engine *engine, const Request *request, Frame *reply) {
    Worker *worker = &engine->worker;
    if (worker->pid && worker->parent != getpid()) {
        worker_stop(worker);
        engine->sizes = (Sizes){0};
    }
    if (!worker->pid && !worker_start(worker, engine->error)) return false;

    size_t size;
    char *bytes = encode(engine, request, &size);
    if (!bytes) return fail(engine, "Out of memory.");
    bool alive = worker_send(worker, request->kind, bytes, size);
    free(bytes);
    while (alive && worker_receive(worker, reply)) {
        if (reply->kind == DONE) return true;
        if (reply->kind == FAILED) {
            fail(engine, reply->bytes);
            free(reply->bytes);
            return false;
        }
        bool more = request->callback && request->callback(reply->bytes, request->user) == 0;
        free(reply->bytes);
        alive = worker_send(worker, more ? MORE : HALT, NULL, 0);
    }
    return lose_worker(engine);
}

static bool store_option(Engine *engine, const char *name, const char *value) {
    Option *added = NULL;
    if (value) {
        added = malloc(sizeof(Option) + strlen(name) + strlen(value) + 2);
        if (!added) return fail(engine, "Out of memory.");
        added->value = strcpy(stpcpy(added->name, name) + 1, value);
    }
    Option **place = &engine->options;
    while (*place && strcmp((*place)->name, name) != 0) place = &(*place)->next;
    Option *rest = *place ? (*place)->next : NULL;
    free(*place);
    if (added) added->next = rest;
    *place = added ? added : rest;
    return true;
}

static bool perform(Engine *engine, const Request *request, Frame *reply) {
    if (!request->text) return fail(engine, "A name, path or prompt is NULL. Pass a string.");
    if (request->kind == STREAM && !request->callback)
        return fail(engine, "The callback is NULL. Pass one, or call nt_engine_generate.");
    if (request->kind == LOAD) engine->sizes = (Sizes){0};
    if (!exchange(engine, request, reply)) return false;
    if (request->kind == LOAD && reply->size == sizeof(Sizes))
        memcpy(&engine->sizes, reply->bytes, sizeof(Sizes));
    if (request->kind == OPTION && !store_option(engine, request->text, request->value)) {
        free(reply->bytes);
        return false;
    }
    return true;
}

// The bytes of the reply, or NULL.
static char *call(Engine *engine, Request request) {
    if (!engine) return NULL;
    if (pthread_mutex_lock(&engine->turn) != 0) {
        fail(engine, "A callback cannot use the engine that called it. Use another engine.");
        return NULL;
    }
    Frame reply;
    bool done = perform(engine, &request, &reply);
    if (done) engine->error[0] = '\0';
    pthread_mutex_unlock(&engine->turn);
    return done ? reply.bytes : NULL;
}

static int status_of(char *reply) {
    int status = reply ? 0 : -1;
    free(reply);
    return status;
}

nt_engine_t nt_engine_create(void) {
    Engine *engine = calloc(1, sizeof(Engine));
    if (!engine) return NULL;
    pthread_mutexattr_t kind;
    pthread_mutexattr_init(&kind);
    pthread_mutexattr_settype(&kind, PTHREAD_MUTEX_ERRORCHECK);
    pthread_mutex_init(&engine->turn, &kind);
    pthread_mutexattr_destroy(&kind);
    return engine;
}

void nt_engine_destroy(nt_engine_t handle) {
    Engine *engine = handle;
    if (!engine) return;
    worker_stop(&engine->worker);
    while (engine->options) store_option(engine, engine->options->name, NULL);
    pthread_mutex_destroy(&engine->turn);
    free(engine);
}

int nt_engine_set_option(nt_engine_t engine, const char *name, const char *value) {
    return status_of(call(engine, (Request){.kind = OPTION, .text = name, .value = value}));
}

int nt_engine_load(nt_engine_t engine, const char *path) {
    return status_of(call(engine, (Request){.kind = LOAD, .text = path}));
}

char *nt_engine_generate(nt_engine_t engine, const char *prompt, int max_tokens, float temperature,
                         int top_k, float top_p) {
    Sampling sampling = {max_tokens, top_k, temperature, top_p};
    return call(engine, (Request){.kind = GENERATE, .sampling = sampling, .text = prompt});
}

int nt_engine_stream(nt_engine_t engine, const char *prompt, int max_tokens, float temperature,
                     int top_k, float top_p, nt_text_callback_t callback, void *user) {
    Sampling sampling = {max_tokens, top_k, temperature, top_p};
    return status_of(call(engine, (Request){STREAM, sampling, prompt, NULL, callback, user}));
}

void nt_free(char *text) { free(text); }

const char *nt_engine_error(nt_engine_t engine) {
    return engine ? ((Engine *)engine)->error : "The engine is NULL. Call nt_engine_create.";
}

static Sizes sizes_of(const Engine *engine) { return engine ? engine->sizes : (Sizes){0}; }

int nt_engine_vocab_size(nt_engine_t engine) { return sizes_of(engine).vocabulary; }
int nt_engine_n_layers(nt_engine_t engine) { return sizes_of(engine).layers; }
int nt_engine_hidden_size(nt_engine_t engine) { return sizes_of(engine).width; }
