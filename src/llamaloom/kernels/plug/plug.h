// What the files of this folder share.
//
// A model is given one private device. Its weights go into a buffer that packs them (weights.c).
// Its backend takes a whole graph (rewrite.c), turns the nodes that it can compute into tasks
// (products.c, attention.c and others), groups those into steps (tasks.c), and hands the result to
// a stock CPU backend, which supplies the threads and computes every other node.
#pragma once

#include "../export.h"
#include "../kernels.h"
#include "engine.h"
#include "system.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#define COUNT(array) ((int)(sizeof(array) / sizeof *(array)))

// ---- device.c

// device.py declares these two as well.
struct settings {
    int threads;
    // Whether to pack weights at all; whether they come from a mapped file; whether to lock them.
    bool pack, mapped, lock;
    // mtmd knows no extra buffer types, and loads a projector into the default one. With this set,
    // that is the one that packs, until the first backend starts.
    bool weights_first;
    // Whether F16 matrices are multiplied in fixed point, which pays from about ten rows on.
    bool fixed_point;
    // A bit for each of ggml's types that is not to be packed.
    uint64_t left_types;
};

enum count {
    PACKED_BYTES,
    UNPACKED_BYTES,
    PRODUCTS,
    ATTENTIONS,
    ROW_OPS,
    RECURRENCES,
    STOCK_OPS,
    UNCOUNTED
};

struct loom {
    struct device device;
    struct device *cpu;
    struct buffer_type weights, *extra_types[2];
    const struct kernels *kernels;
    struct settings settings;
    _Atomic int64_t counts[UNCOUNTED];
};

void start_device(struct loom *);

// ---- plain_rows.c

// Writes one row of a panel as the file had it.
void unpack_row(enum format, uint8_t *plain, const uint8_t *panel, size_t row_bytes, int row);

// ---- weights.c

// A panel of fewer rows would be mostly padding.
enum { LEAST_ROWS = 8 };

extern const struct buffer_type_methods WEIGHT_METHODS;

// FORMATS for a type that has no kernel.
enum format format_of(const struct tensor *);
// Whether the set in use leaves matrices of its type to llama.cpp.
bool is_left(const struct loom *, const struct tensor *);
// Whether the tensor, or the one that it is a view of, is held in panels.
bool is_packed(const struct tensor *);
// Whether it lies in RAM as ggml lays it out, and whether it is then weights that we could pack.
bool is_in_ram(const struct tensor *);
bool is_plain_matrix(const struct tensor *);
// A view is as good as a matrix of its own if it is whole panels of whole rows.
bool lies_on_panels(const struct tensor *);
// Writes a row of a packed tensor as the file had it.
void read_packed_row(const struct tensor *, int64_t row, uint8_t *out);

// ---- tasks.c

// Bytes that a task touches. With a `stride`, its item i touches only the ith stride of them.
struct region {
    const char *start;
    size_t bytes, stride;
};

struct arena {
    void *data;
    size_t bytes;
};

// Something derived from `node`'s inputs, which later nodes reuse until `sources` are written.
struct memo {
    struct arena arena;
    const struct tensor *node;
    struct region sources[2];
};

enum { MEMOS = 4 };

// A few memos of one kind. The oldest makes way.
struct memos {
    struct memo slots[MEMOS];
    int made;
};

enum sharing {
    // Each thread takes a fixed range, so a row stays with one thread from task to task. Such a
    // task is run for one item at a time.
    BY_ROW,
    // Threads take shrinking runs of items, which keeps their reading in long streams.
    BY_RUN,
    // Threads take one item at a time, for items of unlike size.
    BY_ITEM,
};

struct task {
    void (*run)(const struct task *, int64_t begin, int64_t end, void *scratch);
    enum sharing sharing;
    int64_t items;
    // If set, `items` is multiplied by this, which an earlier task works out.
    const int *batches;
    const struct tensor *node;
    const struct kernels *kernels;
    void *memo, *partials;
    // For a product that computes only some of its panels.
    const int32_t *panels;
    // For the operations on rows.
    int item_rows;
    enum map map;
    // `state` is a recurrent layer's, which the task may both read and write.
    struct region writes, state, reads[6];
    _Alignas(64) _Atomic int64_t taken;
};

enum { MOST_SLOTS = 256 };

struct program;

// The part that a node plays in a group that is computed as one. The group's first node sets it.
struct fusion {
    void (*add)(struct program *, const struct tensor *node, struct fusion *);
    // The group's main operation, and the node that stores its new state.
    const struct tensor *main, *store;
    // For each of the gathered states, the plane of its own slot that it lies in, or else MOVED.
    int8_t planes[MOST_SLOTS];
};

// One backend's graph as it is rewritten, and the memory that its tasks work in.
struct program {
    struct loom *loom;
    struct backend *cpu;
    int threads;
    const struct graph *graph;
    // The tokens of the last product, which the operations after it most likely have too.
    int64_t tokens;
    struct arena nodes, steps, tasks, fusions, scratch, partials;
    struct memo activations, fixed_activations;
    struct memos plans, turns;
    int node_count, step_count, task_count;
    // The step that still takes tasks, if any.
    struct step *open;
    size_t scratch_bytes;
    bool moved, failed;
};

// Empties the program, to be filled from that graph.
void start_program(struct program *, const struct graph *);
void free_program(struct program *);

// The arena's memory, now at least this large. It loses its content when it grows.
void *reserve(struct program *, struct arena *, size_t bytes);
void reserve_scratch(struct program *, size_t bytes);
void add_task(struct program *, const struct task *);
// These two add a node, or a copy of one, for the stock kernels.
void add_node(struct program *, struct tensor *);
struct tensor *add_stock_copy(struct program *, const struct tensor *);
// The memo whose node is `alike`, or else an empty one.
struct memo *find_memo(struct memos *, const struct tensor *node,
                       bool (*alike)(const struct tensor *, const struct tensor *));
