// Panels of quantized weights times a chunk of rows.
//
// A few steps of weights are unpacked into registers and stay there while the rows stream by, so
// one loop serves any number of rows, and each row's sums are made in the same order.
#pragma once

#include "unpack.h"

// Weights are asked for this far ahead. Processors with AVX-512 do better to ask from further away,
// and only into their second cache.
enum { PREFETCH_BYTES = LANES == 16 ? 8192 : 1536, PREFETCH_LOCALITY = LANES == 16 ? 2 : 3 };

// A core reads memory faster from two places at once, so a few rows go through two panels together.
enum { MOST_PANELS = 2, FEW_ROWS = 8 };

// The steps that are summed as integers, and the vectors of columns whose weights are held.
INLINE int held_steps(enum format format) { return VNNI && !LAYOUTS[format].fine ? 8 : 4; }
INLINE int held_vectors(enum format format) {
    return MIN(PANEL_VECTORS, REGISTERS / 2 / held_steps(format));
}

INLINE bool takes_minimum(enum format format, int step) {
    return has_minimum(format) && (step == 0 || LAYOUTS[format].fine);
}

struct held {
    words codes[2][8];
    floats scale[2], minimum[2];
};

// Adds to one row's `sums` the products of the held weights, which begin at step `first`.
INLINE void add_products(enum format format, const struct held *held, const struct group *group,
                         int first, float *sums) {
    const int steps = held_steps(format), vectors = held_vectors(format), part = first / 4;
    uint32_t start = 0;
    if (LAYOUTS[format].offset)
        start = (uint32_t)group->correction[part] + (steps == 8 ? group->correction[1] : 0);
    byte_sums dot[2] = {(byte_sums)all_words(start), (byte_sums)all_words(start)};
    UNROLLED (step, steps) {
        const words bytes = all_words(group->bytes[first + step]);
        UNROLLED (v, vectors) {
            dot[v] = add_byte_products(dot[v], held->codes[v][step], bytes);
            KEEP(dot[v]);
        }
    }
    const words scale = all_words(group->scale[part]);
    UNROLLED (v, vectors) {
        floats sum = fused(scaled_sums(dot[v], scale), held->scale[v], load(sums + v * LANES));
        if (takes_minimum(format, first))
            sum = fused(held->minimum[v],
                        all(LAYOUTS[format].fine ? group->half_sum[part] : group->sum), sum);
        store(sums + v * LANES, sum);
    }
}

INLINE void hold(enum format format, const uint8_t *block, const struct factors *factors, int slice,
                 int first, size_t column, struct held *held) {
    // Unless it is made to forget them, GCC keeps the words that two slices share on the stack.
    __asm__ volatile("" : "+r"(block) : : "memory");
    UNROLLED (v, held_vectors(format)) {
        const size_t at = column + v * LANES;
        held->scale[v] = read_scale(format, block, factors, slice, first, at);
        if (takes_minimum(format, first))
            held->minimum[v] = read_minimum(format, block, factors, slice, first, at);
        UNROLLED (step, held_steps(format)) {
            held->codes[v][step] = read_step(format, block, factors, slice, first + step, at);
            KEEP(held->codes[v][step]);
        }
    }
}

INLINE void multiply_slice(enum format format, const uint8_t *block, int slice,
                           const struct factors *factors, const struct group *groups, int rows,
                           float *sums) {
    const int width = held_vectors(format) * LANES;
    // The bytes that one column has in a slice.
    const int share = divide_up(block_bytes(format) * 32, LAYOUTS[format].weights);
    const int skipped = is_read_in_order(format) ? 0 : block_bytes(format);
    const uint8_t *ahead = block + PANEL * (skipped + slice * share) + PREFETCH_BYTES;
    ROLLED for (size_t column = 0; column < PANEL; column += width, ahead += width * share) {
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

// Brings each row's sums to the unit of its next group.
static __attribute__((noinline)) void rescale(const struct chunk *chunk, const struct group *groups,
                                              int panels, float *sums) {
    for (int at = 0; at < panels * chunk->rows; at++)
        if (chunk->roundings[at % chunk->rows].uneven)
            for (int column = 0; column < PANEL; column++)
                sums[at * PANEL + column] *= groups[at % chunk->rows].rescale;
}

// There are `panels` of them, `apart` bytes from each other. `sums` is [panel][row][column].
INLINE void multiply_bytes(enum format format, const uint8_t *block, int panels, size_t apart,
                           const struct chunk *chunk, float *sums) {
    const int rows = chunk->rows, slices = LAYOUTS[format].weights / 32;
    const struct group *groups = chunk->groups, *end = groups + chunk->depth / 32 * rows;
    const bool uneven = !VNNI && chunk->uneven;
    memset(sums, 0, panels * rows * PANEL * sizeof(float));
    struct factors factors[MOST_PANELS];
    UNROLLED (p, MOST_PANELS)
        start_factors(format, factors + p);
    for (; groups < end; block += PANEL * block_bytes(format)) {
        ROLLED for (int p = 0; slices > 1 && p < panels; p++)
            ROLLED for (size_t column = 0; column < PANEL; column += LANES)
                read_factors(format, block + p * apart, column, factors + p);
        UNROLLED (slice, slices) {
            if (uneven)
                rescale(chunk, groups, panels, sums);
            ROLLED for (int p = 0; p < panels; p++)
                multiply_slice(format, block + p * apart, slice, factors + p, groups, rows,
                               sums + p * rows * PANEL);
            groups += rows;
        }
    }
}
