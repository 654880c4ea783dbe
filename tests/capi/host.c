// Uses the library as a C program would, and prints what 100 rounds of calls left behind.
#include <dirent.h>
#include <malloc.h>
#include <ntransformer.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(condition)                                                                  \
    if (!(condition)) {                                                                   \
        fprintf(stderr, "line %d: %s: %s\n", __LINE__, #condition, nt_engine_error(engine)); \
        exit(1);                                                                          \
    }

enum { ROUNDS = 100, TOKENS = 4, TEXT_BYTES = 1024 };

static const char PROMPT[] = "The capital of France is";

static int append(const char *text, void *joined) {
    strncat(joined, text, TEXT_BYTES - 1 - strlen(joined));
    return 0;
}

static int halt(const char *text, void *user) { return text != user; }

static long open_files(void) {
    long count = 0;
    DIR *folder = opendir("/proc/self/fd");
    while (readdir(folder)) count++;
    closedir(folder);
    return count;
}

static long heap_bytes(void) {
    struct mallinfo2 heap = mallinfo2();
    return (long)(heap.uordblks + heap.hblkhd);
}

static void round_of_calls(nt_engine_t engine, const char *expected) {
    char *text = nt_engine_generate(engine, PROMPT, TOKENS, 0, 40, 0.9f);
    CHECK(text && strcmp(text, expected) == 0);
    nt_free(text);
    char joined[TEXT_BYTES] = "";
    CHECK(nt_engine_stream(engine, PROMPT, TOKENS, 0, 40, 0.9f, append, joined) == 0);
    CHECK(strcmp(joined, expected) == 0);
    CHECK(nt_engine_stream(engine, PROMPT, TOKENS, 0, 40, 0.9f, halt, NULL) == 0);
    CHECK(!nt_engine_generate(engine, PROMPT, TOKENS, 0, 40, 7) && *nt_engine_error(engine));
    CHECK(nt_engine_set_option(engine, "seed", "7") == 0);
    CHECK(nt_engine_set_option(engine, "seed", "seven") != 0);
}

int main(int argc, char **argv) {
    // glibc keeps what it allocates for the first stream and the first folder.
    setvbuf(stdout, NULL, _IONBF, 0);
    long files = open_files(), at_start = heap_bytes();

    nt_engine_t engine = nt_engine_create();
    CHECK(argc == 2);
    CHECK(nt_engine_set_option(engine, "device", "cpu") == 0);
    CHECK(nt_engine_set_option(engine, "threads", "1") == 0);
    CHECK(nt_engine_load(engine, argv[1]) == 0);
    char *expected = nt_engine_generate(engine, PROMPT, TOKENS, 0, 40, 0.9f);
    CHECK(expected);
    round_of_calls(engine, expected);

    long before = heap_bytes();
    for (int round = 0; round < ROUNDS; round++) round_of_calls(engine, expected);
    printf("%ld\n%s\n", heap_bytes() - before, expected);
    nt_free(expected);
    nt_engine_destroy(engine);
    printf("%ld %ld\n", heap_bytes() - at_start, open_files() - files);
}
