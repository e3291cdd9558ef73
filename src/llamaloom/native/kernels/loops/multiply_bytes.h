// A panel of quantized weights times a chunk of rows.
//
// A few steps of weights are unpacked into registers and stay there while the rows stream by, so
// one loop serves any number of rows, and each row's sums are made in the same order.
#pragma once

#include "formats.h"

// How far ahead of its use a weight is asked for.
enum { PREFETCH_BYTES = 3072 };

// The steps that are summed as integers, and the vectors of columns whose weights are held.
INLINE int held_steps(enum format format) { return VNNI && format != Q6_K ? 8 : 4; }
INLINE int held_vectors(enum format format) {
    return MIN(PANEL / LANES, REGISTERS / 2 / held_steps(format));
}

struct held {
    words weights[2][8];
    floats scale[2], minimum[2];
};

// Adds to one row's `sums` the products of the held weights, which begin at step `first`.
INLINE void add_products(enum format format, const struct held *held, const struct group *group,
                         int first, float *sums) {
    const int steps = held_steps(format), vectors = held_vectors(format), part = first / 4;
    const bool corrected = LAYOUTS[format].offset;
    uint32_t start = corrected ? group->correction[part] : 0;
    const words scale = all_words(group->scale[part]);
#if VNNI
    if (corrected && steps == 8)
        start += group->correction[1];
    words dot[2] = {all_words(start), all_words(start)};
#else
    shorts dot[2] = {(shorts)all_words(start), (shorts)all_words(start)};
#endif
    UNROLLED (step, steps) {
        const words bytes = all_words(group->bytes[first + step]);
        UNROLLED (v, vectors) {
#if VNNI
            dot[v] = add_byte_products(dot[v], held->weights[v][step], bytes);
#else
            dot[v] += byte_products(held->weights[v][step], bytes);
#endif
            KEEP(dot[v]);
        }
    }
    UNROLLED (v, vectors) {
#if VNNI
        const floats scaled = to_floats(dot[v]) * (floats)scale;
#else
        const floats scaled = to_floats(short_products(dot[v], scale));
#endif
        floats sum = fused(scaled, held->scale[v], load(sums + v * LANES));
        if (has_minimum(format) && first == 0)
            sum = fused(-held->minimum[v], all(group->sum), sum);
        store(sums + v * LANES, sum);
    }
}

INLINE void multiply_slice(enum format format, const uint8_t *block, int slice,
                           const struct factors *factors, const struct group *groups, int rows,
                           float *sums) {
    const int steps = held_steps(format), vectors = held_vectors(format);
    const int lines = divide_up(PANEL * block_bytes(format) * 32 / LAYOUTS[format].weights, 64);
    const int passes = PANEL / (vectors * LANES) * 8 / steps;
    const uint8_t *ahead = block + PREFETCH_BYTES + slice * lines * 64;
    UNROLLED (pass, passes) {
        const int first = pass % (8 / steps) * steps, column = pass / (8 / steps) * vectors * LANES;
        UNROLLED (line, lines)
            if (line * passes / lines == pass)
                __builtin_prefetch(ahead + line * 64);
        struct held held;
        UNROLLED (v, vectors) {
            const int at = column + v * LANES;
            held.scale[v] = load(factors->scale[scale_row(format, slice, first)] + at);
            held.minimum[v] = has_minimum(format) ? load(factors->minimum[slice] + at) : all(0);
            UNROLLED (step, steps) {
                held.weights[v][step] = read_step(format, block, slice, first + step, at);
                KEEP(held.weights[v][step]);
            }
        }
        ROLLED for (int row = 0; row < rows; row++)
            add_products(format, &held, groups + row, first, sums + row * PANEL + column);
    }
}

INLINE void multiply_bytes(enum format format, const uint8_t *block, const struct chunk *chunk,
                           int64_t column, int columns) {
    const int rows = chunk->rows, slices = LAYOUTS[format].weights / 32;
    const struct group *groups = chunk->groups, *end = groups + chunk->depth / 32 * rows;
    _Alignas(64) float sums[CHUNK * PANEL];
    memset(sums, 0, rows * PANEL * sizeof(float));
    for (; groups < end; block += PANEL * block_bytes(format)) {
        struct factors factors;
        UNROLLED (v, PANEL / LANES)
            read_factors(format, block, v * LANES, &factors);
        UNROLLED (slice, slices) {
            multiply_slice(format, block, slice, &factors, groups, rows, sums);
            groups += rows;
        }
    }
    for (int row = 0; row < rows; row++)
        for (int c = 0; c < columns; c += LANES)
            store_some(chunk->out[row] + column + c,
                       load(sums + row * PANEL + c) * chunk->units[row], columns - c);
}
