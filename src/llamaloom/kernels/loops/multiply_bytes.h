// Panels of quantized weights times a chunk of rows.
//
// A few steps of weights are unpacked into registers and stay there while the rows stream by, so
// one loop serves any number of rows, and each row's sums are made in the same order.
//
// Where the set has PAIRS, the rows go two at a time, and an odd one alone. A pair's vector of sums
// has half as many columns, for both rows. Integer sums are exact, so the results are the same.
#pragma once

#include "unpack.h"

// Weights are asked for this far ahead, into the first cache.
enum { PREFETCH_BYTES = LANES == 16 ? 8192 : 1536 };

// A core reads memory faster from two places at once, so a few rows go through two panels together.
// With AVX-512, one stream that is asked for from further ahead does better.
enum { MOST_PANELS = LANES == 16 ? 1 : 2, FEW_ROWS = 8 };

// The most vectors of sums that a row or a pair has in registers.
enum { MOST_VECTORS = LANES == 4 ? 4 : 2 };

// The steps that are summed as integers, and the vectors of columns whose weights are held.
INLINE int held_steps(enum format format) { return DOT_PRODUCTS && !LAYOUTS[format].fine ? 8 : 4; }
INLINE int held_vectors(enum format format) {
    return MIN(MOST_VECTORS >> PAIRS, REGISTERS / 2 / held_steps(format));
}

// Pairs take twice the vectors, of half the steps.
struct held {
    words codes[MOST_VECTORS][8];
    floats scale[MOST_VECTORS], minimum[MOST_VECTORS];
};

// What of a group goes into one integer sum, which begins at step `first`.
INLINE int part_at(enum format format, int first) {
    return held_steps(format) == 8 ? WHOLE : first / 4;
}

// `sum` plus what that integer sum stands for.
INLINE floats added(enum format format, bool paired, const struct group *group, int first,
                    byte_sums dot, floats scale, floats minimum, floats sum) {
    const int part = part_at(format, first);
    sum = fused(scaled_sums(dot, group, paired, part, integer_offset(format)), scale, sum);
    if (!takes_minimum(format, first))
        return sum;
    return fused(minimum, sum_of_values(group, paired, LAYOUTS[format].fine ? part : WHOLE), sum);
}

// Adds to the `sums` of a row or a pair the products of the held weights, which begin at step
// `first`.
INLINE void add_products(enum format format, bool paired, const struct held *held,
                         const struct group *group, int first, float *sums) {
    const int steps = held_steps(format) >> paired, vectors = held_vectors(format) << paired;
    byte_sums dot[MOST_VECTORS];
    UNROLLED (v, vectors)
        dot[v] = first_sums(group, paired, part_at(format, first), integer_offset(format));
    UNROLLED (step, steps) {
        const int at = first + (step << paired);
        const words bytes = step_bytes(group, paired, at);
        UNROLLED (v, vectors)
            dot[v] = add_byte_products(dot[v], held->codes[v][step], bytes, paired, at);
    }
    floats out[MOST_VECTORS];
    // GCC loads a row's sums with one instruction if they come first, but would copy a pair's
    // about.
    UNROLLED (v, vectors)
        out[v] = paired ? all(0) : load(sums + v * LANES);
    UNROLLED (v, vectors)
        out[v] = added(format, paired, group, first, dot[v], held->scale[v], held->minimum[v],
                       paired ? load(sums + v * LANES) : out[v]);
    store_together(sums, out, vectors);
}

// `sums` is where the first row's begin, and the held weights are those from `column` on.
INLINE void add_rows(enum format format, const struct held *held, const struct group *groups,
                     int rows, int first, float *sums, size_t column) {
    // With four lanes, the loop's own instructions count. So it takes two rows, paired or not.
    const int stride = LANES == 4 && (PAIRS || LAYOUTS[format].weights == 32) ? 2 : 1;
    if (rows % stride)
        add_products(format, false, held, groups + rows - 1, first,
                     sums + (rows - 1) * PANEL + column);
    if (stride > 1 && rows < stride)
        return;
#if PAIRS
    struct held both;
    UNROLLED (v, 2 * held_vectors(format)) {
        both.scale[v] = paired_columns(held->scale[v / 2], v % 2);
        both.minimum[v] = paired_columns(held->minimum[v / 2], v % 2);
        UNROLLED (step, held_steps(format) / 2)
            both.codes[v][step] = paired_steps(held->codes[v / 2] + 2 * step, v % 2);
    }
    held = &both;
#endif
    const struct group *group = groups;
    sums += column << PAIRS;
    do {
        UNROLLED (row, stride >> PAIRS)
            add_products(format, PAIRS, held, group + row, first, sums + row * PANEL);
        sums += stride * PANEL;
    } while ((group += stride) < groups + rows - (stride - 1));
}

