// Packed weights times rows: one matrix for all the rows, one of a stack for each run of them, or
// for each row an expert of its own.
//
// The rows are put in order, expert by expert, and cut into chunks. Each chunk is rounded once,
// and then goes through each panel. Nodes with the same input share the order and the rounding.
#include "plug.h"

struct batch {
    int expert, first, rows;
};

// The parts of the memo. Only experts have `count`, `order` and `batches`.
struct prepared {
    int *count, *order;
    struct batch *batches;
    struct rounding *roundings;
    struct group *groups;
    size_t bytes;
};

// The expert of a row that has none. Its output is zero.
enum { NO_EXPERT = -1 };

static bool has_experts(const struct tensor *node) { return node->op == OP_MUL_MAT_ID; }

// Packing a matrix for one product pays only if it is quantized.
static bool takes_plain(const struct tensor *w) {
    return is_plain_matrix(w) && is_quantized(format_of(w));
}

bool can_multiply(const struct tensor *node) {
    const struct tensor *w = node->src[0], *x = node->src[1];
    return (node->op == OP_MUL_MAT || has_experts(node)) && (is_packed(w) || takes_plain(w)) &&
           lies_on_panels(w) && w->ne[3] == 1 && (w->ne[2] == 1 || x->ne[3] == 1) &&
           x->type == TYPE_F32 && x->nb[0] == sizeof(float) && node->type == TYPE_F32;
}

static struct prepared prepared_in(void *memo, const struct tensor *node) {
    const struct tensor *w = node->src[0];
    const int64_t rows = row_count(node);
    struct prepared p = {0};
    if (has_experts(node)) {
        p.count = carve(memo, &p.bytes, sizeof(int));
        p.order = carve(memo, &p.bytes, rows * sizeof(int));
        p.batches = carve(memo, &p.bytes, (w->ne[2] + 1 + rows / CHUNK) * sizeof(struct batch));
    }
    if (is_quantized(format_of(w))) {
        p.roundings = carve(memo, &p.bytes, rows * sizeof(struct rounding));
        p.groups = carve(memo, &p.bytes, rows * w->ne[0] / 32 * sizeof(struct group));
    }
    return p;
}

// Without experts, each matrix has `rows` rows, which are cut into equal chunks.
struct cut {
    int rows, chunks, chunk_rows;
};

static struct cut cut_of(const struct tensor *node) {
    const int rows = row_count(node) / node->src[0]->ne[2];
    const int size = divide_up(rows, divide_up(rows, CHUNK));
    return (struct cut){rows, divide_up(rows, size), size};
}

static struct batch batch_at(const struct prepared *p, const struct tensor *node, int index) {
    if (has_experts(node))
        return p->batches[index];
    const struct cut cut = cut_of(node);
    const int matrix = index / cut.chunks, done = index % cut.chunks * cut.chunk_rows;
    return (struct batch){matrix, matrix * cut.rows + done, MIN(cut.chunk_rows, cut.rows - done)};
}

// The experts that a token uses may all read one row.
const float *input_of(const struct tensor *node, int row) {
    const struct tensor *x = node->src[1];
    const int i1 = row % (int)node->ne[1] % (int)x->ne[1], outer = row / (int)node->ne[1];
    const int i2 = outer % (int)node->ne[2], i3 = outer / (int)node->ne[2];
    return (const float *)((char *)x->data + i1 * x->nb[1] + i2 * x->nb[2] + i3 * x->nb[3]);
}

static int expert_of(const struct tensor *node, int row) {
    const struct tensor *ids = node->src[2];
    const int32_t expert = *(int32_t *)((char *)ids->data + row % ids->ne[0] * ids->nb[0] +
                                        row / ids->ne[0] * ids->nb[1]);
    return expert >= 0 && expert < node->src[0]->ne[2] ? expert : NO_EXPERT;
}

static void route(const struct task *task, int64_t begin, int64_t end, void *scratch) {
    const struct tensor *node = task->node;
    const struct prepared p = prepared_in(task->memo, node);
    const int rows = row_count(node), experts = node->src[0]->ne[2];
    int *place = (int *)memset(scratch, 0, (experts + 1) * sizeof(int)) - NO_EXPERT;
    for (int row = 0; row < rows; row++)
        place[expert_of(node, row)]++;
    *p.count = 0;
    for (int expert = NO_EXPERT, first = 0; expert < experts; expert++) {
        const int count = place[expert];
        for (int done = 0; done < count; done += CHUNK)
            p.batches[(*p.count)++] =
                (struct batch){expert, first + done, MIN(CHUNK, count - done)};
        place[expert] = first;
        first += count;
    }
    for (int row = 0; row < rows; row++)
        p.order[place[expert_of(node, row)]++] = row;
}

