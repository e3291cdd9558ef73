// Drives ik_llama.cpp from lines on standard input. Usage: ik MODEL THREADS REPACK
//
//   o CELLS SLOTS    open a context        c FROM TO    share a slot's cells
//   t SLOT LENGTH    truncate a slot       d ROWS, then SLOT POSITION TOKEN OUTPUT for each: decode
//
// It answers each with a line, which holds 0 for success.
#include <llama.h>
#include <stdio.h>
#include <stdlib.h>

static int number(void) {
    int value;
    if (scanf("%d", &value) != 1)
        exit(1);
    return value;
}

static int decode(struct llama_context *context, llama_batch batch) {
    batch.n_tokens = number();
    for (int i = 0; i < batch.n_tokens; i++) {
        batch.n_seq_id[i] = 1;
        batch.seq_id[i][0] = number();
        batch.pos[i] = number();
        batch.token[i] = number();
        batch.logits[i] = number();
    }
    const int status = llama_decode(context, batch);
    llama_synchronize(context);
    return status;
}

int main(int count, char **arguments) {
    struct llama_model_params weights = llama_model_default_params();
    weights.repack_tensors = weights.use_thp = atoi(arguments[3]);
    weights.use_mmap = !weights.repack_tensors;
    struct llama_model *model = llama_model_load_from_file(arguments[1], weights);
    struct llama_context *context = NULL;
    llama_batch batch = llama_batch_init(512, 0, 1);
    for (char command; model && scanf(" %c", &command) == 1; fflush(stdout)) {
        if (command == 'd') {
            printf("answer %d\n", decode(context, batch));
            continue;
        }
        const int a = number(), b = number();
        if (command == 'o') {
            struct llama_context_params params = llama_context_default_params();
            params.n_ctx = a;
            params.n_seq_max = b;
            params.n_threads = params.n_threads_batch = atoi(arguments[2]);
            params.graph_reuse = true;
            // Its flash attention aborts on a batch of several sequences that share no cell.
            params.flash_attn = b == 1;
            if (context)
                llama_free(context);
            context = llama_init_from_model(model, params);
        } else if (command == 'c') {
            llama_kv_cache_seq_cp(context, a, b, -1, -1);
        } else {
            llama_kv_cache_seq_rm(context, a, b, -1);
        }
        printf("answer %d\n", !context);
    }
    return !model;
}
