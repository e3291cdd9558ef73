// Every loop, for the instruction set whose header came before. It defines the table KERNELS.
#pragma once

// Each uses those above it.
#include "functions.h"

#include "quantize.h"

#include "multiply_bytes.h"

#include "multiply_floats.h"

#include "pack.h"

#include "multiply_plain.h"

#if SHORT_PRODUCTS
#include "multiply_fixed.h"
#endif

#include "cells.h"

#include "attend_own.h"
#include "attend_shared.h"
#include "recurrent.h"
#include "rows.h"

#include "routing.h"

INLINE void prefetch_outputs(const struct chunk *chunk, int64_t column) {
    for (int row = 0; row < chunk->rows; row++)
        UNROLLED (line, PANEL / 16)
            __builtin_prefetch(chunk->out[row] + column + 16 * line, 1, 2);
}

static void write_sums(const float *sums, const struct chunk *chunk, int64_t column, int columns) {
    for (int row = 0; row < chunk->rows; row++, sums += PANEL) {
        const float unit = chunk->roundings ? chunk->roundings[row].unit : 1;
        float *out = chunk->out[row] + column;
        // With four lanes, a panel has too many vectors to ask about each.
        if (LANES == 4 && columns == PANEL) {
            UNROLLED (v, PANEL_VECTORS)
                store(out + v * LANES, load(sums + v * LANES) * unit);
            continue;
        }
        UNROLLED (v, PANEL / LANES)
            if (v * LANES < columns)
                store_some(out + v * LANES, load(sums + v * LANES) * unit, columns - v * LANES);
    }
}

typedef void panel_loop(enum format, const uint8_t *, int, size_t, const struct chunk *, float *);

// With several panels at once, the columns are cut into as many runs, which are read side by side.
INLINE void multiply(enum format format, panel_loop *loop, const uint8_t *weights,
                     const struct chunk *chunk, int64_t begin, int64_t end) {
    _Alignas(64) float sums[CHUNK * PANEL];
    const size_t row_bytes = chunk->depth / LAYOUTS[format].weights * block_bytes(format);
    const int runs = is_quantized(format) && chunk->rows <= FEW_ROWS ? MOST_PANELS : 1;
    const int64_t run = round_up(divide_up(end - begin, runs), PANEL);
    for (int64_t column = begin; column < begin + run; column += PANEL) {
        const int panels = divide_up(end - column, run);
        prefetch_outputs(chunk, column);
        loop(format, weights + column * row_bytes, panels, run * row_bytes, chunk, sums);
        for (int64_t p = 0, at = column; p < panels; p++, at += run)
            write_sums(sums + p * chunk->rows * PANEL, chunk, at, MIN(PANEL, end - at));
    }
}

#define MULTIPLIER(format, loop)                                                                   \
    static void multiply_##format(const uint8_t *weights, const struct chunk *chunk,               \
                                  int64_t begin, int64_t end) {                                    \
        multiply(format, loop, weights, chunk, begin, end);                                        \
    }

#define PLAIN_MULTIPLIER(format)                                                                   \
    static void multiply_plain_##format(const uint8_t *weights, const struct chunk *chunk,         \
                                        int64_t begin, int64_t end) {                              \
        multiply_plain(format, weights, chunk, begin, end);                                        \
    }

#define PACKER(format)                                                                             \
    static void pack_##format(uint8_t *panel, const uint8_t *plain, size_t row_bytes, int rows) {  \
        pack(format, panel, plain, row_bytes, rows);                                               \
    }

#define BYTE_MULTIPLIER(format) MULTIPLIER(format, multiply_bytes)
#define FLOAT_MULTIPLIER(format) MULTIPLIER(format, multiply_floats)
#define MULTIPLIER_NAME(format) multiply_##format,
#define PLAIN_MULTIPLIER_NAME(format) multiply_plain_##format,
#define PACKER_NAME(format) pack_##format,
#define MAP_NAME(name) map_##name,

EACH_QUANTIZED(BYTE_MULTIPLIER)
EACH_FLOAT(FLOAT_MULTIPLIER)
EACH_QUANTIZED(PLAIN_MULTIPLIER)
EACH_QUANTIZED(PACKER)
EACH_FLOAT(PACKER)

static size_t attention_scratch(const struct attention *a, int rows) {
    return MAX(shared_scratch(a, rows), own_scratch(a)) * sizeof(float);
}

const struct kernels KERNELS = {
    .query_tile = QUERY_TILE,
    .lanes = LANES,
    .pack = {EACH_QUANTIZED(PACKER_NAME) EACH_FLOAT(PACKER_NAME)},
    .quantize = quantize,
    .multiply = {EACH_QUANTIZED(MULTIPLIER_NAME) EACH_FLOAT(MULTIPLIER_NAME)},
    .multiply_plain = {EACH_QUANTIZED(PLAIN_MULTIPLIER_NAME)},
#if SHORT_PRODUCTS
    .round_to_fixed = round_to_fixed,
    .multiply_fixed = multiply_fixed,
#endif
    .dots = dots,
    .attention_scratch = attention_scratch,
    .attend_shared = attend_shared,
    .attend_own = attend_own,
    .convolve = convolve,
    .delta_net = apply_delta_net,
    .sum = sum,
    .softmax = softmax,
    .sort_descending = sort_descending,
    .map = {EACH_MAP(MAP_NAME)},
    .normalize = normalize,
    .rotate = rotate,
    .narrow = narrow,
};
