/* cc generate.c -o generate $(ntransformer c-api --cflags --libs)
 * ./generate model.gguf "The capital of France is"
 */
#include <ntransformer.h>
#include <stdio.h>

static int print(const char *text, void *file) {
    return fputs(text, (FILE *)file) < 0 || fflush((FILE *)file);
}

int main(int argc, char **argv) {
    if (argc != 3) {
        fprintf(stderr, "Usage: %s MODEL PROMPT\n", argv[0]);
        return 2;
    }
    nt_engine_t engine = nt_engine_create();
    int failed = nt_engine_set_option(engine, "ctx_size", "2048") ||
                 nt_engine_load(engine, argv[1]) ||
                 nt_engine_stream(engine, argv[2], 32, 0.0f, 40, 0.9f, print, stdout);
    if (failed)
        fprintf(stderr, "Error: %s\n", nt_engine_error(engine));
    else
        putchar('\n');
    nt_engine_destroy(engine);
    return failed;
}
