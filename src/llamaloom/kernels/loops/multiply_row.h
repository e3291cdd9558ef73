// A panel of quantized weights times a lone row, as a part of multiply_bytes.h.
//
// With four lanes, one row has too few products to pay for a trip of its sums through memory. So
// they stay in registers, and each step is multiplied as soon as it is unpacked.
#pragma once

// As `hold` and then `add_products`, for one row and two vectors of sums.
INLINE void add_steps(enum format format, const uint8_t *block, const struct factors *factors,
                      int slice, const struct group *group, int first, size_t column,
                      floats sums[2]) {
    // GCC must forget the words of these columns as in `hold`, and the group too, or it would keep
    // all the block's groups on the stack.
    const uint8_t *forgotten = block + column * sizeof(uint32_t);
    if (LAYOUTS[format].weights > 32)
        __asm__ volatile("" : "+r"(forgotten), "+r"(group));
    UNROLLED (v, 2) {
        byte_sums dot = first_sums(group, false, part_at(format, first), integer_offset(format));
        UNROLLED (part, held_steps(format) / 4) {
            const int step = first + 4 * part;
            words codes[4];
            UNROLLED (i, 4)
                codes[i] = read_step(format, forgotten, factors, slice, step + i, v * LANES);
            dot = add_four_steps(dot, codes, step_bytes(group, false, step));
        }
        const size_t at = column + v * LANES;
        sums[v] = added(format, false, group, first, dot,
                        read_scale(format, block, NULL, slice, first, at),
                        read_minimum(format, block, NULL, slice, first, at), sums[v]);
        KEEP(sums[v]);
    }
}

INLINE void multiply_row(enum format format, const uint8_t *block, const struct chunk *chunk,
                         const struct factors *factors, float *out) {
    const int slices = LAYOUTS[format].weights / 32;
    // A block of several slices is taken by two vectors at a time, which leaves room for its
    // scales.
    const int vectors = slices > 1 ? 2 : PANEL_VECTORS, width = vectors * LANES;
    const struct group *group = chunk->groups, *end = group + chunk->depth / 32;
    floats sums[PANEL_VECTORS] = {0};
    for (; group < end; block += PANEL * block_bytes(format), group += slices)
        ROLLED for (size_t column = 0; column < PANEL; column += width) {
            const uint8_t *ahead =
                block + (slices > 1 ? PANEL * block_bytes(format) : 0) + PREFETCH_BYTES;
            prefetch_columns(format, ahead + column * block_bytes(format), width * slices);
            UNROLLED (two, vectors / 2) {
                const size_t at = column + 2 * two * LANES;
                floats own[2] = {sums[at / LANES], sums[at / LANES + 1]};
                UNROLLED (slice, slices)
                    UNROLLED (part, 8 / held_steps(format))
                        add_steps(format, block, factors, slice, group + slice, 4 * part, at, own);
                UNROLLED (v, 2)
                    sums[at / LANES + v] = own[v];
            }
        }
    UNROLLED (v, PANEL_VECTORS)
        store(out + v * LANES, sums[v]);
}
