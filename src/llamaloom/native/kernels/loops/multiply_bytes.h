// A panel of quantized weights times a chunk of rows.
//
// A few steps of weights are unpacked into registers and stay there while the rows stream by, so
// one loop serves any number of rows, and each row's sums are made in the same order.
#pragma once

#include "formats.h"

// A block is not read in order, so weights are asked for a whole block and this far ahead.
// Processors with AVX-512 do better to ask from further away, and only into their second cache.
enum { PREFETCH_BYTES = LANES == 16 ? 8192 : 2048, PREFETCH_LOCALITY = LANES == 16 ? 2 : 3 };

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

INLINE void hold(enum format format, const uint8_t *block, const struct factors *factors, int slice,
                 int first, int column, struct held *held) {
    // Unless it is made to forget them, GCC keeps the words that two slices share on the stack.
    __asm__ volatile("" : "+r"(block) : : "memory");
    UNROLLED (v, held_vectors(format)) {
        const int at = column + v * LANES;
        held->scale[v] = read_scale(format, block, factors, slice, first, at);
        if (has_minimum(format) && first == 0)
            held->minimum[v] = read_minimum(format, held->scale[v], factors, slice, at);
        UNROLLED (step, held_steps(format)) {
            held->weights[v][step] = read_step(format, block, factors, slice, first + step, at);
            KEEP(held->weights[v][step]);
        }
    }
}

INLINE void multiply_slice(enum format format, const uint8_t *block, int slice,
                           const struct factors *factors, const struct group *groups, int rows,
                           float *sums) {
    const int width = held_vectors(format) * LANES;
    // The bytes that one column has in a slice.
    const int share = divide_up(block_bytes(format) * 32, LAYOUTS[format].weights);
    const uint8_t *ahead = block + PANEL * (block_bytes(format) + slice * share) + PREFETCH_BYTES;
    ROLLED for (int column = 0; column < PANEL; column += width, ahead += width * share) {
        // Unrolled, this loop would outgrow the cache of decoded instructions.
        __asm__("" : "+r"(column));
        UNROLLED (line, divide_up(width * share, 64))
            __builtin_prefetch(ahead + line * 64, 0, PREFETCH_LOCALITY);
        UNROLLED (part, 8 / held_steps(format)) {
            struct held held;
            hold(format, block, factors, slice, 4 * part, column, &held);
            const struct group *group = groups;
            float *out = sums + column;
            do {
                add_products(format, &held, group, 4 * part, out);
                out += PANEL;
            } while (++group < groups + rows);
        }
    }
}

INLINE void multiply_bytes(enum format format, const uint8_t *block, const struct chunk *chunk,
                           float *sums) {
    const int rows = chunk->rows, slices = LAYOUTS[format].weights / 32;
    const struct group *groups = chunk->groups, *end = groups + chunk->depth / 32 * rows;
    memset(sums, 0, rows * PANEL * sizeof(float));
    struct factors factors;
    start_factors(&factors);
    for (; groups < end; block += PANEL * block_bytes(format)) {
        ROLLED for (int c = 0; slices > 1 && c < PANEL; c += LANES)
            read_factors(format, block, c, &factors);
        UNROLLED (slice, slices) {
            multiply_slice(format, block, slice, &factors, groups, rows, sums);
            groups += rows;
        }
    }
}
