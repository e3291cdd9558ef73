// The list of tasks that a graph becomes. It groups them into steps, and runs those.
//
// A step is one custom node, so the stock backend puts a barrier after it. A task joins the open
// step unless it touches what another thread may be writing there. That fuses any run of small
// operations: each row goes through all of them, and into its rounding, while it is in the cache.
#include "plug.h"

// No node needs more than this many tasks, or steps.
enum { MOST_PER_NODE = 4 };

struct step {
    struct tensor node;
    const struct program *program;
    struct task *tasks;
    int count;
};

void *reserve(struct program *p, struct arena *arena, size_t bytes) {
    if (bytes > arena->bytes) {
        // Pages that are never touched cost nothing, so the room to spare is cheap.
        const size_t ample = round_up(bytes + bytes / 4, CACHE_LINE);
        void *data = allocate_lines(ample);
        p->moved = true;
        p->failed |= !data;
        if (data) {
            free_lines(arena->data);
            *arena = (struct arena){data, ample};
        }
    }
    return arena->data;
}

void reserve_scratch(struct program *p, size_t bytes) {
    p->scratch_bytes = MAX(p->scratch_bytes, (size_t)round_up(bytes, 128));
}

struct region whole(const struct tensor *t) {
    return t ? (struct region){t->data, ggml.nbytes(t), 0} : (struct region){0};
}

struct region by_items(const struct tensor *t, int64_t items) {
    struct region region = whole(t);
    size_t stride = region.bytes;
    int64_t parts = 1;
    for (int i = 3; i > 0 && parts < items; i--) {
        if (t->ne[i] == 1)
            continue;
        if (parts > 1 && stride != t->nb[i] * t->ne[i])
            return region;
        stride = t->nb[i];
        parts *= t->ne[i];
    }
    if (parts == items && region.bytes <= items * stride)
        region.stride = stride;
    return region;
}

static bool overlap(struct region a, struct region b) {
    return a.bytes && b.bytes && a.start < b.start + b.bytes && b.start < a.start + a.bytes;
}

// `items` is 0 unless the same item of both regions goes to the same thread. They are then safe if
// what the two touch for one item lies within one stride.
static bool clash(struct region a, struct region b, int64_t items) {
    if (!overlap(a, b))
        return false;
    const size_t span = MAX(a.start + a.bytes, b.start + b.bytes) - MIN(a.start, b.start);
    return a.stride != b.stride || span > items * a.stride;
}

static bool in_lockstep(const struct task *a, const struct task *b) {
    return a->sharing == BY_ROW && b->sharing == BY_ROW && a->items == b->items;
}

static bool touches(const struct task *task, struct region written, int64_t items) {
    if (!written.bytes)
        return false;
    for (int i = 0; i < COUNT(task->reads); i++)
        if (clash(written, task->reads[i], items))
            return true;
    return clash(written, task->writes, items) || clash(written, task->state, items);
}

static bool needs_barrier(const struct task *a, const struct task *b) {
    const int64_t items = in_lockstep(a, b) ? a->items : 0;
    return items != 1 && (touches(b, a->writes, items) || touches(b, a->state, items) ||
                          touches(a, b->writes, items) || touches(a, b->state, items));
}

static void forget_if_written(struct memo *memo, struct region written) {
    if (overlap(memo->sources[0], written) || overlap(memo->sources[1], written))
        memo->node = NULL;
}

void forget_memos(struct program *p, struct region written) {
    forget_if_written(&p->activations, written);
    forget_if_written(&p->fixed_activations, written);
    for (int i = 0; i < MEMOS; i++) {
        forget_if_written(p->plans.slots + i, written);
        forget_if_written(p->turns.slots + i, written);
    }
}

struct memo *find_memo(struct memos *memos, const struct tensor *node,
                       bool (*alike)(const struct tensor *, const struct tensor *)) {
    for (int i = 0; i < MEMOS; i++)
        if (memos->slots[i].node && alike(memos->slots[i].node, node))
            return memos->slots + i;
    struct memo *oldest = memos->slots + memos->made++ % MEMOS;
    oldest->node = NULL;
    return oldest;
}

