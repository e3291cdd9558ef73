// Attention as three tasks: plan from the mask, attend to parts of the lists, and merge the parts.
//
// How a list is cut depends on its length and the step's rows, and never on the threads.
#include "plug.h"

enum { BLOCK_QUERIES = 1024, SHARED_PART_CELLS = 256 };

struct shape {
    struct attention a;
    int rows, cells, kv_heads, block_rows, blocks;
    // The most parts of a block's shared cells, and of a row's own.
    int shared_parts, own_parts;
};

bool can_attend(const struct kernels *kernels, const struct tensor *node) {
    if (node->op != OP_FLASH_ATTN_EXT)
        return false;
    const struct tensor *q = node->src[0], *k = node->src[1], *v = node->src[2];
    const struct tensor *mask = node->src[3], *cell_lists = node->src[5];
    const bool alibi = float_parameter(node, 1) != 0;
    return (!mask || mask->ne[2] == 1) && !cell_lists && !alibi && q->ne[3] == 1 &&
           q->type == TYPE_F32 && q->nb[0] == sizeof(float) && k->type == TYPE_F16 &&
           k->nb[0] == sizeof(half) && v->type == TYPE_F16 && v->nb[0] == sizeof(half) &&
           k->ne[2] == v->ne[2] && k->ne[0] >= kernels->lanes && v->ne[0] >= kernels->lanes;
}

static int group_of(const struct tensor *node) { return node->src[0]->ne[2] / node->src[1]->ne[2]; }

static struct shape shape_of(const struct tensor *node) {
    const struct tensor *q = node->src[0], *k = node->src[1], *v = node->src[2];
    const struct tensor *mask = node->src[3];
    const float scale = float_parameter(node, 0), cap = float_parameter(node, 2);
    struct shape s = {
        .a = {.queries = q->data,
              .keys = k->data,
              .values = v->data,
              .mask = mask ? mask->data : NULL,
              .query_row = q->nb[1] / sizeof(float),
              .query_head = q->nb[2] / sizeof(float),
              .key_cell = k->nb[1] / sizeof(half),
              .key_head = k->nb[2] / sizeof(half),
              .value_cell = v->nb[1] / sizeof(half),
              .value_head = v->nb[2] / sizeof(half),
              .mask_row = mask ? mask->nb[1] / sizeof(half) : 0,
              .heads = q->ne[2],
              .group = group_of(node),
              .key_size = k->ne[0],
              .value_size = v->ne[0],
              .scale = cap ? scale / cap : scale * LOG2_E,
              .cap = cap * LOG2_E},
        .rows = q->ne[1],
        .cells = k->ne[1],
        .kv_heads = k->ne[2],
    };
    s.block_rows = MAX(1, MIN(BLOCK_ROWS, BLOCK_QUERIES / s.a.group));
    s.blocks = divide_up(s.rows, s.block_rows);
    s.shared_parts = MAX(1, MOST_PARTS / (s.blocks * s.kv_heads));
    s.own_parts = MAX(1, MOST_PARTS / s.rows);
    return s;
}

static struct plan *plan_at(const struct task *task, const struct shape *s, int block) {
    return (struct plan *)((char *)task->memo + block * plan_bytes(s->cells));
}

static int rows_in(const struct shape *s, int block) {
    return MIN(s->block_rows, s->rows - block * s->block_rows);
}

// Partials are [part][row][head], with the shared parts first.
static struct partial *partials_at(const struct task *task, const struct shape *s, int part,
                                   int row) {
    return partial_at(&s->a, task->partials, ((int64_t)part * s->rows + row) * s->a.heads);
}

static int shared_parts(const struct shape *s, const struct plan *plan) {
    return MIN(s->shared_parts, divide_up(plan->shared, SHARED_PART_CELLS));
}

// Each part begins with a wait for memory, so a longer list has both more parts and longer ones.
static int own_parts(const struct shape *s, const struct plan *plan, int row) {
    const int cells = plan->own_to[row] - plan->own_from[row];
    int parts = cells > 0;
    while (parts && 64 * parts * parts <= cells)
        parts *= 2;
    return MIN(s->own_parts, parts);
}

static struct cells part_of(const struct plan *plan, int64_t from, int64_t to, int part,
                            int parts) {
    const int64_t begin = from + (to - from) * part / parts;
    const int64_t end = from + (to - from) * (part + 1) / parts;
    return (struct cells){plan->index + begin, plan->seers + begin, end - begin};
}

static void plan_blocks(const struct task *task, int64_t begin, int64_t end, void *scratch) {
    const struct shape s = shape_of(task->node);
    for (int block = begin; block < end; block++)
        plan_block(plan_at(task, &s, block), task->kernels,
                   s.a.mask ? s.a.mask + block * s.block_rows * s.a.mask_row : NULL, s.a.mask_row,
                   rows_in(&s, block), s.cells, s.a.group, scratch);
}

static void attend_shared(const struct task *task, int64_t begin, int64_t end, void *scratch) {
    const struct shape s = shape_of(task->node);
    for (int item = begin; item < end; item++) {
        // The last rows of a prompt see the most, so they go first.
        const int block = s.blocks - 1 - item / s.kv_heads / s.shared_parts;
        const int part = item / s.kv_heads % s.shared_parts, row = block * s.block_rows;
        const struct plan *plan = plan_at(task, &s, block);
        const int parts = shared_parts(&s, plan);
        if (part < parts)
            task->kernels->attend_shared(&s.a, row, rows_in(&s, block), item % s.kv_heads,
                                         part_of(plan, 0, plan->shared, part, parts),
                                         partials_at(task, &s, part, row), scratch);
    }
}

