// The contract between the inner loops (loops/) and the code that plugs them into llama.cpp
// (plug/). Nothing here knows of ggml. Each file in sets/ fills one `struct kernels`.
#pragma once

#include "formats.h"

#include <stddef.h>

#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

typedef uint16_t half;

INLINE int64_t divide_up(int64_t count, int64_t size) { return (count + size - 1) / size; }
INLINE int64_t round_up(int64_t count, int64_t size) { return divide_up(count, size) * size; }

// ---- Matrices

// 32 activations, rounded to bytes. A value is its byte, times its scale, times the row's unit.
#ifdef __aarch64__
struct group {
    // sets/neon_groups.h lays it out.
    _Alignas(16) uint8_t room[64];
};
#else
struct group {
    int32_t bytes[8];
    // What the set's multiplication takes for each 16 of them.
    int32_t scale[2];
    union {
        // For weights with an offset.
        int32_t correction[2];
        float half_sum[2];
    };
    float sum;
    // The unit of the group before, over this one's. It is set only in a row that is `uneven`.
    float rescale;
};
#endif

// Beside its halves, 0 and 1, the third part of a group that the loops may ask about.
enum { WHOLE = 2 };

// How a row was rounded. `unit` is that of its last group.
struct rounding {
    float unit;
    bool uneven;
};

// The most rows that go through a panel at once. Their sums must stay in the first cache.
enum { CHUNK = 64 };

struct chunk {
    int rows;
    int64_t depth;
    float *out[CHUNK];
    // As they were before any rounding.
    const float *in[CHUNK];
    // Only for quantized weights: [depth / 32][rows], and [rows].
    const struct group *groups;
    const struct rounding *roundings;
    // Whether any row is.
    bool uneven;
};

// Rows in 16-bit fixed point. Each SEGMENT of a row has a unit of its own.
enum { SEGMENT = 384, MOST_FIXED_ROWS = 320 };

struct fixed_rows {
    int rows;
    int64_t depth, segment_rows;
    // [segment][segment_rows][SEGMENT], and [segment][segment_rows].
    const int16_t *numbers;
    const float *units;
    float *out;
    int64_t out_row;
};

// ---- Attention

// Visibility is planned for a block of rows at a time: bit r of `seers` is its row r.
enum { BLOCK_ROWS = 64 };

struct cells {
    const int32_t *index;
    const uint64_t *seers;
    int count;
};

// The keys or the values of a layer. Strides are in bytes.
struct cache {
    const uint8_t *data;
    int64_t cell, head;
    // A head's numbers, and its bytes.
    int size, bytes;
    enum format format;
    // For a format that the loops do not read themselves.
    void (*to_float)(const void *, float *, int64_t);
};

// A query's softmax so far. A cell's weight is 2 to the power of its score less `base`.
struct softmax {
    float base, total;
};

struct attention {
    const float *queries, *sinks;
    int64_t query_row, query_head;
    struct cache keys, values;
    int heads, group;
    // Scores are in units of log 2. With a `cap`, a score is cap * tanh(scale * q.k).
    float scale, cap;
    // [row][head]. `attend_shared` leaves its weighted sums in `out`, and `attend_own` goes on.
    float *out;
    struct softmax *softmaxes;
};

// Some of the queries that a block of rows has for one KV head, counted row by row.
struct shared_queries {
    int first_row, kv_head, begin, end;
};

// Some heads of one row, which sees those cells that have the bit `seer`.
struct own_queries {
    int row, first_head, end_head;
    uint64_t seer;
    // Its row of the mask, if that is to be added to the scores.
    const half *biases;
    // Whether `attend_shared` has run for it.
    bool begun;
};

#define NO_SCORE (-1e30f)
#define LOG2_E 1.44269504f

// ---- Recurrent layers. Strides are in floats.

enum { LEAST_TAPS = 3, MOST_TAPS = 4, CHANNEL_RUN = 256, MOST_DELTA_SIZE = 512 };

struct convolution {
    // Weights are [channel][tap], and a sequence's state is its last inputs, [channel][tap - 1].
    const float *weights, *before, *in;
    // `out` is [sequence][token][channel].
    float *after, *out;
    int64_t before_sequence, after_sequence, in_token, in_sequence;
    int taps, tokens, channels, sequences;
    // The state as it was i tokens before the end goes to plane i, for a rollback to read.
    int planes;
    int64_t after_plane;
};

