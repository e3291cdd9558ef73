// Gives each node of a graph to the operation that takes it, and has the stock backend run the
// result.
#include "plug.h"

static bool computes(const struct tensor *node) {
    return !is_view(node) && node->flags & TENSOR_FLAG_COMPUTE && node->ne[0] && row_count(node);
}

// Returns what to count the node as.
static enum count add_operation(struct program *p, int at) {
    struct tensor *node = p->graph->nodes[at];
    struct fusion *fusion = fusion_at(p, at);
    if (fusion->add) {
        fusion->add(p, node, fusion);
        return UNCOUNTED;
    }
    if (add_convolution(p, at) || add_state_gather(p, at))
        return RECURRENCES;
    if (can_apply_delta_net(node)) {
        add_delta_net(p, node, fusion);
        return UNCOUNTED;
    }
    if (can_multiply(node) && !is_left(p->loom, node->src[0])) {
        if (takes_fixed_point(p->loom, node))
            add_fixed_product(p, node);
        else
            add_product(p, node);
        return PRODUCTS;
    }
    if (can_look_up(node)) {
        add_lookup(p, node);
        return UNCOUNTED;
    }
    if (can_attend(p->loom->kernels, node)) {
        add_attention(p, node);
        return ATTENTIONS;
    }
    if (can_rotate(node)) {
        add_rotation(p, node);
        return ROW_OPS;
    }
    if (add_row_op(p, node))
        return ROW_OPS;
    add_node(p, node);
    return STOCK_OPS;
}

int compute_graph(struct program *p, const struct graph *graph) {
    int counts[UNCOUNTED + 1];
    p->failed = false;
    // Tasks point into the arenas, so they are made again if one has grown meanwhile.
    do {
        memset(counts, 0, sizeof counts);
        start_program(p, graph);
        for (int at = 0; at < graph->n_nodes && !p->failed; at++) {
            if (!computes(graph->nodes[at]))
                continue;
            counts[add_operation(p, at)]++;
            forget_memos(p, whole(graph->nodes[at]));
        }
        reserve(p, &p->scratch, p->threads * p->scratch_bytes);
    } while (p->moved && !p->failed);
    if (p->failed)
        return STATUS_ALLOC_FAILED;
    for (enum count kind = 0; kind < UNCOUNTED; kind++)
        p->loom->counts[kind] += counts[kind];
    struct graph rewritten = *graph;
    rewritten.nodes = p->nodes.data;
    rewritten.size = rewritten.n_nodes = p->node_count;
    rewritten.uid = 0;
    return p->cpu->iface.graph_compute(p->cpu, &rewritten);
}
