// The instructions of 512-bit vectors. avx2.h says what each does.
#pragma once

#define LANES 16
#define REGISTERS 32
#define VECTOR_REGISTER "v"
#include "../loops/vectors.h"

#include <immintrin.h>

INLINE floats fused(floats a, floats b, floats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE floats larger(floats a, floats b) { return _mm512_max_ps(a, b); }
INLINE floats smaller(floats a, floats b) { return _mm512_min_ps(a, b); }
INLINE floats square_roots(floats x) { return _mm512_sqrt_ps(x); }

INLINE floats load_f16(const void *from) { return _mm512_cvtph_ps(_mm256_loadu_si256(from)); }

INLINE floats all_f16(const void *from) {
    int16_t bits;
    memcpy(&bits, from, sizeof bits);
    return _mm512_cvtph_ps(_mm256_set1_epi16(bits));
}

INLINE bool any_lane(ints where) { return _mm512_test_epi32_mask((__m512i)where, (__m512i)where); }

INLINE words load_signed_bytes(const void *from) {
    return (words)_mm512_cvtepi8_epi32(_mm_loadu_si128(from));
}

INLINE words load_shorts(const void *from) {
    return (words)_mm512_cvtepu16_epi32(_mm256_loadu_si256(from));
}

INLINE words load_bytes(const void *from) {
    return (words)_mm512_cvtepu8_epi32(_mm_loadu_si128(from));
}

INLINE words look_up(words table, words indices) {
    return (words)_mm512_shuffle_epi8((__m512i)table, (__m512i)indices);
}

// loops/unpack.h has this for the narrower sets. One instruction picks among 64 entries.
INLINE void look_up_shorts(const uint16_t *table, int size, words *x, int count) {
    ROLLED for (int i = 0; i < count; i++) {
        const __m512i indices = (__m512i)x[i];
        __m512i found[8];
        UNROLLED (part, size / 64)
            found[part] = _mm512_permutex2var_epi16((__m512i)load_words(table + 64 * part), indices,
                                                    (__m512i)load_words(table + 64 * part + 32));
        UNROLLED (bit, __builtin_ctz(size / 64)) {
            const __mmask32 upper = _mm512_test_epi16_mask(indices, _mm512_set1_epi16(64 << bit));
            UNROLLED (part, size / 128 >> bit)
                found[part] = _mm512_mask_blend_epi16(upper, found[2 * part], found[2 * part + 1]);
        }
        x[i] = (words)found[0];
    }
}

INLINE words load_quads(const uint8_t *from, size_t apart) {
    __m512i x = _mm512_castsi128_si512(_mm_loadu_si128((const void *)from));
    x = _mm512_inserti32x4(x, _mm_loadu_si128((const void *)(from + apart)), 1);
    x = _mm512_inserti32x4(x, _mm_loadu_si128((const void *)(from + 2 * apart)), 2);
    return (words)_mm512_inserti32x4(x, _mm_loadu_si128((const void *)(from + 3 * apart)), 3);
}

INLINE words interleaved(words a, words b, bool upper) {
    return (words)(upper ? _mm512_unpackhi_epi32((__m512i)a, (__m512i)b)
                         : _mm512_unpacklo_epi32((__m512i)a, (__m512i)b));
}

#if DOT_PRODUCTS
typedef words byte_sums;

INLINE byte_sums add_bytes_times(byte_sums sums, words u, words s) {
    return (words)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)u, (__m512i)s);
}

INLINE floats sums_times(byte_sums sums, words scale) { return to_floats(sums) * (floats)scale; }
#else
typedef shorts byte_sums;

INLINE byte_sums add_bytes_times(byte_sums sums, words u, words s) {
    return sums + (shorts)_mm512_maddubs_epi16((__m512i)u, (__m512i)s);
}

INLINE floats sums_times(byte_sums sums, words scale) {
    return to_floats((words)_mm512_madd_epi16((__m512i)sums, (__m512i)scale));
}
#endif

INLINE ints add_short_products(ints sums, words a, words b) {
#if DOT_PRODUCTS
    return (ints)_mm512_dpwssd_epi32((__m512i)sums, (__m512i)a, (__m512i)b);
#else
    return sums + (ints)_mm512_madd_epi16((__m512i)a, (__m512i)b);
#endif
}

// The sum of the two halves.
INLINE __m256 folded(floats x) {
    return _mm512_castps512_ps256(x) + (__m256)_mm512_extractf64x4_pd((__m512d)x, 1);
}

#include "x86.h"