INLINE void hold(enum format format, const uint8_t *block, const struct factors *factors, int slice,
                 int first, size_t column, struct held *held) {
    // Unless it is made to forget them, GCC keeps the words that two slices share on the stack.
    __asm__ volatile("" : "+r"(block) : : "memory");
    UNROLLED (v, held_vectors(format)) {
        const size_t at = column + v * LANES;
        held->scale[v] = read_scale(format, block, factors, slice, first, at);
        held->minimum[v] = read_minimum(format, block, factors, slice, first, at);
        UNROLLED (step, held_steps(format)) {
            held->codes[v][step] = read_step(format, block, factors, slice, first + step, at);
            KEEP(held->codes[v][step]);
        }
    }
}

// The bytes that one column has in a slice.
INLINE int slice_bytes(enum format format) {
    return divide_up(block_bytes(format) * 32, LAYOUTS[format].weights);
}

INLINE void prefetch_columns(enum format format, const uint8_t *ahead, int columns) {
    UNROLLED (line, divide_up(columns * slice_bytes(format), 64))
        __builtin_prefetch(ahead + line * 64);
}

INLINE void multiply_columns(enum format format, const uint8_t *block, int slice,
                             const struct factors *factors, const struct group *groups, int rows,
                             float *sums, size_t column) {
    UNROLLED (part, 8 / held_steps(format)) {
        struct held held;
        hold(format, block, factors, slice, 4 * part, column, &held);
        add_rows(format, &held, groups, rows, 4 * part, sums, column);
    }
}

INLINE void multiply_slice(enum format format, const uint8_t *block, int slice,
                           const struct factors *factors, const struct group *groups, int rows,
                           float *sums) {
    const int width = held_vectors(format) * LANES;
    const int skipped = is_read_in_order(format) ? 0 : block_bytes(format);
    const uint8_t *ahead = block + PANEL * (skipped + slice * slice_bytes(format)) + PREFETCH_BYTES;
    // A small block is read in order, so the processor fetches ahead by itself.
    if (LANES == 4 && LAYOUTS[format].weights == 32) {
        UNROLLED (i, PANEL / width)
            multiply_columns(format, block, slice, factors, groups, rows, sums, i * width);
        return;
    }
    ROLLED for (size_t column = 0; column < PANEL;
                column += width, ahead += width * slice_bytes(format)) {
        // Unrolled, this loop would outgrow the cache of decoded instructions.
        __asm__("" : "+r"(column));
        prefetch_columns(format, ahead, width);
        multiply_columns(format, block, slice, factors, groups, rows, sums, column);
    }
}

#if !DOT_PRODUCTS
// Brings each row's sums to the unit of its next group.
static __attribute__((noinline)) void rescale(const struct chunk *chunk, const struct group *groups,
                                              int panels, float *sums) {
    for (int at = 0; at < panels * chunk->rows; at++)
        if (chunk->roundings[at % chunk->rows].uneven)
            for (int column = 0; column < PANEL; column++)
                sums[at * PANEL + column] *= groups[at % chunk->rows].rescale;
}
#endif

#if LANES == 4
#include "multiply_row.h"
#endif

// There are `panels` of them, `apart` bytes from each other. `sums` is [panel][row][column].
INLINE void multiply_bytes(enum format format, const uint8_t *block, int panels, size_t apart,
                           const struct chunk *chunk, float *sums) {
    const int rows = chunk->rows, slices = LAYOUTS[format].weights / 32;
    const struct group *groups = chunk->groups, *end = groups + chunk->depth / 32 * rows;
#if !DOT_PRODUCTS
    const bool uneven = chunk->uneven;
#endif
    memset(sums, 0, panels * rows * PANEL * sizeof(float));
    struct factors factors[MOST_PANELS];
    UNROLLED (p, MOST_PANELS)
        start_factors(format, factors + p);
#if LANES == 4
    if (rows == 1 && !LAYOUTS[format].has_grid) {
        ROLLED for (int p = 0; p < panels; p++)
            multiply_row(format, block + p * apart, chunk, factors, sums + p * PANEL);
        return;
    }
#endif
    for (; groups < end; block += PANEL * block_bytes(format)) {
        ROLLED for (int p = 0; slices > 1 && p < panels; p++)
            ROLLED for (size_t column = 0; column < PANEL; column += LANES)
                read_factors(format, block + p * apart, column, factors + p);
        UNROLLED (slice, slices) {
#if !DOT_PRODUCTS
            if (uneven)
                rescale(chunk, groups, panels, sums);
#endif
            ROLLED for (int p = 0; p < panels; p++)
                multiply_slice(format, block + p * apart, slice, factors + p, groups, rows,
                               sums + p * rows * PANEL);
            groups += rows;
        }
    }
#if PAIRS
    for (int p = 0; p < panels; p++)
        for (int row = 0; row + 1 < rows; row += 2)
            part_pair(sums + (p * rows + row) * PANEL);
#endif
}
