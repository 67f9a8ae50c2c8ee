// Times llama.cpp on its first GPU: llama_cpp_steps MODEL.gguf SESSIONS. Each session reads a prompt of its own, and then
// all decode together. It prints one line of JSON, for the last of three rounds. Sampling is left out, which favours llama.cpp.

#include <stdio.h>
#include <stdlib.h>

#include "llama.h"

enum { PROMPT_TOKENS = 512, STEPS = 32, ROUNDS = 3, TOKEN_IDS = 32000 };

static void add_token(struct llama_batch* batch, int session, int position, bool wants_logits) {
    const int index = batch->n_tokens++;
    batch->token[index] = rand() % TOKEN_IDS;
    batch->pos[index] = position;
    batch->n_seq_id[index] = 1;
    batch->seq_id[index][0] = session;
    batch->logits[index] = wants_logits;
}

// Runs a batch to its end and empties it. Returns the seconds that it took.
static double run_batch(struct llama_context* context, struct llama_batch* batch) {
    const int64_t started = ggml_time_us();
    if (llama_decode(context, *batch) != 0) exit(EXIT_FAILURE);
    llama_synchronize(context);
    batch->n_tokens = 0;
    return (ggml_time_us() - started) * 1e-6;
}

int main(int count, char** words) {
    if (count != 3) return EXIT_FAILURE;
    const int sessions = atoi(words[2]);
    ggml_backend_load_all();
    llama_backend_init();
    struct llama_model_params model_params = llama_model_default_params();
    model_params.n_gpu_layers = INT16_MAX;
    struct llama_model* model = llama_model_load_from_file(words[1], model_params);
    if (model == NULL) return EXIT_FAILURE;
    struct llama_context_params context_params = llama_context_default_params();
    context_params.n_seq_max = sessions;
    context_params.n_ctx = 2 * PROMPT_TOKENS * sessions;
    struct llama_context* context = llama_init_from_model(model, context_params);
    struct llama_batch batch = llama_batch_init(PROMPT_TOKENS, 0, 1);

    double prefill_seconds = 0, decode_seconds = 0;
    for (int round = 0; round < ROUNDS; round++) {
        llama_memory_clear(llama_get_memory(context), true);
        prefill_seconds = decode_seconds = 0;
        for (int session = 0; session < sessions; session++) {
            for (int position = 0; position < PROMPT_TOKENS; position++) {
                add_token(&batch, session, position, position == PROMPT_TOKENS - 1);
            }
            prefill_seconds += run_batch(context, &batch);
        }
        for (int step = 0; step < STEPS; step++) {
            for (int session = 0; session < sessions; session++) add_token(&batch, session, PROMPT_TOKENS + step, true);
            decode_seconds += run_batch(context, &batch);
        }
    }
    printf("{\"prefill_tok_s\": %f, \"step_ms\": %f}\n", PROMPT_TOKENS * sessions / prefill_seconds, 1e3 * decode_seconds / STEPS);
    llama_batch_free(batch);
    llama_free(context);
    llama_model_free(model);
    return EXIT_SUCCESS;
}
