// Reads each quantized format out of a packed block, LANES columns at a time.
//
// A weight is scale * (byte - offset) - minimum. A block is read in slices of 32 weights, and a
// slice in eight steps of four bytes a column.
#pragma once

// The masks are here so that they are operands in memory, and take no register from the weights.
struct factors {
    words nibble, top_bits[3];
    // For a block of several slices: [scale][column] and [slice][column].
    float scale[16][PANEL], minimum[8][PANEL];
};

INLINE void start_factors(struct factors *out) {
    out->nibble = all_words(0x0f0f0f0f);
    UNROLLED (count, 3)
        out->top_bits[count] = all_words(((1u << count) - 1) * 0x10101010);
    __asm__("" : : "r"(out) : "memory");
}

INLINE bool has_minimum(enum format format) { return !LAYOUTS[format].offset; }

INLINE words word_at(const uint8_t *block, int word, int column) {
    return load_words(block + 4 * word * PANEL + 4 * (size_t)column);
}

INLINE floats half_at(enum format format, const uint8_t *block, int index, int column) {
    return load_f16(block + (4 * LAYOUTS[format].words + 2 * index) * PANEL + 2 * (size_t)column);
}

INLINE floats signed_byte(words x, int index) {
    return to_floats((words)((ints)(x << (24 - 8 * index)) >> 24));
}

// Q4_K and Q5_K have eight scales and eight minimums of six bits, in three words.
INLINE void read_six_bit_factors(enum format format, const uint8_t *block, int column,
                                 struct factors *out) {
    const words late = word_at(block, 2, column);
    UNROLLED (kind, 2) {
        const floats unit = half_at(format, block, kind, column);
        const words early = word_at(block, kind, column);
        const words bytes[2] = {
            early & 0x3f3f3f3f,
            (late >> 4 * kind & out->nibble) | (early >> 2 & out->top_bits[2]),
        };
        UNROLLED (slice, 8)
            store((kind ? out->minimum : out->scale)[slice] + column,
                  unit * to_floats(bytes[slice / 4] >> 8 * (slice % 4) & 0xff));
    }
}

INLINE void read_factors(enum format format, const uint8_t *block, int column,
                         struct factors *out) {
    if (format != Q6_K) {
        read_six_bit_factors(format, block, column, out);
        return;
    }
    const floats unit = half_at(format, block, 0, column);
    UNROLLED (i, 16)
        store(out->scale[i] + column,
              unit * signed_byte(word_at(block, 48 + i / 4, column), i % 4));
}

INLINE floats read_scale(enum format format, const uint8_t *block, const struct factors *factors,
                         int slice, int step, int column) {
    if (LAYOUTS[format].weights == 32)
        return half_at(format, block, 0, column);
    return load(factors->scale[format == Q6_K ? 2 * slice + step / 4 : slice] + column);
}

INLINE floats read_minimum(enum format format, floats scale, const struct factors *factors,
                           int slice, int column) {
    if (LAYOUTS[format].weights == 32)
        return scale * (format == Q4_0 ? 8.f : 16.f);
    return load(factors->minimum[slice] + column);
}

INLINE words nibbles(const struct factors *f, words x, int high) {
    return (high ? x >> 4 : x) & f->nibble;
}

// Moves `count` bits of each byte from position `from` to just above the nibble.
INLINE words top_bits(const struct factors *f, words x, int from, int count) {
    return (from <= 4 ? x << (4 - from) : x >> (from - 4)) & f->top_bits[count];
}

INLINE words read_step(enum format format, const uint8_t *block, const struct factors *f, int slice,
                       int step, int column) {
    switch (format) {
    case Q4_0:
        return nibbles(f, word_at(block, step % 4, column), step / 4);
    case Q5_0:
        return nibbles(f, word_at(block, 1 + step % 4, column), step / 4) |
               top_bits(f, word_at(block, 0, column), step, 1);
    case Q4_K:
        return nibbles(f, word_at(block, 3 + slice / 2 * 8 + step, column), slice % 2);
    case Q5_K:
        return nibbles(f, word_at(block, 11 + slice / 2 * 8 + step, column), slice % 2) |
               top_bits(f, word_at(block, 3 + step, column), slice, 1);
    case Q6_K:
        return nibbles(f, word_at(block, slice / 4 * 16 + slice % 2 * 8 + step, column),
                       slice / 2 % 2) |
               top_bits(f, word_at(block, 32 + slice / 4 * 8 + step, column), slice % 4 * 2, 2);
    default:
        return word_at(block, step, column);
    }
}
