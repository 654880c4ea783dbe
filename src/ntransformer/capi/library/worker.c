// A process, not an embedded interpreter: that would need a shared libpython, which many Pythons
// lack, and would clash with a host that is a Python already.
#define _GNU_SOURCE
#include "worker.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <spawn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

enum { CHANNEL = 3 };

static const char PROGRAM[] = "import sys\n"
                              "if sys.argv[1] not in sys.path: sys.path.insert(0, sys.argv[1])\n"
                              "from ntransformer.capi.worker import main\n"
                              "main()";

// The folder that holds the package. Found at load, since the path may be relative.
static char root[PATH_MAX];

static char *last_part(char *path) {
    char *slash = strrchr(path, '/');
    return slash ? slash + 1 : path;
}

static void go_up(char *path, int levels) {
    for (char *slash; levels-- && (slash = strrchr(path, '/'));) *slash = '\0';
}

__attribute__((constructor)) static void find_root(void) {
    Dl_info self;
    if (dladdr(PROGRAM, &self) && realpath(self.dli_fname, root)) go_up(root, 3);
}

// A package in PREFIX/lib/python3.N/site-packages belongs to PREFIX/bin/python3.N, or, after
// `pip install --user`, to the python3.N on the PATH.
static const char *find_python(char path[PATH_MAX]) {
    const char *chosen = getenv("NTRANSFORMER_PYTHON");
    if (chosen && *chosen) return chosen;
#ifdef CHECKOUT_PYTHON
    if (access(CHECKOUT_PYTHON, X_OK) == 0) return CHECKOUT_PYTHON;
#endif
    char prefix[PATH_MAX], name[32];
    strcpy(prefix, root);
    go_up(prefix, 1);
    if (strncmp(last_part(prefix), "python3.", 8) != 0) return "python3";
    snprintf(name, sizeof name, "%.31s", last_part(prefix));
    go_up(prefix, 2);
    bool fits = snprintf(path, PATH_MAX, "%s/bin/%s", prefix, name) < PATH_MAX;
    return fits && access(path, X_OK) == 0 ? path : strcpy(path, name);
}

// In a group of its own, the process is spared the Ctrl-C that is meant for its host.
static int spawn(pid_t *pid, const char *python, int channel) {
    posix_spawn_file_actions_t files;
    posix_spawn_file_actions_init(&files);
    posix_spawn_file_actions_adddup2(&files, channel, CHANNEL);
    posix_spawn_file_actions_addopen(&files, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
    posix_spawn_file_actions_addopen(&files, STDOUT_FILENO, "/dev/null", O_WRONLY, 0);

    sigset_t none, all;
    sigemptyset(&none);
    sigfillset(&all);
    posix_spawnattr_t manner;
    posix_spawnattr_init(&manner);
    posix_spawnattr_setsigmask(&manner, &none);
    posix_spawnattr_setsigdefault(&manner, &all);
    posix_spawnattr_setflags(
        &manner, POSIX_SPAWN_SETPGROUP | POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETSIGDEF);

    // -E and -P: the host's PYTHONHOME, PYTHONPATH and folder may be meant for another Python.
    char *arguments[] = {(char *)python, "-E", "-P", "-Xutf8", "-c", (char *)PROGRAM, root, NULL};
    int failure = posix_spawnp(pid, python, &files, &manner, arguments, environ);
    posix_spawnattr_destroy(&manner);
    posix_spawn_file_actions_destroy(&files);
    return failure;
}

// A host that has closed its standard streams would otherwise get the socket in their place.
static int move_up(int descriptor) {
    int moved = fcntl(descriptor, F_DUPFD_CLOEXEC, CHANNEL + 1);
    close(descriptor);
    return moved;
}

bool worker_start(Worker *worker, char error[ERROR_BYTES]) {
    int ends[2] = {-1, -1};
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) == 0) {
        ends[0] = move_up(ends[0]);
        ends[1] = move_up(ends[1]);
    }
    char path[PATH_MAX];
    const char *python = find_python(path);
    pid_t pid = 0;
    int failure = ends[0] < 0 || ends[1] < 0 ? EMFILE : spawn(&pid, python, ends[1]);
    if (ends[1] >= 0) close(ends[1]);
    if (failure) {
        if (ends[0] >= 0) close(ends[0]);
        snprintf(error, ERROR_BYTES,
                 "Cannot start %.1024s: %s. Set NTRANSFORMER_PYTHON to the Python in which "
                 "ntransformer is installed.",
                 python, strerror(failure));
        return false;
    }
    *worker = (Worker){.pid = pid, .parent = getpid(), .socket = ends[0]};
    return true;
}

static bool transfer(const Worker *worker, char *bytes, size_t size, bool sending) {
    while (size) {
        ssize_t done = sending ? send(worker->socket, bytes, size, MSG_NOSIGNAL)
                               : recv(worker->socket, bytes, size, 0);
        if (done < 0 && errno == EINTR) continue;
        if (done <= 0) return false;
        bytes += done;
        size -= done;
    }
    return true;
}

bool worker_send(const Worker *worker, char kind, const char *bytes, size_t size) {
    char head[9] = {kind};
    memcpy(head + 1, &(uint64_t){size}, 8);
    return transfer(worker, head, sizeof head, true) && transfer(worker, (char *)bytes, size, true);
}

bool worker_receive(const Worker *worker, Frame *frame) {
    char head[9];
    uint64_t size;
    if (!transfer(worker, head, sizeof head, false)) return false;
    memcpy(&size, head + 1, 8);
    char *bytes = size < SIZE_MAX ? calloc(size + 1, 1) : NULL;
    if (!bytes || !transfer(worker, bytes, size, false)) {
        free(bytes);
        return false;
    }
    *frame = (Frame){.kind = head[0], .size = size, .bytes = bytes};
    return true;
}

int worker_stop(Worker *worker) {
    int status = 0;
    if (!worker->pid) return status;
    // A forked host lets go of its copy of the socket, and leaves the process to its parent.
    if (worker->parent == getpid()) {
        shutdown(worker->socket, SHUT_RDWR);
        while (waitpid(worker->pid, &status, 0) < 0 && errno == EINTR) continue;
    }
    close(worker->socket);
    worker->pid = 0;
    return status;
}
