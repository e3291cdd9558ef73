// The types of weights: where the parts of a block lie, and how its numbers are made of them.
// Packing and the loops both read these descriptions.
#pragma once

#include <stdbool.h>
#include <stdint.h>

#define INLINE static inline __attribute__((always_inline))

// Calls X with each name. They are ggml's.
// clang-format off
#define EACH_QUANTIZED(X) \
    X(Q8_0) X(Q4_0) X(Q4_1) X(Q5_0) X(Q5_1) X(IQ4_NL) X(MXFP4) X(NVFP4) \
    X(Q2_K) X(Q3_K) X(Q4_K) X(Q5_K) X(Q6_K) X(IQ4_XS) X(IQ3_XXS) X(IQ3_S)
// clang-format on
#define EACH_FLOAT(X) X(F16) X(BF16) X(F32)

#define LISTED(name) name,
enum format { EACH_QUANTIZED(LISTED) EACH_FLOAT(LISTED) FORMATS };

// A block of a GGUF row is some halves, some 32-bit words and some bytes. Packing interleaves the
// blocks of PANEL output columns: first [half][column], then the words and the bytes likewise. So
// one load gives the same word of many columns, no sum ever crosses lanes, and a packed matrix is
// no larger than the file's.
enum { PANEL = 32, MOST_BLOCK_BYTES = 256 };

// Where a run of them starts in the file's block, in bytes, and how many it has.
struct run {
    int at, count;
};

// x86 multiplies unsigned by signed bytes, so a weight is read as an unsigned code. Its value is
// scale * (code - zero - offset) + minimum.
struct layout {
    int weights;
    struct run words, halves, bytes;
    // A code is a field of `low_bits`, below a field of `high_bits` that is stored elsewhere.
    int low_bits, high_bits;
    // If set, the field is an index into these 16 codes.
    const uint8_t *table;
    // Whether the block holds, for each four weights, signs and an index into a grid of levels.
    bool has_grid;
    // A `zero` is taken off in floats, once for 32 weights. An `offset` is taken off in integers,
    // once for 16, which codes of more than five bits need in order not to overflow.
    int zero, offset;
    // Whether each 16 weights have a scale and a minimum of their own, and not each 32.
    bool fine;
};

static const uint8_t IQ4_CODES[16] = {1,   24,  45,  63,  79,  93,  106, 118,
                                      129, 141, 153, 166, 181, 197, 217, 241};
static const uint8_t FP4_CODES[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
// A level, below a sign.
static const uint8_t IQ3_XXS_CODES[16] = {34, 38, 42, 46, 50, 54, 58, 63,
                                          30, 26, 22, 18, 14, 10, 6,  1};
static const uint8_t IQ3_S_CODES[16] = {33, 35, 37, 39, 41, 43, 45, 47,
                                        31, 29, 27, 25, 23, 21, 19, 17};

static const struct layout LAYOUTS[FORMATS] = {
    [Q8_0] = {.weights = 32, .words = {2, 8}, .halves = {0, 1}, .low_bits = 8, .offset = 128},
    [Q4_0] = {.weights = 32, .words = {2, 4}, .halves = {0, 1}, .low_bits = 4, .zero = 8},
    [Q4_1] = {.weights = 32, .words = {4, 4}, .halves = {0, 2}, .low_bits = 4},
    [Q5_0] = {.weights = 32,
              .words = {2, 5},
              .halves = {0, 1},
              .low_bits = 4,
              .high_bits = 1,
              .zero = 16},
    [Q5_1] = {.weights = 32, .words = {4, 5}, .halves = {0, 2}, .low_bits = 4, .high_bits = 1},
    [IQ4_NL] = {.weights = 32,
                .words = {2, 4},
                .halves = {0, 1},
                .low_bits = 4,
                .table = IQ4_CODES,
                .offset = 128},
    [MXFP4] = {.weights = 32,
               .words = {1, 4},
               .bytes = {0, 1},
               .low_bits = 4,
               .table = FP4_CODES,
               .offset = 12},
    [NVFP4] = {.weights = 64,
               .words = {0, 9},
               .low_bits = 4,
               .table = FP4_CODES,
               .offset = 12,
               .fine = true},
    [Q2_K] = {.weights = 256, .words = {0, 20}, .halves = {80, 2}, .low_bits = 2, .fine = true},
    [Q3_K] = {.weights = 256,
              .words = {0, 27},
              .halves = {108, 1},
              .low_bits = 2,
              .high_bits = 1,
              .offset = 4,
              .fine = true},
    [Q4_K] = {.weights = 256, .words = {4, 35}, .halves = {0, 2}, .low_bits = 4},
    [Q5_K] = {.weights = 256, .words = {4, 43}, .halves = {0, 2}, .low_bits = 4, .high_bits = 1},
    [Q6_K] = {.weights = 256,
              .words = {0, 52},
              .halves = {208, 1},
              .low_bits = 4,
              .high_bits = 2,
              .offset = 32,
              .fine = true},
    [IQ4_XS] = {.weights = 256,
                .words = {4, 33},
                .halves = {0, 2},
                .low_bits = 4,
                .table = IQ4_CODES,
                .offset = 128},
    [IQ3_XXS] = {.weights = 256,
                 .words = {2, 24},
                 .halves = {0, 1},
                 .low_bits = 4,
                 .table = IQ3_XXS_CODES,
                 .has_grid = true,
                 .offset = 32},
    [IQ3_S] = {.weights = 256,
               .words = {2, 27},
               .halves = {0, 1},
               .low_bits = 4,
               .table = IQ3_S_CODES,
               .has_grid = true,
               .offset = 32},
    [F16] = {.weights = 32, .halves = {0, 32}},
    [BF16] = {.weights = 32, .halves = {0, 32}},
    [F32] = {.weights = 32, .words = {0, 32}},
};

// Where the words and the bytes start in a packed block, and where it ends, over PANEL.
INLINE int words_start(enum format format) { return 2 * LAYOUTS[format].halves.count; }
INLINE int bytes_start(enum format format) {
    return words_start(format) + 4 * LAYOUTS[format].words.count;
}
INLINE int block_bytes(enum format format) {
    return bytes_start(format) + LAYOUTS[format].bytes.count;
}

INLINE bool is_quantized(enum format format) { return LAYOUTS[format].low_bits; }

// ARM multiplies signed bytes. There, whole bytes and the codes of a table already lack their
// offset, and a zero is taken off in integers.
#ifdef __aarch64__
#define SIGNED_CODES 1
#else
#define SIGNED_CODES 0
#endif

// The bits that turn a word of Q8_0's signed codes into unsigned ones, where the loops need those.
INLINE uint32_t sign_flips(enum format format) {
    return format == Q8_0 && !SIGNED_CODES ? 0x80808080 : 0;
}

// Whether the first word has a fifth bit for each code, which packing puts in another order.
INLINE bool has_fifth_bits(enum format format) { return format == Q5_0 || format == Q5_1; }

// What the loops take off each code in integers.
INLINE int integer_offset(enum format format) {
    const struct layout *of = LAYOUTS + format;
    if (!SIGNED_CODES)
        return of->offset;
    return of->table || of->low_bits == 8 ? 0 : of->zero + of->offset;
}
