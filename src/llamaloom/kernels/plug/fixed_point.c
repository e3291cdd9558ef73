// Packed F16 weights times rows, in fixed point, for a model that always has many rows.
//
// The rows are rounded once, and nodes with the same input share that. The weights are rounded for
// each run of rows, and stay as they are, so a row that fixed point would spoil is done in floats.
#include "plug.h"

// The parts of the memo: [segment][row][SEGMENT], [segment][row] and [row].
struct rounded {
    int16_t *numbers;
    float *units;
    bool *uneven;
    size_t bytes;
};

bool takes_fixed_point(const struct loom *loom, const struct tensor *node) {
    const struct tensor *w = node->src[0];
    return loom->settings.fixed_point && loom->kernels->multiply_fixed && node->op == OP_MUL_MAT &&
           w->type == TYPE_F16 && w->ne[2] == 1 && is_packed(w);
}

static struct rounded rounded_in(void *memo, const struct tensor *node) {
    const int64_t rows = row_count(node), count = rows * divide_up(node->src[0]->ne[0], SEGMENT);
    struct rounded r = {0};
    r.numbers = carve(memo, &r.bytes, count * SEGMENT * sizeof(int16_t));
    r.units = carve(memo, &r.bytes, count * sizeof(float));
    r.uneven = carve(memo, &r.bytes, rows * sizeof(bool));
    return r;
}

static void round_row(const struct task *task, int64_t row, int64_t end, void *scratch) {
    const struct rounded r = rounded_in(task->memo, task->node);
    const int64_t depth = task->node->src[0]->ne[0];
    const float *x = input_of(task->node, row);
    bool even = true;
    for (int64_t k = 0, at = row; k < depth; k += SEGMENT, at += row_count(task->node))
        even &= task->kernels->round_to_fixed(x + k, MIN(SEGMENT, depth - k),
                                              r.numbers + at * SEGMENT, r.units + at);
    r.uneven[row] = !even;
}

static int64_t runs_of(const struct tensor *node) {
    return divide_up(row_count(node), MOST_FIXED_ROWS);
}

// An item is one panel for one run of rows.
static void multiply(const struct task *task, int64_t begin, int64_t end, void *scratch) {
    const struct tensor *node = task->node, *w = node->src[0];
    const struct rounded r = rounded_in(task->memo, node);
    const int64_t panels = divide_up(w->ne[1], PANEL), rows = row_count(node);
    for (int64_t item = begin, count; item < end; item += count) {
        count = MIN(panels - item % panels, end - item);
        const int64_t first = item % panels * PANEL, last = MIN(first + count * PANEL, w->ne[1]);
        const int64_t run = item / panels, top = rows * run / runs_of(node);
        const struct fixed_rows x = {.rows = rows * (run + 1) / runs_of(node) - top,
                                     .depth = w->ne[0],
                                     .segment_rows = rows,
                                     .numbers = r.numbers + top * SEGMENT,
                                     .units = r.units + top,
                                     .out = (float *)node->data + top * node->ne[0],
                                     .out_row = node->ne[0]};
        task->kernels->multiply_fixed(w->data, &x, first, last);
        struct chunk uneven = {.depth = x.depth};
        for (int row = 0; row < x.rows; row++) {
            if (r.uneven[top + row]) {
                uneven.in[uneven.rows] = input_of(node, top + row);
                uneven.out[uneven.rows++] = x.out + row * x.out_row;
            }
            if (uneven.rows == CHUNK || (uneven.rows && row == x.rows - 1)) {
                task->kernels->multiply[F16](w->data, &uneven, first, last);
                uneven.rows = 0;
            }
        }
    }
}

void add_fixed_product(struct program *p, const struct tensor *node) {
    struct memo *memo = &p->fixed_activations;
    const struct tensor *x = node->src[1];
    p->tokens = row_count(node);
    if (!memo->node || memo->node->src[1] != x) {
        void *data = reserve(p, &memo->arena, rounded_in(NULL, node).bytes);
        memo->node = node;
        memo->sources[0] = whole(x);
        add_task(p, &(struct task){.run = round_row,
                                   .sharing = BY_ROW,
                                   .items = row_count(node),
                                   .node = node,
                                   .memo = data,
                                   .writes = region_of(&memo->arena),
                                   .reads = {by_rows(x)}});
    }
    add_task(p, &(struct task){.run = multiply,
                               .sharing = BY_RUN,
                               .items = runs_of(node) * divide_up(node->src[0]->ne[1], PANEL),
                               .node = node,
                               .memo = memo->arena.data,
                               .writes = whole(node),
                               .reads = {region_of(&memo->arena), whole(x)}});
}
