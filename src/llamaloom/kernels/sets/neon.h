// The instructions of ARM's 128-bit vectors. avx2.h and x86.h say what each does.
#pragma once

#define LANES 4
#define REGISTERS 32
#define VECTOR_REGISTER "w"
#include "../loops/vectors.h"

#include <arm_neon.h>

INLINE floats fused(floats a, floats b, floats c) { return vfmaq_f32(c, a, b); }
INLINE floats larger(floats a, floats b) { return vmaxq_f32(a, b); }
INLINE floats smaller(floats a, floats b) { return vminq_f32(a, b); }

INLINE floats load_f16(const void *from) { return vcvt_f32_f16((float16x4_t)vld1_u8(from)); }

INLINE floats all_f16(const void *from) {
    __fp16 x;
    memcpy(&x, from, sizeof x);
    return all(x);
}

INLINE bool any_lane(ints where) { return ((uint64x2_t)vpmaxq_u32((words)where, (words)where))[0]; }

INLINE words look_up(words table, words indices) {
    return (words)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)indices);
}

INLINE words load_quads(const uint8_t *from, size_t apart) { return load_words(from); }

INLINE words interleaved(words a, words b, bool upper) {
    return upper ? vzip2q_u32(a, b) : vzip1q_u32(a, b);
}

INLINE words first_word(const void *from) {
    words x;
    __asm__("ldr %s0, %1" : "=w"(x) : "m"(*(const uint8_t (*)[4])from));
    return x;
}

// An index past the table gives 0.
INLINE words load_bytes(const void *from) {
    return look_up(first_word(from), (words){0, 1, 2, 3} | 0xffffff00);
}

INLINE words load_signed_bytes(const void *from) {
    return (words)((ints)look_up(first_word(from), (words){0, 1, 2, 3} << 24 | 0xffffff) >> 24);
}

INLINE words load_shorts(const void *from) { return vmovl_u16((uint16x4_t)vld1_u8(from)); }

INLINE quad sums_of_four(const floats x[4]) {
    const float64x2_t ab = (float64x2_t)(vzip1q_f32(x[0], x[1]) + vzip2q_f32(x[0], x[1]));
    const float64x2_t cd = (float64x2_t)(vzip1q_f32(x[2], x[3]) + vzip2q_f32(x[2], x[3]));
    return (quad)vzip1q_f64(ab, cd) + (quad)vzip2q_f64(ab, cd);
}

INLINE float sum_of_lanes(floats x) { return vaddv_f32(vget_low_f32(x) + vget_high_f32(x)); }

INLINE words byte_fields(words x, int from, int count, words mask) {
    const words shifted = (words)((octets)x >> from);
    return from + count == 8 ? shifted : shifted & mask;
}

// With the intrinsic, GCC often overwrites a copy of the mask instead.
INLINE words with_bits(words x, words other, words mask) {
    __asm__("bit %0.16b, %1.16b, %2.16b" : "+w"(x) : "w"(other), "w"(mask));
    return x;
}

// The byte becomes the last one of the float 2^23, which is quicker than converting it.
INLINE floats byte_less(words x, int index, int less) {
    const uint8x16_t bytes = (uint8x16_t)x, none = {0};
    const uint16x8_t two =
        (uint16x8_t)(index % 2 ? vtrn2q_u8(bytes, none) : vtrn1q_u8(bytes, none));
    const uint16x8_t top = vdupq_n_u16(0x4b00);
    return (floats)(index < 2 ? vtrn1q_u16(two, top) : vtrn2q_u16(two, top)) - (0x1p23f + less);
}

INLINE floats signed_byte(words x, int index) { return byte_less(x ^ 0x80808080, index, 128); }

INLINE piece complex_product(piece a, piece b) {
    return fused(vrev64q_f32(a) * vtrn2q_f32(b, b), (piece){-1, 1, -1, 1}, a * vtrn1q_f32(b, b));
}

INLINE void store_f16(half *to, piece x) { vst1_u16(to, (uint16x4_t)vcvt_f16_f32(x)); }

// ---- For the sampler

INLINE int lanes_where(ints condition) { return vaddvq_s32(condition & (ints){1, 2, 4, 8}); }

INLINE ints unordered(floats a, floats b) {
    const floats either = larger(a, b);
    return either != either;
}

INLINE float top_lane(floats x) { return vmaxvq_f32(x); }

INLINE int count_zeros(const uint8_t *bytes) {
    return vaddvq_u8(-(vceqzq_u8(vld1q_u8(bytes)) + vceqzq_u8(vld1q_u8(bytes + 16))));
}