void forget_memos(struct program *, struct region written);

struct region whole(const struct tensor *);
// The tensor, by item where its outer dimensions make so many evenly spaced parts.
struct region by_items(const struct tensor *, int64_t items);
void add_nothing(struct program *, const struct tensor *, struct fusion *);

INLINE struct fusion *fusion_at(const struct program *p, int at) {
    return (struct fusion *)p->fusions.data + at;
}

// The next `bytes` of a memo, of which `used` are taken. With no memo, this only counts.
INLINE void *carve(void *memo, size_t *used, size_t bytes) {
    const uintptr_t start = (uintptr_t)memo + *used;
    *used += round_up(bytes, 64);
    return (void *)start;
}

INLINE struct region region_of(const struct arena *arena) {
    return (struct region){arena->data, arena->bytes, 0};
}

INLINE int64_t row_count(const struct tensor *t) { return t->ne[1] * t->ne[2] * t->ne[3]; }

INLINE struct region by_rows(const struct tensor *t) { return by_items(t, row_count(t)); }

INLINE const struct tensor *root_of(const struct tensor *t) {
    return t->view_src ? t->view_src : t;
}

INLINE bool same_shape(const struct tensor *a, const struct tensor *b) {
    return !memcmp(a->ne, b->ne, sizeof a->ne);
}

// Whether each row is a plain array of F32 or F16.
INLINE bool has_rows(const struct tensor *t, int type) {
    return t && t->type == type && t->nb[0] == (type == TYPE_F16 ? sizeof(half) : sizeof(float)) &&
           !is_packed(t);
}

// Whether all of it is one plain array of F32.
INLINE bool is_dense(const struct tensor *t) {
    return has_rows(t, TYPE_F32) && by_rows(t).stride == t->ne[0] * sizeof(float);
}

INLINE bool is_view(const struct tensor *node) {
    return node->op == OP_NONE || node->op == OP_RESHAPE || node->op == OP_VIEW ||
           node->op == OP_PERMUTE || node->op == OP_TRANSPOSE;
}

INLINE float float_parameter(const struct tensor *node, int index) {
    float value;
    memcpy(&value, node->op_params + index, sizeof value);
    return value;
}

// ---- products.c, fixed_point.c, lookup.c, attention.c, rotation.c and rows.c

bool can_multiply(const struct tensor *node);
void add_product(struct program *, const struct tensor *node);
// The row of the input from which a product computes that row of its output.
const float *input_of(const struct tensor *node, int row);
// Whether a product that we can multiply is done in fixed point.
bool takes_fixed_point(const struct loom *, const struct tensor *node);
void add_fixed_product(struct program *, const struct tensor *node);
bool can_look_up(const struct tensor *node);
void add_lookup(struct program *, const struct tensor *node);
bool can_attend(const struct kernels *, const struct tensor *node);
void add_attention(struct program *, const struct tensor *node);
bool can_rotate(const struct tensor *node);
void add_rotation(struct program *, const struct tensor *node);
// False, and no change, if the node is not one of ours.
bool add_row_op(struct program *, const struct tensor *node);

// ---- readers.c, convolution.c and delta_net.c

// False unless the node at `at` has just two readers, direct or through views, in this graph.
bool find_two_readers(const struct graph *, int at, int readers[2]);
// Skips `t`, its first source and so on, as far as only the node at `reader` needed them.
void leave_out(struct program *, const struct tensor *t, int reader);
// Whether a node between those two reads or writes the tensor that `t` is or views.
bool is_used_between(const struct graph *, const struct tensor *t, int after, int before);
// These two are false, and change nothing, unless the node at `at` begins their group.
bool add_convolution(struct program *, int at);
bool add_state_gather(struct program *, int at);
bool can_apply_delta_net(const struct tensor *node);
void add_delta_net(struct program *, const struct tensor *node, struct fusion *);

// ---- rewrite.c

int compute_graph(struct program *, const struct graph *);

// ---- positions.c

struct positions;

// NULL for keys that are not a cache's, such as an encoder's. Those lie in order.
const struct positions *positions_of(const struct tensor *keys);
// `spare` has room for as many cells.
void sort_by_position(int32_t *cells, int count, const struct positions *, int32_t *spare);

// ---- visibility.c

// Rows of one attention. With no mask, every row sees every cell.
struct block {
    // With `lists`, the rows come in slices, and a slice's list gives the cell of each column.
    const struct tensor *mask, *lists;
    const struct positions *positions;
    int first_row, rows, cells, group;
};

// Which cells a block of rows sees. The first `shared` are for `attend_shared`, and each row's own
// lie between its `own_from` and `own_to`.
struct plan {
    int shared, own_from[BLOCK_ROWS], own_to[BLOCK_ROWS];
    // Whether the mask holds more than 0 and minus infinity.
    bool biased;
    int32_t *index;
    uint64_t seers[];
};

INLINE const half *mask_row(const struct tensor *mask, int row) {
    return (half *)((char *)mask->data + row % mask->ne[1] * mask->nb[1] +
                    row / mask->ne[1] * mask->nb[3]);
}

INLINE size_t plan_bytes(int64_t cells) {
    return round_up(sizeof(struct plan) + cells * (sizeof(uint64_t) + sizeof(int32_t)), 64);
}

INLINE size_t plan_scratch(int64_t cells) {
    return cells * (sizeof(uint64_t) + sizeof(int32_t) + sizeof(uint8_t));
}

void plan_block(struct plan *, const struct kernels *, const struct block *, void *scratch);
