// The small operations that work row by row. As tasks, they fuse with each other and with the
// rounding of a product's input.
#include "plug.h"

typedef void runner(const struct task *, int64_t, int64_t, void *);

INLINE void *row_at(const struct tensor *t, int64_t row) {
    return (char *)t->data + (row_count(t) == 1 ? 0 : row * t->nb[1]);
}

static bool has_rows(const struct tensor *t, int type) {
    return t && t->type == type && !is_packed(t) && by_rows(t).stride &&
           t->nb[0] == ggml.get_type_traits(type)->type_size;
}

static bool same_shape(const struct tensor *a, const struct tensor *b) {
    return !memcmp(a->ne, b->ne, sizeof a->ne);
}

static void combine(const struct task *task, int64_t row, int64_t end, void *scratch) {
    const struct tensor *node = task->node;
    (node->op == OP_ADD ? task->kernels->add : task->kernels->scale)(
        row_at(node, row), row_at(node->src[0], row), row_at(node->src[1], row), node->ne[0]);
}

static void normalize(const struct task *task, int64_t row, int64_t end, void *scratch) {
    const struct tensor *node = task->node;
    task->kernels->normalize(row_at(node, row), row_at(node->src[0], row), node->ne[0],
                             node->op == OP_NORM, float_parameter(node, 0));
}

static void gelu(const struct task *task, int64_t row, int64_t end, void *scratch) {
    const struct tensor *node = task->node;
    task->kernels->gelu(row_at(node, row), row_at(node->src[0], row), node->ne[0]);
}

// With one input, its two halves are the gate and the value.
static void gate(const struct task *task, int64_t row, int64_t end, void *scratch) {
    const struct tensor *node = task->node;
    const int64_t size = node->ne[0], swapped = node->op_params[1] != 0;
    const float *in = row_at(node->src[0], row);
    (node->op_params[0] == GLU_OP_SWIGLU ? task->kernels->swiglu : task->kernels->geglu)(
        row_at(node, row), node->src[1] ? in : in + swapped * size,
        node->src[1] ? row_at(node->src[1], row) : in + !swapped * size, size);
}

static void narrow(const struct task *task, int64_t row, int64_t end, void *scratch) {
    const struct tensor *node = task->node;
    task->kernels->narrow(row_at(node, row), row_at(node->src[0], row), node->ne[0]);
}

static void store_cell(const struct task *task, int64_t row, int64_t end, void *scratch) {
    const struct tensor *node = task->node, *cells = node->src[1];
    const int64_t cell = *(int64_t *)((char *)cells->data + row * cells->nb[0]);
    if (cell >= 0 && cell < node->ne[1])
        task->kernels->narrow(row_at(node, cell), row_at(node->src[0], row), node->ne[0]);
}

static runner *runner_of(const struct tensor *node) {
    const struct tensor *a = node->src[0], *b = node->src[1];
    const int kind = node->op_params[0];
    if (!has_rows(a, TYPE_F32))
        return NULL;
    if (has_rows(node, TYPE_F16) && node->ne[0] % 8 == 0) {
        if (node->op == OP_SET_ROWS && b->type == TYPE_I64 && row_count(a) == a->ne[1])
            return store_cell;
        return node->op == OP_CPY && same_shape(node, a) ? narrow : NULL;
    }
    if (!has_rows(node, TYPE_F32))
        return NULL;
    switch (node->op) {
    case OP_ADD:
    case OP_MUL:
        return has_rows(b, TYPE_F32) && b->ne[0] == a->ne[0] &&
                       (row_count(b) == 1 || same_shape(a, b))
                   ? combine
                   : NULL;
    case OP_NORM:
    case OP_RMS_NORM:
        return normalize;
    case OP_UNARY:
        return kind == UNARY_OP_GELU ? gelu : NULL;
    case OP_GLU:
        return (kind == GLU_OP_SWIGLU || kind == GLU_OP_GEGLU) && (!b || has_rows(b, TYPE_F32))
                   ? gate
                   : NULL;
    default:
        return NULL;
    }
}

bool add_row_op(struct program *p, const struct tensor *node) {
    runner *run = runner_of(node);
    if (!run)
        return false;
    const struct tensor *a = node->src[0], *b = node->src[1];
    struct task task = {.run = run,
                        .sharing = BY_ROW,
                        .items = row_count(a),
                        .node = node,
                        .writes = run == store_cell ? whole(node) : by_rows(node),
                        .reads = {by_rows(a)}};
    if (b && run != narrow)
        task.reads[1] = run != store_cell && same_shape(a, b) ? by_rows(b) : whole(b);
    add_task(p, &task);
    return true;
}
