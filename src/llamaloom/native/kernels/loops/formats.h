// Reads each quantized format out of a packed block, LANES columns at a time.
//
// A weight is scale * (byte - offset) - minimum. A block is read in slices of 32 weights, and a
// slice in eight steps of four bytes a column.
#pragma once

// [16 weights][column] and [slice][column].
struct factors {
    _Alignas(64) float scale[16][PANEL];
    float minimum[8][PANEL];
};

INLINE bool has_minimum(enum format format) { return !LAYOUTS[format].offset; }

// Which row of `factors.scale` applies to a step.
INLINE int scale_row(enum format format, int slice, int step) {
    return format == Q6_K ? 2 * slice + step / 4 : slice;
}

INLINE words word_at(const uint8_t *block, int word, int column) {
    return load_words(block + 4 * (word * PANEL + column));
}

INLINE floats half_at(enum format format, const uint8_t *block, int column) {
    return load_f16(block + 4 * LAYOUTS[format].words * PANEL + 2 * column);
}

// The low half of each word, as a float. Scaling the shifted bits also gets denormals right.
INLINE floats low_half(words x) {
    floats size = (floats)((x & 0x7fff) << 13) * 0x1p112f;
    size = choose(size < all(65536), size, all(INFINITY));
    return (floats)((words)size | (x >> 15 << 31));
}

INLINE void read_k_factors(const uint8_t *block, int column, struct factors *out) {
    const words both = word_at(block, 0, column), late = word_at(block, 3, column);
    UNROLLED (kind, 2) {
        const floats unit = low_half(both >> 16 * kind);
        const words early = word_at(block, 1 + kind, column);
        const words six_bits[2] = {
            early & 0x3f3f3f3f,
            (late >> 4 * kind & 0x0f0f0f0f) | (early >> 2 & 0x30303030),
        };
        UNROLLED (slice, 8) {
            floats factor = unit * to_floats(six_bits[slice / 4] >> 8 * (slice % 4) & 0xff);
            store((kind ? out->minimum : out->scale)[slice] + column, factor);
        }
    }
}

INLINE void read_factors(enum format format, const uint8_t *block, int column,
                         struct factors *out) {
    if (format == Q4_K || format == Q5_K) {
        read_k_factors(block, column, out);
        return;
    }
    const floats unit = half_at(format, block, column);
    if (format == Q6_K) {
        UNROLLED (i, 16) {
            ints top = (ints)(word_at(block, 48 + i / 4, column) << (24 - 8 * (i % 4)));
            store(out->scale[i] + column, unit * to_floats((words)(top >> 24)));
        }
        return;
    }
    store(out->scale[0] + column, unit);
    if (has_minimum(format))
        store(out->minimum[0] + column, unit * (format == Q4_0 ? 8.f : 16.f));
}

INLINE words nibbles(words x, int high) { return (high ? x >> 4 : x) & 0x0f0f0f0f; }

// Moves `count` bits of each byte from position `from` to just above the nibble.
INLINE words top_bits(words x, int from, int count) {
    return (from <= 4 ? x << (4 - from) : x >> (from - 4)) & (((1u << count) - 1) * 0x10101010);
}

INLINE words read_step(enum format format, const uint8_t *block, int slice, int step, int column) {
    switch (format) {
    case Q4_0:
        return nibbles(word_at(block, step % 4, column), step / 4);
    case Q5_0:
        return nibbles(word_at(block, 1 + step % 4, column), step / 4) |
               top_bits(word_at(block, 0, column), step, 1);
    case Q4_K:
        return nibbles(word_at(block, 4 + slice / 2 * 8 + step, column), slice % 2);
    case Q5_K:
        return nibbles(word_at(block, 12 + slice / 2 * 8 + step, column), slice % 2) |
               top_bits(word_at(block, 4 + step, column), slice, 1);
    case Q6_K:
        return nibbles(word_at(block, slice / 4 * 16 + slice % 2 * 8 + step, column),
                       slice / 2 % 2) |
               top_bits(word_at(block, 32 + slice / 4 * 8 + step, column), slice % 4 * 2, 2);
    default:
        return word_at(block, step, column);
    }
}