// Attention to `count` KV heads from `first` on, as if there were no others.
static struct attention some_heads(struct attention a, int first, int count) {
    a.queries += first * a.group * a.query_head;
    a.keys += first * a.key_head;
    a.values += first * a.value_head;
    a.heads = count * a.group;
    return a;
}

// Where there are more threads than parts, they also split the heads, which changes no result.
static void attend_own(const struct task *task, int64_t begin, int64_t end, void *scratch) {
    const struct shape s = shape_of(task->node);
    const int most_splits = task->items / (s.rows * s.own_parts);
    for (int item = begin; item < end; item++) {
        const int split = item % most_splits, part = item / most_splits % s.own_parts;
        const int row = item / most_splits / s.own_parts, bit = row % s.block_rows;
        const struct plan *plan = plan_at(task, &s, row / s.block_rows);
        const int parts = own_parts(&s, plan, bit), splits = divide_up(most_splits, MAX(parts, 1));
        if (part >= parts || split >= splits)
            continue;
        const int first = s.kv_heads * split / splits;
        const struct attention a =
            some_heads(s.a, first, s.kv_heads * (split + 1) / splits - first);
        const struct partial *out = partials_at(task, &s, s.shared_parts + part, row);
        task->kernels->attend_own(
            &a, row, 1ull << bit,
            part_of(plan, plan->own_from[bit], plan->own_to[bit], part, parts), plan->biased,
            partial_at(&a, out, first * a.group), scratch);
    }
}

static void merge_rows(const struct task *task, int64_t begin, int64_t end, void *scratch) {
    const struct shape s = shape_of(task->node);
    const struct tensor *sinks = task->node->src[4];
    const struct partial *parts[2 * MOST_PARTS];
    for (int row = begin; row < end; row++) {
        const struct plan *plan = plan_at(task, &s, row / s.block_rows);
        const int shared = shared_parts(&s, plan);
        const int count = shared + own_parts(&s, plan, row % s.block_rows);
        for (int p = 0; p < count; p++)
            parts[p] = partials_at(task, &s, p < shared ? p : s.shared_parts + p - shared, row);
        float *out = (float *)task->node->data + (int64_t)row * s.a.heads * s.a.value_size;
        for (int head = 0; head < s.a.heads; head++, out += s.a.value_size) {
            const float sink = sinks ? ((float *)sinks->data)[head] * LOG2_E : NO_SCORE;
            task->kernels->merge(parts, count, MAX(sink, NO_SCORE), s.a.value_size, out);
            for (int p = 0; p < count; p++)
                parts[p] = partial_at(&s.a, parts[p], 1);
        }
    }
}

static bool planned_alike(const struct tensor *a, const struct tensor *b) {
    return a->src[3] == b->src[3] && group_of(a) == group_of(b) &&
           a->src[0]->ne[1] == b->src[0]->ne[1] && a->src[1]->ne[1] == b->src[1]->ne[1];
}

static const struct arena *add_plan(struct program *p, const struct tensor *node,
                                    const struct shape *s) {
    struct memo *memo = find_memo(&p->plans, node, planned_alike);
    if (!memo->node) {
        void *plans = reserve(p, &memo->arena, s->blocks * plan_bytes(s->cells));
        reserve_scratch(p, s->cells * (sizeof(uint64_t) + 1));
        memo->node = node;
        memo->sources[0] = whole(node->src[3]);
        add_task(p, &(struct task){.run = plan_blocks,
                                   .sharing = BY_ITEM,
                                   .items = s->blocks,
                                   .node = node,
                                   .memo = plans,
                                   .writes = region_of(&memo->arena),
                                   .reads = {memo->sources[0]}});
    }
    return &memo->arena;
}

void add_attention(struct program *p, const struct tensor *node) {
    const struct shape s = shape_of(node);
    const struct arena *plans = add_plan(p, node, &s);
    const size_t part_bytes = (size_t)s.rows * s.a.heads * partial_bytes(&s.a);
    char *partials = reserve(p, &p->partials, (s.shared_parts + s.own_parts) * part_bytes);
    if (p->failed)
        return;
    reserve_scratch(p, p->loom->kernels->attention_scratch(&s.a, rows_in(&s, 0)));
    struct task task = {.run = attend_shared,
                        .sharing = BY_ITEM,
                        .items = s.blocks * s.kv_heads * s.shared_parts,
                        .node = node,
                        .memo = plans->data,
                        .partials = partials,
                        .writes = {partials, s.shared_parts * part_bytes, 0},
                        .reads = {region_of(plans), whole(node->src[0]), whole(node->src[1]),
                                  whole(node->src[2]), whole(node->src[3])}};
    add_task(p, &task);
    task.run = attend_own;
    task.items = s.rows * s.own_parts * MIN(s.kv_heads, divide_up(p->threads, s.rows));
    task.writes = (struct region){partials + task.writes.bytes, s.own_parts * part_bytes, 0};
    add_task(p, &task);
    add_task(p, &(struct task){
                    .run = merge_rows,
                    .sharing = BY_ROW,
                    .items = s.rows,
                    .node = node,
                    .memo = plans->data,
                    .partials = partials,
                    .writes = {node->data, ggml.nbytes(node), node->nb[2]},
                    .reads = {region_of(plans), region_of(&p->partials), whole(node->src[4])}});
}
