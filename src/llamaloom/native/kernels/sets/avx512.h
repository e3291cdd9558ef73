// The instructions of 512-bit vectors. avx2.h says what each does.
#pragma once

#define LANES 16
#define REGISTERS 32
#include "../loops/vectors.h"

INLINE floats fused(floats a, floats b, floats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE floats larger(floats a, floats b) { return _mm512_max_ps(a, b); }
INLINE floats smaller(floats a, floats b) { return _mm512_min_ps(a, b); }

INLINE floats load_f16(const void *from) { return _mm512_cvtph_ps(_mm256_loadu_si256(from)); }

INLINE floats load_bf16(const void *from) {
    return (floats)((words)_mm512_cvtepu16_epi32(_mm256_loadu_si256(from)) << 16);
}

INLINE shorts byte_products(words u, words s) {
    return (shorts)_mm512_maddubs_epi16((__m512i)u, (__m512i)s);
}

INLINE words short_products(shorts a, words b) {
    return (words)_mm512_madd_epi16((__m512i)a, (__m512i)b);
}

#if VNNI
INLINE words add_byte_products(words sum, words u, words s) {
    return (words)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)u, (__m512i)s);
}
#endif

// The sum of the two halves.
INLINE __m256 folded(floats x) {
    return _mm512_castps512_ps256(x) + (__m256)_mm512_extractf64x4_pd((__m512d)x, 1);
}
