// The instructions of 256-bit vectors.
#pragma once

#define LANES 8
#define REGISTERS 16
#include "../loops/vectors.h"

INLINE floats fused(floats a, floats b, floats c) { return _mm256_fmadd_ps(a, b, c); }
// These two give `b` if either is NaN.
INLINE floats larger(floats a, floats b) { return _mm256_max_ps(a, b); }
INLINE floats smaller(floats a, floats b) { return _mm256_min_ps(a, b); }

INLINE floats load_f16(const void *from) { return _mm256_cvtph_ps(_mm_loadu_si128(from)); }

INLINE floats load_bf16(const void *from) {
    return (floats)((words)_mm256_cvtepu16_epi32(_mm_loadu_si128(from)) << 16);
}

// Each 16-bit lane is the sum of two products of an unsigned and a signed byte. It saturates.
INLINE shorts byte_products(words u, words s) {
    return (shorts)_mm256_maddubs_epi16((__m256i)u, (__m256i)s);
}

// Each 32-bit lane is the sum of two products of signed 16-bit numbers.
INLINE words short_products(shorts a, words b) {
    return (words)_mm256_madd_epi16((__m256i)a, (__m256i)b);
}

#if VNNI
// Adds four products of an unsigned and a signed byte to each 32-bit lane.
INLINE words add_byte_products(words sum, words u, words s) {
    return (words)_mm256_dpbusd_avx_epi32((__m256i)sum, (__m256i)u, (__m256i)s);
}
#endif

INLINE __m256 folded(floats x) { return x; }
