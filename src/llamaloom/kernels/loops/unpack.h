// Reads each quantized format out of a packed block, LANES columns at a time.
//
// A block is read in slices of 32 weights, and a slice in eight steps of four codes a column.
#pragma once

#include "grids.h"

// The masks are here so that they are operands in memory, and take no register from the weights.
struct factors {
    words low_mask, high_mask, table;
    // For a block of several slices: [scale][column] and [minimum][column].
    float scale[16][PANEL], minimum[16][PANEL];
    // For a block with a grid: its fields, as another type of four bits would store them.
    uint32_t fields[32][PANEL];
};

INLINE void start_factors(enum format format, struct factors *out) {
    const struct layout layout = LAYOUTS[format];
    out->low_mask = all_words(((1u << layout.low_bits) - 1) * 0x01010101);
    out->high_mask = all_words((((1u << layout.high_bits) - 1) << layout.low_bits) * 0x01010101);
    if (layout.table)
        UNROLLED (copy, LANES / 4)
            memcpy((char *)&out->table + 16 * copy, layout.table, 16);
    if (layout.table && SIGNED_CODES)
        out->table = (words)((octets)out->table - (uint8_t)layout.offset);
    __asm__("" : : "r"(out) : "memory");
}

// The others keep their scales behind their codes.
INLINE bool is_read_in_order(enum format format) {
    return format != Q3_K && format != Q6_K && !LAYOUTS[format].has_grid;
}

// Whether the integer sum that begins at that step has a minimum to add.
INLINE bool takes_minimum(enum format format, int step) {
    return !LAYOUTS[format].offset && !integer_offset(format) &&
           (step == 0 || LAYOUTS[format].fine);
}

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

// Swaps the bits of `mask` with those that lie `distance` above them.
INLINE words swapped(words bits, uint32_t mask, int distance) {
    const words differing = (bits ^ bits >> distance) & mask;
    return bits ^ (differing | differing << distance);
}

// For a word with a bit for each weight of a slice: bit 4 * step + byte goes to bit `step` of byte
// `byte`, where a step finds it. Each turn swaps two bits of every bit's index.
INLINE words spread_bits(words bits) {
    bits = swapped(swapped(bits, 0x22222222, 1), 0x0a0a0a0a, 3);
    return swapped(swapped(bits, 0x00cc00cc, 6), 0x0000f0f0, 12);
}

INLINE words moved(words x, int from, int to) {
    return from <= to ? x << (to - from) : x >> (from - to);
}

// Half of a float of four exponent bits and three of mantissa, since FP4_CODES are doubled.
INLINE floats small_float(words x) {
    const words bits = x & 0x7f;
    const floats value =
        choose((ints)bits < 8, to_floats(bits) * 0x1p-10f, (floats)((bits << 20) + (119 << 23)));
    return choose((ints)x == 0x7f, all(0), value);
}

// Q4_K and Q5_K have eight scales and eight minimums of six bits, in three words.
INLINE floats six_bit_factor(enum format format, const uint8_t *block, bool minimum, int slice,
                             size_t column) {
    const words early = word_at(format, block, minimum, column),
                late = word_at(format, block, 2, column);
    const words bytes = slice < 4 ? early & 0x3f3f3f3f
                                  : (late >> 4 * minimum & 0x0f0f0f0f) | (early >> 2 & 0x30303030);
    return byte_less(bytes, slice % 4, 0);
}

// IQ4_XS has eight scales of four low bits and two high ones. This makes bytes of the even ones or
// the odd ones, which with four lanes is quicker than joining each alone.
INLINE words joined_scales(words low, words high, int odd) {
    high = (high | high << 8) & 0x00ff00ff;
    high |= high << 4;
    return (low >> 4 * odd & 0x0f0f0f0f) | (high << (4 - 2 * odd) & 0x30303030);
}

