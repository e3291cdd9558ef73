// The contract between the inner loops (loops/) and the code that plugs them into llama.cpp
// (plug/). Nothing here knows of ggml. Each file in sets/ fills one `struct kernels`.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define INLINE static inline __attribute__((always_inline))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

typedef uint16_t half;

INLINE int64_t divide_up(int64_t count, int64_t size) { return (count + size - 1) / size; }
INLINE int64_t round_up(int64_t count, int64_t size) { return divide_up(count, size) * size; }

// ---- Matrices

enum format { Q8_0, Q4_0, Q5_0, Q4_K, Q5_K, Q6_K, F16, BF16, FORMATS };

// A block of a GGUF row is some 32-bit words and some halves. Packing interleaves the blocks of
// PANEL output columns: first [word][column], then [half][column]. So one load gives the same word
// of many columns, no sum ever crosses lanes, and a packed matrix is no larger than the file's.
enum { PANEL = 32 };

struct layout {
    int weights;
    int words_at, words;
    int halves_at, halves;
    // Added to each signed weight, because the processor multiplies unsigned by signed bytes.
    int offset;
};

static const struct layout LAYOUTS[FORMATS] = {
    [Q8_0] = {.weights = 32, .words_at = 2, .words = 8, .halves = 1, .offset = 128},
    [Q4_0] = {.weights = 32, .words_at = 2, .words = 4, .halves = 1},
    [Q5_0] = {.weights = 32, .words_at = 2, .words = 5, .halves = 1},
    [Q4_K] = {.weights = 256, .words_at = 4, .words = 35, .halves = 2},
    [Q5_K] = {.weights = 256, .words_at = 4, .words = 43, .halves = 2},
    [Q6_K] = {.weights = 256, .words = 52, .halves_at = 208, .halves = 1, .offset = 32},
    [F16] = {.weights = 32, .halves = 32},
    [BF16] = {.weights = 32, .halves = 32},
};

INLINE int block_bytes(enum format format) {
    return 4 * LAYOUTS[format].words + 2 * LAYOUTS[format].halves;
}

INLINE bool is_quantized(enum format format) { return format < F16; }

// 32 activations, rounded to bytes. A value is its byte, times its scale, times the row's unit.
// `scale` and `correction` hold what the set's multiplication takes for each 16 of them.
struct group {
    int32_t bytes[8];
    int32_t scale[2];
    int32_t correction[2];
    float sum;
};

// The most rows that go through a panel at once. Their sums must stay in the first cache.
enum { CHUNK = 64 };

struct chunk {
    int rows;
    int64_t depth;
    float *out[CHUNK];
    // For F16 and BF16.
    const float *in[CHUNK];
    // Only for quantized weights: [depth / 32][rows], and [rows].
    const struct group *groups;
    const float *units;
};

// ---- Attention

// Visibility is planned for a block of rows at a time: bit r of `seers` is its row r.
enum { BLOCK_ROWS = 64 };
// A list of cells is cut into at most this many parts, which threads take in turn.
enum { MOST_PARTS = 32 };

struct cells {
    const int32_t *index;
    const uint64_t *seers;
    int count;
};

// Strides are in elements.
struct attention {
    const float *queries;
    const half *keys, *values, *mask;
    int64_t query_row, query_head, key_cell, key_head, value_cell, value_head, mask_row;
    int heads, group, key_size, value_size;
    // Scores are in units of log 2. With a `cap`, a score is cap * tanh(scale * q.k).
    float scale, cap;
};

// The softmax of one query over some of its cells, in a form that can be merged with others.
struct partial {
    float top, total;
    float sums[];
};

#define NO_SCORE (-1e30f)
#define LOG2_E 1.44269504f

INLINE size_t partial_bytes(const struct attention *a) {
    return sizeof(struct partial) + sizeof(float) * a->value_size;
}

INLINE struct partial *partial_at(const struct attention *a, const struct partial *first,
                                  int64_t index) {
    return (struct partial *)((char *)first + index * partial_bytes(a));
}

// ---- One instruction set

struct kernels {
    // The queries that `attend_shared` takes through a cell at once, and the least head size.
    int query_tile, lanes;

    // Writes a row's groups `stride` apart, and returns its unit.
    float (*quantize)(const float *x, int64_t depth, int offset, struct group *out, int stride);
    // Fills `columns` outputs of each row, from `column` on.
    void (*multiply[FORMATS])(const uint8_t *panel, const struct chunk *, int64_t column,
                              int columns);

    size_t (*attention_scratch)(const struct attention *, int rows);
    // One KV head of `rows` rows. `out` is [row][head], and starts at the first of them.
    void (*attend_shared)(const struct attention *, int first_row, int rows, int kv_head,
                          struct cells, struct partial *out, float *scratch);
    // Every head of one row, over those of the cells that have the bit `seer`. `out` is [head].
    void (*attend_own)(const struct attention *, int row, uint64_t seer, struct cells, bool biased,
                       struct partial *out, float *scratch);
    void (*merge)(const struct partial *const *parts, int count, float sink, int size, float *out);

    // Each of these allows `out` to be one of its inputs.
    void (*add)(float *out, const float *a, const float *b, int64_t size);
    void (*scale)(float *out, const float *a, const float *b, int64_t size);
    void (*swiglu)(float *out, const float *gate, const float *up, int64_t size);
    void (*geglu)(float *out, const float *gate, const float *up, int64_t size);
    void (*gelu)(float *out, const float *x, int64_t size);
    void (*normalize)(float *out, const float *x, int64_t size, bool centre, float epsilon);
    // `turns` holds a cosine and a sine wherever `x` holds the two halves of a pair.
    void (*rotate)(float *out, const float *x, const float *turns, int size, bool adjacent);
    void (*narrow)(half *out, const float *x, int64_t size);
};

extern const struct kernels avx2_kernels, avx2_vnni_kernels, avx512_kernels, avx512_vnni_kernels;
