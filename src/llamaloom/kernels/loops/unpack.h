// Reads each quantized format out of a packed block, LANES columns at a time.
//
// A block is read in slices of 32 weights, and a slice in eight steps of four codes a column.
#pragma once

// The masks are here so that they are operands in memory, and take no register from the weights.
struct factors {
    words low_mask, high_mask, table;
    // For a block of several slices: [scale][column] and [minimum][column].
    float scale[16][PANEL], minimum[16][PANEL];
};

INLINE void start_factors(enum format format, struct factors *out) {
    const struct layout layout = LAYOUTS[format];
    out->low_mask = all_words(((1u << layout.low_bits) - 1) * 0x01010101);
    out->high_mask = all_words((((1u << layout.high_bits) - 1) << layout.low_bits) * 0x01010101);
    if (layout.table)
        UNROLLED (copy, LANES / 4)
            memcpy((char *)&out->table + 16 * copy, layout.table, 16);
    __asm__("" : : "r"(out) : "memory");
}

// The others keep their scales behind their codes.
INLINE bool is_read_in_order(enum format format) { return format != Q3_K && format != Q6_K; }

INLINE bool has_minimum(enum format format) { return !LAYOUTS[format].offset; }

INLINE words word_at(enum format format, const uint8_t *block, int word, size_t column) {
    return load_words(block + (words_start(format) + 4 * word) * PANEL + 4 * column);
}

INLINE const void *half_address(const uint8_t *block, int index, size_t column) {
    return block + 2 * index * PANEL + 2 * column;
}

INLINE floats half_at(const uint8_t *block, int index, size_t column) {
    return load_f16(half_address(block, index, column));
}

// `count` bits of each word, from bit `from` up.
INLINE words field(words x, int from, int count) {
    return from + count == 32 ? x >> from : x >> from & ((1u << count) - 1);
}

INLINE floats signed_byte(words x, int index) {
    return to_floats((words)((ints)(x << (24 - 8 * index)) >> 24));
}

// Half of a float of four exponent bits and three of mantissa, since FP4_CODES are doubled.
INLINE floats small_float(words x) {
    const words bits = x & 0x7f;
    const floats value =
        choose((ints)bits < 8, to_floats(bits) * 0x1p-10f, (floats)((bits << 20) + (119 << 23)));
    return choose((ints)x == 0x7f, all(0), value);
}

// Q4_K and Q5_K have eight scales and eight minimums of six bits, in three words.
INLINE void read_six_bit_factors(enum format format, const uint8_t *block, size_t column,
                                 struct factors *out) {
    const words late = word_at(format, block, 2, column);
    UNROLLED (kind, 2) {
        const floats unit = kind ? -half_at(block, 1, column) : half_at(block, 0, column);
        const words early = word_at(format, block, kind, column);
        const words bytes[2] = {
            early & 0x3f3f3f3f,
            (late >> 4 * kind & out->low_mask) | (early >> 2 & 0x30303030),
        };
        UNROLLED (slice, 8)
            store((kind ? out->minimum : out->scale)[slice] + column,
                  unit * to_floats(field(bytes[slice / 4], 8 * (slice % 4), 8)));
    }
}

// Scale `i` of a block of several slices, over the block's own. Q2_K's minimum is beside it.
INLINE floats relative_scale(enum format format, const uint8_t *block, int i, size_t column) {
    switch (format) {
    case NVFP4:
        return small_float(field(word_at(format, block, 0, column), 8 * i, 8));
    case Q2_K:
        return to_floats(field(word_at(format, block, i / 4, column), i % 4 * 8, 4));
    case Q3_K: {
        const words low = word_at(format, block, 24 + i / 4 % 2, column) >> i / 8 * 4 & 0x0f0f0f0f;
        const words high = word_at(format, block, 26, column) >> i / 4 * 2 & 0x03030303;
        return to_floats(field(low | high << 4, i % 4 * 8, 8) - 32);
    }
    case IQ4_XS: {
        const words high = field(load_shorts(half_address(block, 1, column)), 2 * i, 2);
        return to_floats((field(word_at(format, block, 0, column), 4 * i, 4) | high << 4) - 32);
    }
    default:
        return signed_byte(word_at(format, block, 48 + i / 4, column), i % 4);
    }
}

