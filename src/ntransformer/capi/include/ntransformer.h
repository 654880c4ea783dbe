/* NTransformer: runs language models that are larger than the GPU.
 *
 *     cc main.c $(ntransformer c-api --cflags --libs)
 *
 * Text is UTF-8. Each engine works in a process of its own, so that no failure of the model, the
 * driver or the disk can end the caller. Calls on one engine take turns; engines are independent.
 */
#ifndef NTRANSFORMER_H
#define NTRANSFORMER_H

#ifdef __cplusplus
extern "C" {
#endif

typedef void *nt_engine_t;

/* Gets whole characters, valid during the call. Returns 0 to go on, anything else to stop. */
typedef int (*nt_text_callback_t)(const char *text, void *user);

/* NULL if memory has run out. */
nt_engine_t nt_engine_create(void);

/* Frees the engine and its model. No other call on it may be running. NULL is accepted. */
void nt_engine_destroy(nt_engine_t engine);

/* Sets an option such as "vram" or "seed" for later calls; NULL restores its default.
 * 0 on success. */
int nt_engine_set_option(nt_engine_t engine, const char *name, const char *value);

/* Drops any earlier model and loads one, named as for `ntransformer -m`. 0 on success. */
int nt_engine_load(nt_engine_t engine, const char *path);

/* The continuation of the prompt, to be freed with nt_free, or NULL on failure.
 * A temperature of 0 is greedy, a top_k of 0 is off, and a top_p of 1 is off. */
char *nt_engine_generate(nt_engine_t engine, const char *prompt, int max_tokens, float temperature,
                         int top_k, float top_p);

/* Passes the same text to the callback as it comes. 0 on success, or if the callback stopped it. */
int nt_engine_stream(nt_engine_t engine, const char *prompt, int max_tokens, float temperature,
                     int top_k, float top_p, nt_text_callback_t callback, void *user);

void nt_free(char *text);

/* Why the latest option, load or generation failed, or "" if it did not. Valid until the next. */
const char *nt_engine_error(nt_engine_t engine);

/* These are 0 while no model is loaded. */
int nt_engine_vocab_size(nt_engine_t engine);
int nt_engine_n_layers(nt_engine_t engine);
int nt_engine_hidden_size(nt_engine_t engine);

#ifdef __cplusplus
}
#endif

#endif
