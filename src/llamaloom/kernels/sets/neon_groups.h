// How ARM rounds a group of activations, and multiplies by it. x86_groups.h says what each function
// does, and the bytes and scales are those of VNNI.
//
// A group is four vectors: two of bytes, and two with its scale and three terms, one for each part.
// A term is what the integer sums start from if the weights have an offset, and otherwise the sum
// of the values. The two groups of a pair are interleaved, 8 bytes at a time.
//
// Converting integers to floats is slow on Neoverse. So sums start from the bits of SHIFTER, and
// read as a float, a sum is its value plus SHIFTER.
#pragma once

#define DOT_PRODUCTS 1
#define SHIFTER 0x1.8p23f

// A group's numbers are the terms of its parts, and then this.
enum { SCALE = WHOLE + 1 };

// Rounds 16 values.
INLINE int8x16_t to_bytes(const floats values[4], float inverse) {
    int16x8_t whole[4];
    UNROLLED (i, 4)
        whole[i] = (int16x8_t)vcvtnq_s32_f32(values[i] * inverse);
    return vuzp1q_s8((int8x16_t)vuzp1q_s16(whole[0], whole[1]),
                     (int8x16_t)vuzp1q_s16(whole[2], whole[3]));
}

INLINE void round_group(const float *x, float to_steps, int offset, struct group *groups, int row,
                        int rows) {
    floats values[8], top = all(1e-20f);
    UNROLLED (i, 8) {
        values[i] = load(x + i * LANES) * to_steps;
        top = larger(top, magnitude(values[i]));
    }
    const float scale = top_lane(top), inverse = 127 / scale;
    const int8x16_t low = to_bytes(values, inverse), high = to_bytes(values + 4, inverse);
    const int first = vaddlvq_s8(low), second = vaddlvq_s8(high);
    const words sums = (words)(ints){first, second, first + second};
    const floats starts = (floats)((words)all(SHIFTER) - offset * sums);
    floats numbers = offset ? starts : to_floats(sums) * scale;
    numbers[SCALE] = scale;
    const int paired = PAIRS && (row | 1) < rows;
    // A pair has each number twice for each row. A lone row has them once, and then its start.
    const floats lower = paired ? (floats)vzip1q_f32(numbers, numbers) : numbers;
    const floats upper = paired ? (floats)vzip2q_f32(numbers, numbers) : all(starts[WHOLE]);
    const uint64x2_t vectors[] = {(uint64x2_t)low, (uint64x2_t)high, (uint64x2_t)lower,
                                  (uint64x2_t)upper};
    uint8_t *out = (uint8_t *)(groups + (row & ~paired)) + 8 * (row & paired);
    UNROLLED (i, 8)
        memcpy(out + (8 * i << paired), (uint64_t[]){vectors[i / 2][i % 2]}, 8);
}

INLINE words group_vector(const struct group *group, int index) {
    return load_words((const words *)group + index);
}

// One of the four numbers, in each lane of its row.
INLINE floats number(const struct group *group, bool paired, int index) {
    float x;
    memcpy(&x, group->room + 2 * sizeof(words) + index * sizeof x, sizeof x);
    return paired ? (floats)group_vector(group, 4 + index) : all(x);
}

typedef ints byte_sums;

// A row that is not paired loads its start anew for each sum, since a copy would take a turn in the
// vector units. That start is the whole group's, whatever the part.
INLINE byte_sums first_sums(const struct group *group, bool paired, int part, bool has_offset) {
    typedef ints any_bytes __attribute__((may_alias));
    if (!paired)
        return ((const volatile any_bytes *)group)[3];
    return (ints)(has_offset ? number(group, paired, part) : all(SHIFTER));
}

INLINE words step_bytes(const struct group *group, bool paired, int step) {
    return group_vector(group, step / (paired ? 2 : 4));
}

// A lane must be named by a literal. With the intrinsic, GCC copies sums from register to register.
#define ADD_LANE(lane)                                                                             \
    if (step % 4 == lane)                                                                          \
    __asm__("sdot %0.4s, %1.16b, %2.4b[" #lane "]" : "+w"(sums) : "w"(codes), "w"(bytes))

INLINE byte_sums add_byte_products(byte_sums sums, words codes, words bytes, bool paired,
                                   int step) {
#if PAIRS
    if (paired)
        return vmmlaq_s32(sums, (int8x16_t)bytes, (int8x16_t)codes);
#endif
    ADD_LANE(0);
    ADD_LANE(1);
    ADD_LANE(2);
    ADD_LANE(3);
    return sums;
}

// As four calls of that for a lone row, between which GCC would move the sums to other registers.
INLINE byte_sums add_four_steps(byte_sums sums, const words codes[4], words bytes) {
    __asm__("sdot %0.4s, %1.16b, %5.4b[0]\n\t"
            "sdot %0.4s, %2.16b, %5.4b[1]\n\t"
            "sdot %0.4s, %3.16b, %5.4b[2]\n\t"
            "sdot %0.4s, %4.16b, %5.4b[3]"
            : "+&w"(sums)
            : "w"(codes[0]), "w"(codes[1]), "w"(codes[2]), "w"(codes[3]), "w"(bytes));
    return sums;
}

INLINE floats scaled_sums(byte_sums sums, const struct group *group, bool paired, int part,
                          bool has_offset) {
    // A half that began from the whole's start must lose the other half's term again.
    const bool has_other = has_offset && !paired && part != WHOLE;
    const floats surplus = has_other ? number(group, false, !part) : all(SHIFTER);
    return ((floats)sums - surplus) * number(group, paired, SCALE);
}

INLINE floats sum_of_values(const struct group *group, bool paired, int part) {
    return number(group, paired, part);
}

// Older cores store two vectors quicker with this instruction. Its intrinsic costs GCC four copies.
// Pairs run only on newer ones.
INLINE void store_together(float *to, const floats *x, int count) {
    if (PAIRS && count > 2) {
        UNROLLED (i, count)
            store(to + i * LANES, x[i]);
        return;
    }
    UNROLLED (i, count / 2) {
        register floats first __asm__("v30") = x[2 * i], second __asm__("v31") = x[2 * i + 1];
        __asm__("st1 {v30.4s, v31.4s}, %0"
                : "=Q"(*(float (*)[2 * LANES])(to + 2 * i * LANES))
                : "w"(first), "w"(second));
    }
}

// ---- Pairs. A vector of their sums has two columns of the first row, and then of the second.

// One half of the columns, once for each row.
INLINE floats paired_columns(floats x, int side) {
    const float64x2_t halves = (float64x2_t)x;
    return (floats)(side ? vzip2q_f64(halves, halves) : vzip1q_f64(halves, halves));
}

// The codes of two steps, for one half of the columns.
INLINE words paired_steps(const words steps[2], int side) {
    return side ? vzip2q_u32(steps[0], steps[1]) : vzip1q_u32(steps[0], steps[1]);
}

// Sorts a pair's sums for a panel into two rows.
INLINE void part_pair(float *sums) {
    float64x2_t mixed[2 * PANEL_VECTORS];
    memcpy(mixed, sums, sizeof mixed);
    UNROLLED (v, PANEL_VECTORS) {
        store(sums + v * LANES, (floats)vzip1q_f64(mixed[2 * v], mixed[2 * v + 1]));
        store(sums + PANEL + v * LANES, (floats)vzip2q_f64(mixed[2 * v], mixed[2 * v + 1]));
    }
}
