// Usage: head_logits MODEL GUESSES TOKEN... Built and run by make_head_logits.py.
//
// Writes llama.cpp's logits to stdout as F32: the model's for each token, and then, for each start
// from 1 on, its draft head's for GUESSES tokens from that start, each guess following the last.

#include <cstdio>
#include <cstdlib>
#include <vector>

#include "llama.h"

static llama_context *open(llama_model *model, llama_context_type type) {
    llama_context_params params = llama_context_default_params();
    params.ctx_type = type;
    params.n_ctx = 256;
    params.n_threads = params.n_threads_batch = 1;
    params.type_k = params.type_v = GGML_TYPE_F32;
    params.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
    llama_context *context = llama_init_from_model(model, params);
    if (!context) exit(1);
    llama_set_embeddings_nextn(context, true, type == LLAMA_CONTEXT_TYPE_MTP);
    return context;
}

// Runs one token, and returns its hidden state. The head is given the one before.
static std::vector<float> step(llama_context *context, llama_token token, llama_pos position,
                               const std::vector<float> *before, bool print) {
    const llama_model *model = llama_get_model(context);
    llama_batch_ext *batch = llama_batch_ext_init(context);
    llama_batch_ext_add_token(batch, 0, token);
    llama_batch_ext_set_pos(batch, 0, &position);
    llama_batch_ext_set_output_logits(batch, 0, true);
    if (before) llama_batch_ext_set_embd_state(batch, 0, {before->data(), 1, before->size()});
    if (llama_process(context, LLAMA_PROCESS_TYPE_DECODE, batch)) exit(1);
    llama_batch_ext_free(batch);
    int vocabulary = llama_vocab_n_tokens(llama_model_get_vocab(model));
    if (print) fwrite(llama_get_logits_ith(context, 0), sizeof(float), vocabulary, stdout);
    const float *hidden = llama_get_embeddings_nextn_ith(context, 0);
    return {hidden, hidden + llama_model_n_embd_out(model)};
}

int main(int count, char **words) {
    llama_backend_init();
    llama_model_params params = llama_model_default_params();
    params.load_mtp = true;
    llama_model *model = llama_model_load_from_file(words[1], params);
    if (!model) return 1;
    int guesses = atoi(words[2]), length = count - 3;
    auto token = [&](int index) { return atoi(words[3 + index]); };

    llama_context *trunk = open(model, LLAMA_CONTEXT_TYPE_DEFAULT);
    std::vector<std::vector<float>> before = {std::vector<float>(llama_model_n_embd_out(model))};
    for (int at = 0; at < length; at++) before.push_back(step(trunk, token(at), at, nullptr, true));

    llama_context *head = open(model, LLAMA_CONTEXT_TYPE_MTP);
    for (int start = 1; guesses && start + guesses <= length; start++) {
        llama_memory_seq_rm(llama_get_memory(head), 0, start - 1, -1);
        step(head, token(start - 1), start - 1, &before[start - 1], false);
        std::vector<float> hidden = before[start];
        for (int at = start; at < start + guesses; at++)
            hidden = step(head, token(at), at, &hidden, true);
    }
}
