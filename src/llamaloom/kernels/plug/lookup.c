// Rows of a packed table, so that a model whose output shares its embeddings holds them once.
#include "plug.h"

bool can_look_up(const struct tensor *node) {
    const struct tensor *table = node->src[0], *ids = node->src[1];
    return node->op == OP_GET_ROWS && is_packed(table) && lies_on_panels(table) &&
           row_count(table) == table->ne[1] && row_count(ids) == 1 && node->type == TYPE_F32;
}

static void look_up(const struct task *task, int64_t begin, int64_t end, void *scratch) {
    const struct tensor *node = task->node, *table = node->src[0], *ids = node->src[1];
    for (int64_t i = begin; i < end; i++) {
        const int32_t id = *(int32_t *)((char *)ids->data + i * ids->nb[0]);
        void *out = (float *)node->data + i * node->ne[0];
        const bool floats = table->type == TYPE_F32;
        read_packed_row(table, MIN(MAX(id, 0), table->ne[1] - 1), floats ? out : scratch);
        if (!floats)
            ggml.get_type_traits(table->type)->to_float(scratch, out, node->ne[0]);
    }
}

void add_lookup(struct program *p, const struct tensor *node) {
    reserve_scratch(p, node->src[0]->nb[1]);
    add_task(p, &(struct task){.run = look_up,
                               .sharing = BY_ROW,
                               .items = row_count(node),
                               .node = node,
                               .writes = by_rows(node),
                               .reads = {whole(node->src[1])}});
}
