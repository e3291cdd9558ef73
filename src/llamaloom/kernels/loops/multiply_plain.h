// One row times quantized weights as the file has them.
//
// One row does not repay packing a panel, so each block of LANES columns is multiplied as soon as
// it is packed, mostly in registers. The sums are those of multiply_bytes.h, to the bit.
#pragma once

INLINE floats add_slice(enum format format, const uint8_t *block, const struct factors *factors,
                        int slice, const struct group *group, floats sum) {
    UNROLLED (part, 8 / held_steps(format)) {
        const int first = 4 * part;
        byte_sums dot = first_sums(group, false, part_at(format, first), integer_offset(format));
        UNROLLED (i, held_steps(format))
            dot = add_byte_products(dot, read_step(format, block, factors, slice, first + i, 0),
                                    step_bytes(group, false, first + i), false, first + i);
        sum = added(format, false, group, first, dot,
                    read_scale(format, block, NULL, slice, first, 0),
                    read_minimum(format, block, NULL, slice, first, 0), sum);
    }
    return sum;
}

INLINE void multiply_plain(enum format format, const uint8_t *weights, const struct chunk *chunk,
                           int64_t begin, int64_t end) {
    const int bytes = block_bytes(format), slices = LAYOUTS[format].weights / 32;
    const size_t row_bytes = chunk->depth / LAYOUTS[format].weights * bytes;
    struct factors factors;
    start_factors(format, &factors);
    for (int64_t column = begin; column < end; column += LANES) {
        const uint8_t *plain = weights + column * row_bytes;
        const struct group *group = chunk->groups;
        floats sum = {0};
        for (size_t at = 0; at < row_bytes; at += bytes, group += slices) {
            _Alignas(64) uint8_t block[PANEL * MOST_BLOCK_BYTES];
            pack_columns(format, block, 0, plain + at, row_bytes, NULL);
            if (LAYOUTS[format].has_grid)
                read_grid(format, block, 0, &factors);
            UNROLLED (slice, slices) {
                // The next columns, which are asked for in the order of their bytes.
                const size_t ahead = row_bytes + at + slice * slice_bytes(format);
                prefetch_columns(format, plain + LANES * ahead, LANES);
#if !DOT_PRODUCTS
                if (chunk->uneven)
                    sum *= group[slice].rescale;
#endif
                sum = add_slice(format, block, &factors, slice, group + slice, sum);
            }
        }
        store(chunk->out[0] + column, sum * chunk->roundings->unit);
    }
}