// Where something is for the first token, and how far on for each next.
struct series {
    const float *first;
    int64_t step;
};

// Some rows of one head's state, through all the tokens of one sequence. A row belongs to one
// channel of the values and of the output. `after` may be `before`.
struct delta_net {
    struct series query, key, value, gate, beta;
    const float *before;
    float *after, *out;
    int64_t out_step;
    int size, rows, tokens;
    bool gate_by_channel;
    // As for a convolution.
    int planes;
    int64_t after_plane;
};

// ---- Rows

enum { MOST_SORTED = 1024 };

// Functions of the values a and b, with the constants p and q. loops/rows.h has their formulas.
// clang-format off
#define EACH_MAP(X) \
    X(ADD) X(MULTIPLY) X(DIVIDE) X(AFFINE) X(CLAMP) X(GELU) X(SILU) X(SIGMOID) X(SOFTPLUS) \
    X(SWIGLU) X(GEGLU) X(CLAMPED_SWIGLU)
// clang-format on

enum map { EACH_MAP(LISTED) MAPS };

// ---- One instruction set

struct kernels {
    // The queries that `attend_shared` takes through a cell at once, and the least head size.
    int query_tile, lanes;

    // Makes a panel of PANEL rows as a file has them, of which `rows` exist.
    void (*pack[FORMATS])(uint8_t *panel, const uint8_t *plain, size_t row_bytes, int rows);
    // Writes one row's part of a chunk's groups, for weights with that `integer_offset`.
    struct rounding (*quantize)(const float *x, int64_t depth, int offset, struct group *groups,
                                int row, int rows);
    // Fills each row's outputs from column `begin`, a panel's first, to `end`.
    void (*multiply[FORMATS])(const uint8_t *weights, const struct chunk *, int64_t begin,
                              int64_t end);
    // Likewise for a chunk of one row, and quantized weights as a file has them. `end` is a
    // panel's first column too.
    void (*multiply_plain[FORMATS])(const uint8_t *weights, const struct chunk *, int64_t begin,
                                    int64_t end);
    // Only where fixed point is faster than floats. The first rounds one segment, and says whether
    // that kept enough of it. The second is as `multiply[F16]`.
    bool (*round_to_fixed)(const float *x, int size, int16_t *out, float *unit);
    void (*multiply_fixed)(const uint8_t *weights, const struct fixed_rows *, int64_t begin,
                           int64_t end);
    // Plain rows of F16 or F32, `stride` bytes apart, each times `x`.
    void (*dots)(enum format, float *out, const void *weights, size_t stride, int64_t rows,
                 const float *x, int64_t depth);

    size_t (*attention_scratch)(const struct attention *, int rows);
    void (*attend_shared)(const struct attention *, const struct shared_queries *, struct cells,
                          float *scratch);
    void (*attend_own)(const struct attention *, const struct own_queries *, struct cells,
                       float *scratch);

    // `count` channels from `first` on. It is a multiple of 16, and at most CHANNEL_RUN.
    void (*convolve)(const struct convolution *, int first, int count);
    void (*delta_net)(const struct delta_net *);

    float (*sum)(const float *x, int64_t size);
    // The indices of the values, the largest first. Equal values keep their order.
    void (*sort_descending)(int32_t *out, const float *x, int size);

    // Each of these allows `out` to be one of its inputs.
    void (*softmax)(float *out, const float *x, int64_t size);
    // With no `b`, each of its values is `p`.
    void (*map[MAPS])(float *out, const float *a, const float *b, int64_t size, float p, float q);
    void (*normalize)(float *out, const float *x, int64_t size, bool centre, float epsilon);
    // `turns` holds a cosine and a sine wherever `x` holds the two halves of a pair.
    void (*rotate)(float *out, const float *x, const float *turns, int size, bool adjacent);
    void (*narrow)(half *out, const float *x, int64_t size);
};

extern const struct kernels avx2_kernels, avx2_vnni_kernels, avx512_kernels, avx512_vnni_kernels;
extern const struct kernels neon_kernels, neon_i8mm_kernels;