static void round_row(const struct task *task, const struct prepared *p, struct batch batch,
                      int at) {
    const struct tensor *w = task->node->src[0];
    struct group *groups = p->groups + batch.first * w->ne[0] / 32;
    p->roundings[at] =
        task->kernels->quantize(input_of(task->node, p->order ? p->order[at] : at), w->ne[0],
                                integer_offset(format_of(w)), groups, at - batch.first, batch.rows);
}

static void round_rows(const struct task *task, int64_t begin, int64_t end, void *scratch) {
    const struct prepared p = prepared_in(task->memo, task->node);
    const struct cut cut = cut_of(task->node);
    for (int row = begin; row < end; row++) {
        const int index = row / cut.rows * cut.chunks + row % cut.rows / cut.chunk_rows;
        round_row(task, &p, batch_at(&p, task->node, index), row);
    }
}

static void round_batches(const struct task *task, int64_t begin, int64_t end, void *scratch) {
    const struct prepared p = prepared_in(task->memo, task->node);
    for (const struct batch *batch = p.batches + begin; batch < p.batches + end; batch++)
        for (int row = 0; row < batch->rows; row++)
            round_row(task, &p, *batch, batch->first + row);
}

static void fill_chunk(struct chunk *chunk, const struct prepared *p, const struct tensor *node,
                       struct batch batch) {
    chunk->rows = batch.rows;
    chunk->depth = node->src[0]->ne[0];
    for (int i = 0; i < batch.rows; i++) {
        const int row = p->order ? p->order[batch.first + i] : batch.first + i;
        chunk->out[i] = (float *)node->data + row * node->ne[0];
        chunk->in[i] = input_of(node, row);
    }
    chunk->groups = p->groups ? p->groups + batch.first * chunk->depth / 32 : NULL;
    chunk->roundings = p->groups ? p->roundings + batch.first : NULL;
    chunk->uneven = false;
    for (int i = 0; p->groups && i < batch.rows; i++)
        chunk->uneven |= chunk->roundings[i].uneven;
}

// Weights that must stay as the file has them are packed here, one panel at a time.
static void multiply_plain(const struct task *task, const uint8_t *weights, struct chunk *chunk,
                           int64_t first, int64_t last, uint8_t *panel) {
    const struct tensor *w = task->node->src[0];
    const enum format format = format_of(w);
    if (chunk->rows == 1) {
        task->kernels->multiply_plain[format](weights, chunk, first, last / PANEL * PANEL);
        first = last / PANEL * PANEL;
    }
    for (int64_t column = first, moved = 0; column < last; moved = column, column += PANEL) {
        const int columns = MIN(PANEL, last - column);
        for (int row = 0; row < chunk->rows; row++)
            chunk->out[row] += column - moved;
        task->kernels->pack[format](panel, weights + column * w->nb[1], w->nb[1], columns);
        task->kernels->multiply[format](panel, chunk, 0, columns);
    }
}

// An item is one panel for one batch.
static void multiply(const struct task *task, int64_t begin, int64_t end, void *scratch) {
    const struct tensor *node = task->node, *w = node->src[0];
    const struct prepared p = prepared_in(task->memo, node);
    const enum format format = format_of(w);
    const int64_t panels = divide_up(w->ne[1], PANEL);
    struct chunk chunk;
    for (int64_t item = begin; item < end;) {
        const struct batch batch = batch_at(&p, node, item / panels);
        fill_chunk(&chunk, &p, node, batch);
        const int64_t count = MIN(panels - item % panels, end - item);
        const int64_t first = item % panels * PANEL, last = MIN(first + count * PANEL, w->ne[1]);
        const uint8_t *weights = (uint8_t *)w->data + MAX(batch.expert, 0) * w->nb[2];
        if (batch.expert == NO_EXPERT)
            for (int row = 0; row < batch.rows; row++)
                memset(chunk.out[row] + first, 0, (last - first) * sizeof(float));
        else if (is_packed(w))
            task->kernels->multiply[format](weights, &chunk, first, last);
        else
            multiply_plain(task, weights, &chunk, first, last, scratch);
        item += count;
    }
}

