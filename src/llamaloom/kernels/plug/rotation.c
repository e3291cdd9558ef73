// Rotary positions. The stock operation works out its sines and cosines again in every layer.
//
// Here it runs once, on pairs of (1, 0), which it turns into those cosines and sines. So every kind
// of scaling and of position keeps the stock arithmetic, and the layers only multiply.
#include "plug.h"

static int rotated_size(const struct tensor *node) { return node->op_params[1]; }
static bool pairs_adjacent(const struct tensor *node) {
    return node->op_params[2] == ROPE_TYPE_NORMAL;
}

bool can_rotate(const struct tensor *node) {
    const struct tensor *x = node->src[0];
    const int skipped = node->op_params[15];
    return node->op == OP_ROPE && node->type == TYPE_F32 && x->type == TYPE_F32 &&
           x->nb[0] == sizeof(float) && x->ne[3] == 1 && !skipped &&
           node->op_params[2] != ROPE_TYPE_VISION && rotated_size(node) > 0 &&
           rotated_size(node) <= x->ne[0] && rotated_size(node) % 16 == 0;
}

static void fill_pairs(const struct task *task, int64_t token, int64_t end, void *scratch) {
    const int size = rotated_size(task->node);
    float *pairs = (float *)task->memo + token * size;
    for (int i = 0; i < size; i++)
        pairs[i] = pairs_adjacent(task->node) ? i % 2 == 0 : i < size / 2;
}

static void rotate(const struct task *task, int64_t token, int64_t end, void *scratch) {
    const struct tensor *node = task->node, *x = node->src[0];
    const int size = rotated_size(node);
    for (int64_t head = 0; head < node->ne[1]; head++) {
        const float *in = (float *)((char *)x->data + token * x->nb[2] + head * x->nb[1]);
        float *out = (float *)((char *)node->data + token * node->nb[2] + head * node->nb[1]);
        task->kernels->rotate(out, in, (float *)task->memo + token * size, size,
                              pairs_adjacent(node));
        if (size < node->ne[0])
            memmove(out + size, in + size, (node->ne[0] - size) * sizeof(float));
    }
}

static bool turned_alike(const struct tensor *a, const struct tensor *b) {
    return a->src[1] == b->src[1] && a->src[2] == b->src[2] && a->ne[2] == b->ne[2] &&
           !memcmp(a->op_params, b->op_params, sizeof a->op_params);
}

static void add_turns(struct program *p, const struct tensor *node, struct memo *memo) {
    const int64_t size = rotated_size(node), tokens = node->ne[2];
    const size_t row = size * sizeof(float);
    void *turns = reserve(p, &memo->arena, tokens * row);
    memo->node = node;
    memo->sources[0] = whole(node->src[1]);
    memo->sources[1] = whole(node->src[2]);
    add_task(p, &(struct task){.run = fill_pairs,
                               .sharing = BY_ROW,
                               .items = tokens,
                               .node = node,
                               .memo = turns,
                               .writes = region_of(&memo->arena)});
    struct tensor *stock = add_stock_copy(p, node);
    memcpy(stock->ne, (int64_t[]){size, 1, tokens, 1}, sizeof stock->ne);
    memcpy(stock->nb, (size_t[]){sizeof(float), row, row, tokens * row}, sizeof stock->nb);
    stock->data = turns;
    stock->src[0] = stock;
    stock->view_src = NULL;
}

void add_rotation(struct program *p, const struct tensor *node) {
    struct memo *memo = find_memo(&p->turns, node, turned_alike);
    if (!memo->node)
        add_turns(p, node, memo);
    add_task(
        p, &(struct task){.run = rotate,
                          .sharing = BY_ROW,
                          .items = node->ne[2],
                          .node = node,
                          .memo = memo->arena.data,
                          .writes = by_items(node, node->ne[2]),
                          .reads = {by_items(node->src[0], node->ne[2]), region_of(&memo->arena)}});
}