// Scale `i` of a block of several slices, over the block's own.
INLINE floats relative_scale(enum format format, const uint8_t *block, int i, size_t column) {
    switch (format) {
    case Q4_K:
    case Q5_K:
        return six_bit_factor(format, block, false, i, column);
    case NVFP4:
        return small_float(field(word_at(format, block, 0, column), 8 * i, 8));
    case Q2_K:
        return to_floats(field(word_at(format, block, i / 4, column), i % 4 * 8, 4));
    case Q3_K: {
        const words low = word_at(format, block, 24 + i / 4 % 2, column) >> i / 8 * 4 & 0x0f0f0f0f;
        const words high = word_at(format, block, 26, column) >> i / 4 * 2 & 0x03030303;
        return byte_less(low | high << 4, i % 4, 32);
    }
    case IQ4_XS: {
        const words high = load_shorts(half_address(block, 1, column));
        if (LANES == 4)
            return byte_less(joined_scales(word_at(format, block, 0, column), high, i % 2), i / 2,
                             32);
        const words top = field(high, 2 * i, 2);
        return to_floats((field(word_at(format, block, 0, column), 4 * i, 4) | top << 4) - 32);
    }
    case IQ3_XXS:
        return to_floats(word_at(format, block, 16 + i, column) >> 28) + 0.5f;
    case IQ3_S:
        return to_floats(field(word_at(format, block, 26, column), 4 * i, 4) * 2 + 1);
    default:
        return signed_byte(word_at(format, block, 48 + i / 4, column), i % 4);
    }
}

INLINE floats block_scale(enum format format, const uint8_t *block, int i, size_t column) {
    const floats unit = LAYOUTS[format].halves.count ? half_at(block, 0, column) : all(1);
    return unit * relative_scale(format, block, i, column);
}

INLINE floats block_minimum(enum format format, const uint8_t *block, int i, size_t column) {
    const floats unit = -half_at(block, 1, column);
    if (format == Q2_K)
        return unit * to_floats(field(word_at(format, block, i / 4, column), i % 4 * 8 + 4, 4));
    return unit * six_bit_factor(format, block, true, i, column);
}

#if LANES < 16
// Replaces each 16 bits of `count` vectors by that entry of a table of `size`. It is scalar,
// because a gather is slow on many processors and NEON has none.
INLINE void look_up_shorts(const uint16_t *table, int size, words *x, int count) {
    typedef volatile uint16_t __attribute__((may_alias)) entry;
    ROLLED for (entry *each = (entry *)x; each < (entry *)(x + count); each += 16) UNROLLED (i, 16)
        each[i] = table[each[i]];
}
#endif

// IQ3_XXS stores seven signs of each eight. The last makes the negative weights an even number.
INLINE words signs_of(enum format format, const uint8_t *block, int slice, size_t column) {
    if (format == IQ3_S)
        return word_at(format, block, 18 + slice, column);
    const words stored = word_at(format, block, 16 + slice, column);
    words sevens = {0};
    UNROLLED (i, 4)
        sevens |= stored << i & 0x7f << 8 * i;
    words parity = sevens;
    UNROLLED (i, 3)
        parity ^= parity << (1 << i);
    return sevens | (parity & 0x80808080);
}

// The indices of a step and of the step after next, in the two halves of a word.
INLINE words two_indices(enum format format, const uint8_t *block, int slice, int step,
                         size_t column) {
    const words low = word_at(format, block, 2 * slice + step / 4, column) >> step % 2 * 8;
    if (format == IQ3_XXS)
        return low & 0x00ff00ff;
    const words ninth = field(word_at(format, block, 16 + slice / 4, column), slice % 4 * 8, 8);
    return (low & 0x00ff00ff) | ((ninth << 8 | ninth << 22) >> step & 0x01000100);
}

