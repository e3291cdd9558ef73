// Every loop, for the instruction set whose header came before. It defines the table KERNELS.
#pragma once

// Each uses those above it.
#include "functions.h"

#include "quantize.h"

#include "multiply_bytes.h"

#include "multiply_floats.h"

#include "attend_shared.h"

#include "attend_own.h"
#include "merge.h"
#include "rows.h"

INLINE void prefetch_outputs(const struct chunk *chunk, int64_t column) {
    for (int row = 0; row < chunk->rows; row++)
        UNROLLED (line, PANEL / 16)
            __builtin_prefetch(chunk->out[row] + column + 16 * line, 1, 2);
}

static void write_sums(const float *sums, const struct chunk *chunk, int64_t column, int columns) {
    for (int row = 0; row < chunk->rows; row++, sums += PANEL) {
        const float unit = chunk->units ? chunk->units[row] : 1;
        float *out = chunk->out[row] + column;
        UNROLLED (v, PANEL / LANES)
            if (v * LANES < columns)
                store_some(out + v * LANES, load(sums + v * LANES) * unit, columns - v * LANES);
    }
}

#define MULTIPLIER(format, loop)                                                                   \
    static void multiply_##format(const uint8_t *panel, const struct chunk *chunk, int64_t column, \
                                  int columns) {                                                   \
        _Alignas(64) float sums[CHUNK * PANEL];                                                    \
        prefetch_outputs(chunk, column);                                                           \
        loop(format, panel, chunk, sums);                                                          \
        write_sums(sums, chunk, column, columns);                                                  \
    }

MULTIPLIER(Q8_0, multiply_bytes)
MULTIPLIER(Q4_0, multiply_bytes)
MULTIPLIER(Q5_0, multiply_bytes)
MULTIPLIER(Q4_K, multiply_bytes)
MULTIPLIER(Q5_K, multiply_bytes)
MULTIPLIER(Q6_K, multiply_bytes)
MULTIPLIER(F16, multiply_floats)
MULTIPLIER(BF16, multiply_floats)

static size_t attention_scratch(const struct attention *a, int rows) {
    return MAX(shared_scratch(a, rows), own_scratch(a)) * sizeof(float);
}

const struct kernels KERNELS = {
    .query_tile = QUERY_TILE,
    .lanes = LANES,
    .quantize = quantize,
    .multiply = {[Q8_0] = multiply_Q8_0,
                 [Q4_0] = multiply_Q4_0,
                 [Q5_0] = multiply_Q5_0,
                 [Q4_K] = multiply_Q4_K,
                 [Q5_K] = multiply_Q5_K,
                 [Q6_K] = multiply_Q6_K,
                 [F16] = multiply_F16,
                 [BF16] = multiply_BF16},
    .attention_scratch = attention_scratch,
    .attend_shared = attend_shared,
    .attend_own = attend_own,
    .merge = merge,
    .add = add,
    .scale = scale,
    .swiglu = swiglu,
    .geglu = geglu,
    .gelu = gelu,
    .normalize = normalize,
    .rotate = rotate,
    .narrow = narrow,
};