// A draft needs only the logits of likely tokens. While this thread has `panels` set, a matrix of
// that many `columns` computes only those. They rise from 0, and one past the last follows them.
static _Thread_local struct {
    int64_t columns, count;
    const int32_t *panels;
} wanted;

EXPORT void loom_want_panels(int64_t columns, int64_t count, const int32_t *panels) {
    wanted.columns = columns, wanted.count = count, wanted.panels = panels;
}

// An item is one of the wanted panels. The columns from there to the next get minus infinity.
static void multiply_wanted(const struct task *task, int64_t begin, int64_t end, void *scratch) {
    const struct tensor *node = task->node;
    const int32_t *panels = task->panels;
    for (int64_t next; begin < end; begin = next) {
        for (next = begin + 1; next < end && panels[next] == panels[next - 1] + 1;)
            next++;
        multiply(task, panels[begin], panels[next - 1] + 1, scratch);
        const int64_t from = (panels[next - 1] + 1) * PANEL;
        const int64_t to = MIN(panels[next] * PANEL, node->ne[0]);
        for (int64_t row = 0; row < row_count(node); row++)
            for (int64_t column = from; column < to; column++)
                ((float *)node->data)[row * node->ne[0] + column] = -__builtin_inff();
    }
}

static bool prepared_alike(const struct tensor *a, const struct tensor *b) {
    const enum format one = format_of(a->src[0]), other = format_of(b->src[0]);
    return a->src[1] == b->src[1] && a->src[2] == b->src[2] &&
           a->src[0]->ne[2] == b->src[0]->ne[2] && is_quantized(one) == is_quantized(other) &&
           integer_offset(one) == integer_offset(other);
}

static void add_preparation(struct program *p, const struct tensor *node) {
    struct memo *memo = &p->activations;
    void *data = reserve(p, &memo->arena, prepared_in(NULL, node).bytes);
    const struct region prepared = region_of(&memo->arena);
    memo->node = node;
    memo->sources[0] = whole(node->src[1]);
    memo->sources[1] = whole(node->src[2]);
    struct task task = {.sharing = BY_ROW, .node = node, .memo = data, .writes = prepared};
    if (has_experts(node)) {
        reserve_scratch(p, (node->src[0]->ne[2] + 1) * sizeof(int));
        task.run = route;
        task.items = 1;
        task.reads[0] = memo->sources[1];
        add_task(p, &task);
        task.run = round_batches;
        task.sharing = BY_ITEM;
        task.batches = prepared_in(data, node).count;
    } else {
        task.run = round_rows;
        task.items = row_count(node);
    }
    task.reads[0] = by_rows(node->src[1]);
    if (is_quantized(format_of(node->src[0])))
        add_task(p, &task);
}

void add_product(struct program *p, const struct tensor *node) {
    const struct tensor *w = node->src[0];
    const bool quantized = is_quantized(format_of(w)), prepared = quantized || has_experts(node);
    p->tokens = has_experts(node) ? node->ne[2] : row_count(node) / w->ne[2];
    if (prepared && !(p->activations.node && prepared_alike(p->activations.node, node)))
        add_preparation(p, node);
    struct task task = {.run = multiply,
                        .sharing = BY_RUN,
                        .items = divide_up(w->ne[1], PANEL),
                        .node = node,
                        .memo = p->activations.arena.data,
                        .writes = whole(node)};
    if (has_experts(node))
        task.batches = prepared_in(task.memo, node).count;
    else
        task.items *= w->ne[2] * cut_of(node).chunks;
    if (!is_packed(w))
        reserve_scratch(p, PANEL * w->nb[1]);
    if (wanted.panels && w->ne[1] == wanted.columns && !has_experts(node) && w->ne[2] == 1 &&
        row_count(node) <= CHUNK) {
        task.run = multiply_wanted;
        task.items = wanted.count;
        task.panels = wanted.panels;
    }
    if (prepared)
        task.reads[0] = region_of(&p->activations.arena);
    if (!quantized)
        task.reads[1] = whole(node->src[1]);
    add_task(p, &task);
}