INLINE void read_factors(enum format format, const uint8_t *restrict block, size_t column,
                         struct factors *restrict out) {
    if (format == Q4_K || format == Q5_K) {
        read_six_bit_factors(format, block, column, out);
        return;
    }
    const struct layout layout = LAYOUTS[format];
    const floats unit = layout.halves.count ? half_at(block, 0, column) : all(1);
    const int count = layout.weights / (layout.fine ? 16 : 32);
    UNROLLED (i, count) {
        store(out->scale[i] + column, unit * relative_scale(format, block, i, column));
        if (format == Q2_K)
            store(out->minimum[i] + column,
                  -half_at(block, 1, column) *
                      to_floats(field(word_at(format, block, i / 4, column), i % 4 * 8 + 4, 4)));
    }
}

INLINE int factor_index(enum format format, int slice, int step) {
    return LAYOUTS[format].fine ? 2 * slice + step / 4 : slice;
}

INLINE floats read_scale(enum format format, const uint8_t *block, const struct factors *factors,
                         int slice, int step, size_t column) {
    // A bare exponent, halved since FP4_CODES are doubled.
    if (format == MXFP4)
        return (floats)(load_bytes(block + bytes_start(format) * PANEL + column) << 23) * 0.5f;
    if (LAYOUTS[format].weights == 32)
        return half_at(block, 0, column);
    return load(factors->scale[factor_index(format, slice, step)] + column);
}

INLINE floats read_minimum(enum format format, const uint8_t *block, const struct factors *factors,
                           int slice, int step, size_t column) {
    if (LAYOUTS[format].zero)
        return read_scale(format, block, factors, slice, step, column) *
               (float)-LAYOUTS[format].zero;
    if (LAYOUTS[format].weights == 32)
        return half_at(block, 1, column);
    return load(factors->minimum[factor_index(format, slice, step)] + column);
}

// Where a step's fields are: a word of the block, and the same bit in each of its bytes.
struct place {
    int word, bit;
};

INLINE struct place low_place(enum format format, int slice, int step) {
    const int first = LAYOUTS[format].words.count - LAYOUTS[format].weights / 8;
    switch (format) {
    case NVFP4:
        return (struct place){first + slice * 4 + step / 4 * 2 + step % 2, step / 2 % 2 * 4};
    case Q2_K:
    case Q3_K:
        return (struct place){(format == Q2_K ? 4 : 8) + slice / 4 * 8 + step, slice % 4 * 2};
    case Q4_K:
    case Q5_K:
        return (struct place){first + slice / 2 * 8 + step, slice % 2 * 4};
    case Q6_K:
        return (struct place){slice / 4 * 16 + slice % 2 * 8 + step, slice / 2 % 2 * 4};
    default:
        return (struct place){first + slice * 4 + step % 4, step / 4 * 4};
    }
}

INLINE struct place high_place(enum format format, int slice, int step) {
    switch (format) {
    case Q3_K:
        return (struct place){step, slice};
    case Q5_K:
        return (struct place){3 + step, slice};
    case Q6_K:
        return (struct place){32 + slice / 4 * 8 + step, slice % 4 * 2};
    default:
        return (struct place){0, step};
    }
}

INLINE words moved(enum format format, const uint8_t *block, struct place from, int to,
                   size_t column) {
    const words x = word_at(format, block, from.word, column);
    return from.bit <= to ? x << (to - from.bit) : x >> (from.bit - to);
}

INLINE words read_step(enum format format, const uint8_t *block, const struct factors *f, int slice,
                       int step, size_t column) {
    const struct layout layout = LAYOUTS[format];
    if (layout.low_bits == 8)
        return word_at(format, block, step, column);
    words codes = moved(format, block, low_place(format, slice, step), 0, column) & f->low_mask;
    if (layout.high_bits)
        codes |= moved(format, block, high_place(format, slice, step), layout.low_bits, column) &
                 f->high_mask;
    return layout.table ? look_up(f->table, codes) : codes;
}
