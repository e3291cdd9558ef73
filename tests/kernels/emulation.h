// The intrinsics that AVX2 lacks, by SIMDe. Those that its older releases lack are two halves.
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

#define HALVES(function, x) {function(((__m128i *)&x)[0]), function(((__m128i *)&x)[1])}

static inline __m512 widened_halves(__m256i x) {
    union {
        __m256 halves[2];
        __m512 whole;
    } out = {HALVES(_mm256_cvtph_ps, x)};
    return out.whole;
}

static inline __m512i widened_shorts(__m256i x) {
    union {
        __m256i halves[2];
        __m512i whole;
    } out = {HALVES(_mm256_cvtepu16_epi32, x)};
    return out.whole;
}

static inline __m512i widened_bytes(__m128i x) { return widened_shorts(_mm256_cvtepu8_epi16(x)); }

static inline __m512i widened_signed_bytes(__m128i x) {
    return _mm512_sub_epi32(widened_bytes(x ^ _mm_set1_epi8(-128)), _mm512_set1_epi32(128));
}

// SIMDe's is too slow to run a model on. Neither part of a byte can saturate.
static inline __m256i byte_dots(__m256i sums, __m256i u, __m256i s) {
    const __m256i top = _mm256_set1_epi8(-128), ones = _mm256_set1_epi16(1);
    const __m256i high = _mm256_madd_epi16(_mm256_maddubs_epi16(u & top, s), ones);
    const __m256i low = _mm256_madd_epi16(_mm256_maddubs_epi16(u & ~top, s), ones);
    return _mm256_add_epi32(sums, _mm256_add_epi32(high, low));
}

// SIMDe's shifts a signed 1 by 31 places, which the sanitizer refuses.
static inline uint32_t shorts_with_bits(__m512i a, __m512i b) {
    uint16_t both[32];
    _mm512_storeu_si512(both, _mm512_and_si512(a, b));
    uint32_t mask = 0;
    for (int i = 0; i < 32; i++)
        mask |= (uint32_t)(both[i] != 0) << i;
    return mask;
}

#undef _mm512_test_epi16_mask
#undef _mm512_cvtepi8_epi32
#undef _mm512_cvtepu8_epi32
#undef _mm512_cvtph_ps
#undef _mm512_cvtepu16_epi32
#undef _mm512_madd_epi16
#undef _mm256_dpbusd_avx_epi32
#undef _mm256_dpwssd_avx_epi32
#undef _mm512_dpwssd_epi32
#define _mm512_test_epi16_mask shorts_with_bits
#define _mm512_cvtepi8_epi32 widened_signed_bytes
#define _mm512_cvtepu8_epi32 widened_bytes
#define _mm512_cvtph_ps widened_halves
#define _mm512_cvtepu16_epi32 widened_shorts
#define _mm512_madd_epi16 simde_mm512_madd_epi16
#define _mm256_dpbusd_avx_epi32 byte_dots
#define _mm256_dpwssd_avx_epi32(sums, a, b) _mm256_add_epi32(sums, _mm256_madd_epi16(a, b))
#define _mm512_dpwssd_epi32(sums, a, b) _mm512_add_epi32(sums, _mm512_madd_epi16(a, b))
