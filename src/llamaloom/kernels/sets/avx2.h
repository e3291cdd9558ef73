// The instructions of 256-bit vectors.
#pragma once

#define LANES 8
#define REGISTERS 16
#define VECTOR_REGISTER "v"
#include "../loops/vectors.h"

#include <immintrin.h>

INLINE floats fused(floats a, floats b, floats c) { return _mm256_fmadd_ps(a, b, c); }
// These two give NaN if `b` is.
INLINE floats larger(floats a, floats b) { return _mm256_max_ps(a, b); }
INLINE floats smaller(floats a, floats b) { return _mm256_min_ps(a, b); }
INLINE floats square_roots(floats x) { return _mm256_sqrt_ps(x); }

INLINE floats load_f16(const void *from) { return _mm256_cvtph_ps(_mm_loadu_si128(from)); }

INLINE floats all_f16(const void *from) {
    int16_t bits;
    memcpy(&bits, from, sizeof bits);
    return _mm256_cvtph_ps(_mm_set1_epi16(bits));
}

INLINE bool any_lane(ints where) { return _mm256_movemask_ps((floats)where); }

INLINE words load_signed_bytes(const void *from) {
    return (words)_mm256_cvtepi8_epi32(_mm_loadl_epi64(from));
}

// These two widen unsigned numbers.
INLINE words load_shorts(const void *from) {
    return (words)_mm256_cvtepu16_epi32(_mm_loadu_si128(from));
}

INLINE words load_bytes(const void *from) {
    return (words)_mm256_cvtepu8_epi32(_mm_loadl_epi64(from));
}

// Each byte of `indices`, under 16, picks a byte of `table`, which repeats its first 16.
INLINE words look_up(words table, words indices) {
    return (words)_mm256_shuffle_epi8((__m256i)table, (__m256i)indices);
}

// Each 16 bytes of the vector come from a place of their own, `apart` bytes behind the last.
INLINE words load_quads(const uint8_t *from, size_t apart) {
    const __m256i low = _mm256_castsi128_si256(_mm_loadu_si128((const void *)from));
    return (words)_mm256_inserti128_si256(low, _mm_loadu_si128((const void *)(from + apart)), 1);
}

// In each 16 bytes, the two lower or `upper` words of `a` and `b` in turn.
INLINE words interleaved(words a, words b, bool upper) {
    return (words)(upper ? _mm256_unpackhi_epi32((__m256i)a, (__m256i)b)
                         : _mm256_unpacklo_epi32((__m256i)a, (__m256i)b));
}

#if DOT_PRODUCTS
// Sums of products of unsigned and signed bytes: one for each 32 bits.
typedef words byte_sums;

INLINE byte_sums add_bytes_times(byte_sums sums, words u, words s) {
    return (words)_mm256_dpbusd_avx_epi32((__m256i)sums, (__m256i)u, (__m256i)s);
}

// `scale` holds floats.
INLINE floats sums_times(byte_sums sums, words scale) { return to_floats(sums) * (floats)scale; }
#else
// Here there are two for each 32 bits. The pair of products that is added to each saturates.
typedef shorts byte_sums;

INLINE byte_sums add_bytes_times(byte_sums sums, words u, words s) {
    return sums + (shorts)_mm256_maddubs_epi16((__m256i)u, (__m256i)s);
}

// `scale` holds a 16-bit number for each of the two, whose products are then added.
INLINE floats sums_times(byte_sums sums, words scale) {
    return to_floats((words)_mm256_madd_epi16((__m256i)sums, (__m256i)scale));
}
#endif

// Each word of `sums` gains the products of the two signed halves of that word of `a` and of `b`.
INLINE ints add_short_products(ints sums, words a, words b) {
#if DOT_PRODUCTS
    return (ints)_mm256_dpwssd_avx_epi32((__m256i)sums, (__m256i)a, (__m256i)b);
#else
    return sums + (ints)_mm256_madd_epi16((__m256i)a, (__m256i)b);
#endif
}

INLINE __m256 folded(floats x) { return x; }

// ---- For the sampler, which uses no wider vectors

// A bit for each lane.
INLINE int lanes_where(ints condition) { return _mm256_movemask_ps((floats)condition); }

// The lanes in which either is NaN.
INLINE ints unordered(floats a, floats b) { return (ints)_mm256_cmp_ps(a, b, _CMP_UNORD_Q); }

INLINE float top_lane(floats x) {
    __m128 four = _mm_max_ps(_mm256_castps256_ps128(x), _mm256_extractf128_ps(x, 1));
    __m128 two = _mm_max_ps(four, _mm_movehl_ps(four, four));
    return _mm_max_ss(two, _mm_movehdup_ps(two))[0];
}

// How many of 32 bytes are 0.
INLINE int count_zeros(const uint8_t *bytes) {
    const __m256i zeros = _mm256_cmpeq_epi8((__m256i)load_words(bytes), (__m256i){0});
    return __builtin_popcount(_mm256_movemask_epi8(zeros));
}

#include "x86.h"