INLINE void read_grid(enum format format, const uint8_t *block, size_t column,
                      struct factors *out) {
    words found[32];
    UNROLLED (i, 32)
        found[i] = two_indices(format, block, i / 4, i / 2 % 2 * 4 + i % 2, column);
    if (format == IQ3_S)
        look_up_shorts(IQ3_S_GRID, 512, found, 32);
    else
        look_up_shorts(IQ3_XXS_GRID, 256, found, 32);
    ROLLED for (int slice = 0; slice < 8; slice++) {
        const words signs = spread_bits(signs_of(format, block, slice, column));
        UNROLLED (i, 4) {
            const int step = i / 2 * 4 + i % 2;
            const words fields = swapped(found[4 * slice + i], 0x0000f0f0, 12) |
                                 (moved(signs, step, 3) & 0x08080808) |
                                 (moved(signs, step + 2, 7) & 0x80808080);
            store((float *)out->fields[4 * slice + i] + column, (floats)fields);
        }
    }
}

INLINE void read_factors(enum format format, const uint8_t *restrict block, size_t column,
                         struct factors *restrict out) {
    const int count = LAYOUTS[format].weights / (LAYOUTS[format].fine ? 16 : 32);
    if (LAYOUTS[format].has_grid)
        read_grid(format, block, column, out);
    UNROLLED (i, count) {
        store(out->scale[i] + column, block_scale(format, block, i, column));
        if (takes_minimum(format, 0))
            store(out->minimum[i] + column, block_minimum(format, block, i, column));
    }
}

INLINE int factor_index(enum format format, int slice, int step) {
    return LAYOUTS[format].fine ? 2 * slice + step / 4 : slice;
}

// Without `factors`, these two work theirs out from the block.
INLINE floats read_scale(enum format format, const uint8_t *block, const struct factors *factors,
                         int slice, int step, size_t column) {
    // A bare exponent, halved since FP4_CODES are doubled.
    if (format == MXFP4)
        return (floats)(load_bytes(block + bytes_start(format) * PANEL + column) << 23) * 0.5f;
    if (LAYOUTS[format].weights == 32)
        return half_at(block, 0, column);
    const int i = factor_index(format, slice, step);
    return factors ? load(factors->scale[i] + column) : block_scale(format, block, i, column);
}

INLINE floats read_minimum(enum format format, const uint8_t *block, const struct factors *factors,
                           int slice, int step, size_t column) {
    if (!takes_minimum(format, step))
        return all(0);
    if (LAYOUTS[format].zero)
        return read_scale(format, block, factors, slice, step, column) *
               (float)-LAYOUTS[format].zero;
    if (LAYOUTS[format].weights == 32)
        return half_at(block, 1, column);
    const int i = factor_index(format, slice, step);
    return factors ? load(factors->minimum[i] + column) : block_minimum(format, block, i, column);
}

// Where a step's fields are: a word of the block, and the same bit in each of its bytes.
struct place {
    int word, bit;
};

INLINE struct place low_place(enum format format, int slice, int step) {
    const struct layout layout = LAYOUTS[format];
    const int first = layout.has_grid ? 0 : layout.words.count - layout.weights / 8;
    switch (format) {
    case NVFP4:
    case IQ3_XXS:
    case IQ3_S:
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

INLINE words read_step(enum format format, const uint8_t *block, const struct factors *f, int slice,
                       int step, size_t column) {
    const struct layout layout = LAYOUTS[format];
    if (layout.low_bits == 8)
        return word_at(format, block, step, column);
    const struct place low = low_place(format, slice, step), high = high_place(format, slice, step);
    const words lows = layout.has_grid ? load_words(f->fields[low.word] + column)
                                       : word_at(format, block, low.word, column);
    words codes = byte_fields(lows, low.bit, layout.low_bits, f->low_mask);
    if (layout.high_bits) {
        const words highs = word_at(format, block, high.word, column);
        codes = with_bits(codes, moved(highs, high.bit, layout.low_bits), f->high_mask);
    }
    return layout.table ? look_up(f->table, codes) : codes;
}
