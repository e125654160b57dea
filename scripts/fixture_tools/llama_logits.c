// Computes the logits of a GGUF model with llama.cpp, using an F32 KV cache and no flash attention.

#include <stdio.h>
#include <string.h>

#include "llama.h"

// Writes `token_count` rows of `vocab_size` logits. Returns 0 on success.
int compute_logits(const char *path, const llama_token *tokens, int token_count, int vocab_size, float *logits) {
    llama_backend_init();
    struct llama_model *model = llama_model_load_from_file(path, llama_model_default_params());
    if (!model) {
        return 1;
    }

    struct llama_context_params params = llama_context_default_params();
    params.n_ctx = token_count;
    params.n_batch = token_count;
    params.n_ubatch = token_count;
    params.n_threads = 1;
    params.n_threads_batch = 1;
    params.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
    params.type_k = GGML_TYPE_F32;
    params.type_v = GGML_TYPE_F32;
    struct llama_context *context = llama_init_from_model(model, params);
    if (!context) {
        llama_model_free(model);
        return 1;
    }

    struct llama_batch_ext *batch = llama_batch_ext_init(context);
    for (llama_pos position = 0; position < token_count; position++) {
        int index = llama_batch_ext_add_token(batch, 0, tokens[position]);
        llama_batch_ext_set_pos(batch, index, &position);
        llama_batch_ext_set_output_logits(batch, index, true);
    }
    int status = llama_process(context, LLAMA_PROCESS_TYPE_DECODE, batch);
    if (status == 0) {
        memcpy(logits, llama_get_logits(context), sizeof(float) * token_count * vocab_size);
    }

    llama_batch_ext_free(batch);
    llama_free(context);
    llama_model_free(model);
    return status;
}

// Encodes `text` with the vocabulary of a GGUF file. Returns the number of tokens, or a negative number on failure.
int tokenize_text(const char *path, const char *text, llama_token *tokens, int max_token_count) {
    struct llama_model_params params = llama_model_default_params();
    params.vocab_only = true;
    struct llama_model *model = llama_model_load_from_file(path, params);
    if (!model) {
        return -1;
    }
    const struct llama_vocab *vocab = llama_model_get_vocab(model);
    int token_count = llama_tokenize(vocab, text, strlen(text), tokens, max_token_count, true, true);
    llama_model_free(model);
    return token_count;
}

static void log_errors(enum ggml_log_level level, const char *text, void *user_data) {
    if (level == GGML_LOG_LEVEL_ERROR) {
        fputs(text, stderr);
    }
}

void log_only_errors(void) {
    llama_log_set(log_errors, NULL);
}