static void run_shared(struct task *task, int threads, void *scratch) {
    const int64_t items = task->items * (task->batches ? *task->batches : 1);
    int64_t begin = atomic_load_explicit(&task->taken, memory_order_relaxed);
    while (begin < items) {
        const int64_t run = task->sharing == BY_RUN ? divide_up(items - begin, 2 * threads) : 1;
        if (atomic_compare_exchange_weak(&task->taken, &begin, begin + run)) {
            task->run(task, begin, begin + run, scratch);
            begin += run;
        }
    }
}

static void run_step(struct tensor *node, int thread, int threads, void *data) {
    const struct step *step = data;
    void *scratch = (char *)step->program->scratch.data + thread * step->program->scratch_bytes;
    struct task *const last = step->tasks + step->count;
    for (struct task *task = step->tasks, *after; task < last; task = after) {
        for (after = task + 1; after < last && in_lockstep(task, after);)
            after++;
        if (task->sharing != BY_ROW) {
            run_shared(task, threads, scratch);
            continue;
        }
        const int64_t end = divide_up(task->items * (thread + 1), threads);
        for (int64_t row = divide_up(task->items * thread, threads); row < end; row++)
            for (const struct task *each = task; each < after; each++)
                each->run(each, row, row + 1, scratch);
    }
}

void add_node(struct program *p, struct tensor *node) {
    ((struct tensor **)p->nodes.data)[p->node_count++] = node;
    p->open = NULL;
}

struct tensor *add_stock_copy(struct program *p, const struct tensor *node) {
    struct step *step = (struct step *)p->steps.data + p->step_count++;
    step->node = *node;
    add_node(p, &step->node);
    return &step->node;
}

void add_task(struct program *p, const struct task *given) {
    struct task *task = (struct task *)p->tasks.data + p->task_count++;
    memcpy(task, given, sizeof *task);
    task->kernels = p->loom->kernels;
    for (int i = 0; p->open && i < p->open->count; i++)
        if (needs_barrier(p->open->tasks + i, task))
            p->open = NULL;
    if (!p->open) {
        static const struct tensor blank = {
            .ne = {1, 1, 1, 1}, .op = OP_CUSTOM, .flags = TENSOR_FLAG_COMPUTE};
        struct step *step = (struct step *)add_stock_copy(p, &blank);
        const struct custom_op op = {run_step, N_TASKS_MAX, step};
        memcpy(step->node.op_params, &op, sizeof op);
        step->program = p;
        step->tasks = task;
        step->count = 0;
        p->open = step;
    }
    p->open->count++;
}

void add_nothing(struct program *p, const struct tensor *node, struct fusion *fusion) {}

void start_program(struct program *p, const struct graph *graph) {
    const size_t most = (size_t)MOST_PER_NODE * graph->n_nodes;
    reserve(p, &p->nodes, most * sizeof(struct tensor *));
    reserve(p, &p->steps, most * sizeof(struct step));
    reserve(p, &p->tasks, most * sizeof(struct task));
    reserve(p, &p->fusions, graph->n_nodes * sizeof(struct fusion));
    if (!p->failed && graph->n_nodes)
        memset(p->fusions.data, 0, graph->n_nodes * sizeof(struct fusion));
    p->graph = graph;
    p->node_count = p->step_count = p->task_count = p->plans.made = p->turns.made = 0;
    p->tokens = 0;
    p->scratch_bytes = 128;
    p->moved = false;
    p->open = NULL;
    p->activations.node = p->fixed_activations.node = NULL;
    for (int i = 0; i < MEMOS; i++)
        p->plans.slots[i].node = p->turns.slots[i].node = NULL;
}

void free_program(struct program *p) {
    p->cpu->iface.free(p->cpu);
    const struct arena arenas[] = {p->nodes,
                                   p->steps,
                                   p->tasks,
                                   p->fusions,
                                   p->scratch,
                                   p->partials,
                                   p->activations.arena,
                                   p->fixed_activations.arena};
    for (int i = 0; i < COUNT(arenas); i++)
        free_lines(arenas[i].data);
    for (int i = 0; i < MEMOS; i++) {
        free_lines(p->plans.slots[i].arena.data);
        free_lines(p->turns.slots[i].arena.data);
    }
}
