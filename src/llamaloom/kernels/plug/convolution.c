// The short convolution of a recurrent layer.
//
// llama.cpp joins the state and the tokens into one transposed tensor, stores its last columns as
// the new state, and convolves it. Here one task does all three. The tokens may be gone by the
// third node, so it runs at the first, and leaves its result in that node's memory.
#include "plug.h"

static int64_t step_of(const struct tensor *t, int dimension) {
    return t->nb[dimension] / sizeof(float);
}

static void convolve(const struct task *task, int64_t begin, int64_t end, void *scratch) {
    const struct fusion *fusion = task->memo;
    const struct tensor *before = task->node->src[0], *in = task->node->src[1];
    const struct convolution c = {.weights = fusion->main->src[1]->data,
                                  .before = before->data,
                                  .in = in->data,
                                  .after = fusion->store->data,
                                  .out = task->node->data,
                                  .before_sequence = step_of(before, 2),
                                  .after_sequence = step_of(fusion->store, 1),
                                  .in_token = step_of(in, 0),
                                  .in_sequence = step_of(in, 2),
                                  .taps = before->ne[0] + 1,
                                  .tokens = in->ne[0],
                                  .channels = in->ne[1],
                                  .sequences = in->ne[2]};
    for (int first = begin * CHANNEL_RUN; first < end * CHANNEL_RUN; first += CHANNEL_RUN)
        task->kernels->convolve(&c, first, MIN(CHANNEL_RUN, c.channels - first));
}

static void copy_result(const struct task *task, int64_t row, int64_t end, void *scratch) {
    const size_t bytes = task->node->nb[1];
    memcpy((char *)task->node->data + row * bytes, (char *)task->node->src[0]->data + row * bytes,
           bytes);
}

static void add_copy(struct program *p, const struct tensor *node, struct fusion *fusion) {
    const struct region result = {node->src[0]->data, ggml.nbytes(node), node->nb[1]};
    add_task(p, &(struct task){.run = copy_result,
                               .sharing = BY_ROW,
                               .items = row_count(node),
                               .node = node,
                               .writes = by_rows(node),
                               .reads = {result}});
}

static bool can_convolve(const struct tensor *joined, const struct tensor *store,
                         const struct tensor *convolution) {
    if (store->op != OP_CPY || convolution->op != OP_SSM_CONV || convolution->src[0] != joined)
        return false;
    const struct tensor *before = joined->src[0], *in = joined->src[1], *last = store->src[0];
    const struct tensor *weights = convolution->src[1];
    const int64_t taps = before->ne[0] + 1, channels = joined->ne[1];
    const bool stores_last = root_of(last) == joined && same_shape(last, before) &&
                             last->view_offs == in->ne[0] * sizeof(float) &&
                             !memcmp(last->nb, joined->nb, 3 * sizeof(size_t)) &&
                             has_rows(store, TYPE_F32) && row_count(store) == store->ne[1] &&
                             store->ne[1] == joined->ne[2];
    return stores_last && (taps == LEAST_TAPS || taps == MOST_TAPS) && channels % 16 == 0 &&
           has_rows(before, TYPE_F32) && step_of(before, 1) == taps - 1 &&
           root_of(before) != root_of(store) && step_of(in, 1) == 1 && is_dense(weights) &&
           weights->ne[0] == taps && root_of(weights)->op == OP_NONE;
}

bool add_convolution(struct program *p, int at) {
    struct tensor *const *nodes = p->graph->nodes, *joined = nodes[at];
    int readers[2];
    if (joined->op != OP_CONCAT || joined->op_params[0] != 0 ||
        !find_two_readers(p->graph, at, readers))
        return false;
    const struct tensor *store = nodes[readers[0]], *convolution = nodes[readers[1]];
    if (!can_convolve(joined, store, convolution) ||
        is_used_between(p->graph, store, at, readers[0]))
        return false;
    struct fusion *fusion = fusion_at(p, at);
    *fusion = (struct fusion){.main = convolution, .store = store};
    fusion_at(p, readers[0])->add = add_nothing;
    fusion_at(p, readers[1])->add = add_copy;
    add_task(p, &(struct task){.run = convolve,
                               .sharing = BY_RUN,
                               .items = divide_up(joined->ne[1], CHANNEL_RUN),
                               .node = joined,
                               .memo = fusion,
                               .writes = whole(joined),
                               .state = whole(store),
                               .reads = {whole(joined->src[0]), whole(joined->src[1])}});
    return true;
}
