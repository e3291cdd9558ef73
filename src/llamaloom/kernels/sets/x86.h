// The instructions that both widths of x86 vectors share.
#pragma once

// The set has `add_short_products`, which is faster than `fused`.
#define SHORT_PRODUCTS 1

// Lane i is the sum of the lanes of x[i]: the upper half is added to the lower until one is left.
INLINE quad sums_of_four(const floats x[4]) {
    __m256 a = folded(x[0]), b = folded(x[1]), c = folded(x[2]), d = folded(x[3]);
    __m256 ac = _mm256_blend_ps(a, c, 0xF0) + _mm256_permute2f128_ps(a, c, 0x21);
    __m256 bd = _mm256_blend_ps(b, d, 0xF0) + _mm256_permute2f128_ps(b, d, 0x21);
    __m256 pairs = _mm256_unpacklo_ps(ac, bd) + _mm256_unpackhi_ps(ac, bd);
    __m128 ab = _mm256_castps256_ps128(pairs), cd = _mm256_extractf128_ps(pairs, 1);
    return _mm_shuffle_ps(ab, cd, 0x44) + _mm_shuffle_ps(ab, cd, 0xEE);
}

INLINE float sum_of_lanes(floats x) {
    __m256 y = folded(x);
    __m128 z = _mm256_castps256_ps128(y) + _mm256_extractf128_ps(y, 1);
    return (z[0] + z[2]) + (z[1] + z[3]);
}

// Of each byte, `count` bits from bit `from` up. `mask` has that many low bits set in each.
INLINE words byte_fields(words x, int from, int count, words mask) { return x >> from & mask; }

// Takes the bits of `mask`, which are 0 in `x`, from `other`.
INLINE words with_bits(words x, words other, words mask) { return x | (other & mask); }

// One unsigned byte of each word, less a number.
INLINE floats byte_less(words x, int index, int less) {
    return to_floats((index == 3 ? x >> 24 : x >> 8 * index & 255) - less);
}

INLINE floats signed_byte(words x, int index) {
    return to_floats((words)((ints)(x << (24 - 8 * index)) >> 24));
}

INLINE piece neighbours(piece x) { return _mm256_permute_ps(x, 0xB1); }

// Multiplies complex numbers, whose two parts lie side by side.
INLINE piece complex_product(piece a, piece b) {
    return _mm256_addsub_ps(a * _mm256_moveldup_ps(b), neighbours(a) * _mm256_movehdup_ps(b));
}

INLINE void store_f16(half *to, piece x) { _mm_storeu_si128((__m128i *)to, _mm256_cvtps_ph(x, 0)); }
