// The process that runs capi/worker.py, and the frames exchanged with it.
// A frame is a kind of one byte, a length of eight, and that many bytes.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <sys/types.h>

enum { OPTION = 'O', LOAD = 'L', GENERATE = 'G', STREAM = 'S', MORE = 'M', HALT = 'H' };
enum { PIECE = 'P', DONE = 'D', FAILED = 'F' };

enum { ERROR_BYTES = 2048 };

typedef struct {
    pid_t pid;  // 0 while there is no process.
    pid_t parent;
    int socket;
} Worker;

typedef struct {
    char kind;
    size_t size;
    char *bytes;  // With a NUL after them. The receiver frees them.
} Frame;

bool worker_start(Worker *worker, char error[ERROR_BYTES]);
bool worker_send(const Worker *worker, char kind, const char *bytes, size_t size);
bool worker_receive(const Worker *worker, Frame *frame);

// Returns the status that waitpid gave, or 0 if the host has reaped the process itself.
int worker_stop(Worker *worker);
