// How x86 rounds a group of activations, and multiplies by it.
//
// With VNNI, 32 values share a scale, as in llama.cpp. Without it, products are summed in 16-bit
// lanes, eight to a lane, and then widened by a multiplication that applies a 16-bit scale for
// free. So each such eight has a scale of its own, which is large enough that no weights can make
// the lane overflow. Of 16 values, the first lane takes 0, 1, 4, 5, 8, 9, 12 and 13.
#pragma once

// Whether two rows go through one instruction.
#define PAIRS 0

INLINE piece magnitudes(piece x) { return _mm256_andnot_ps(_mm256_set1_ps(-0.f), x); }
INLINE piece other_pair(piece x) { return _mm256_permute_ps(x, 0x4E); }
INLINE piece other_half(piece x) { return _mm256_permute2f128_ps(x, x, 1); }

// For each of 16 values, the magnitude that its lane's scale must map to 127.
INLINE piece lane_reach(piece a, piece b, bool full_weights) {
    piece reach = _mm256_max_ps(magnitudes(a), magnitudes(b));
    if (full_weights) {
        // Times 255, a pair must not saturate. Times 128, the eight must not wrap once rounded.
        piece pairs = _mm256_max_ps(magnitudes(a + neighbours(a)), magnitudes(b + neighbours(b)));
        piece sum = magnitudes(a) + magnitudes(b);
        sum += neighbours(sum);
        sum += other_half(sum);
        reach = _mm256_max_ps(_mm256_max_ps(reach, pairs), sum * (127.f / 251.f));
    }
    reach = _mm256_max_ps(reach, neighbours(reach));
    return _mm256_max_ps(reach, other_half(reach));
}

INLINE void quantize_group(const float *x, float to_steps, int offset, bool full_weights,
                           struct group *out) {
    piece values[4], scale[2];
    UNROLLED (i, 4)
        values[i] = _mm256_loadu_ps(x + 8 * i) * to_steps;
    UNROLLED (h, 2)
        scale[h] = lane_reach(values[2 * h], values[2 * h + 1], full_weights);
    if (DOT_PRODUCTS) {
        piece both = _mm256_max_ps(scale[0], scale[1]);
        scale[0] = scale[1] = _mm256_max_ps(both, other_pair(both));
    }
    __m256i rounded[4];
    UNROLLED (h, 2) {
        scale[h] = _mm256_max_ps(DOT_PRODUCTS ? scale[h] : (piece)_mm256_ceil_ps(scale[h]),
                                 _mm256_set1_ps(DOT_PRODUCTS ? 1e-20f : 1));
        piece inverse = 127.f / scale[h];
        UNROLLED (i, 2)
            rounded[2 * h + i] = _mm256_cvtps_epi32(values[2 * h + i] * inverse);
    }
    __m256i bytes = _mm256_packs_epi16(_mm256_packs_epi32(rounded[0], rounded[1]),
                                       _mm256_packs_epi32(rounded[2], rounded[3]));
    bytes = _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
    _mm256_storeu_si256((__m256i *)out->bytes, bytes);

    // From here on, each half of a vector stands for 16 values, and repeats their two lanes.
    __m256i sums = _mm256_maddubs_epi16(_mm256_set1_epi8(1), bytes);
    sums = _mm256_add_epi16(sums, _mm256_shuffle_epi32(sums, 0x4E));
    sums = _mm256_add_epi16(sums, _mm256_shuffle_epi32(sums, 0xB1));
    piece both = _mm256_blend_ps(scale[0], scale[1], 0xF0);
    __m256i scales = _mm256_cvtps_epi32(_mm256_permute_ps(both, 0x88));
    scales = _mm256_packs_epi32(scales, scales);
    piece total =
        _mm256_cvtepi32_ps(_mm256_madd_epi16(sums, DOT_PRODUCTS ? _mm256_set1_epi16(1) : scales));
    __m256i minus = _mm256_set1_epi16((short)-offset);
    __m256i correction =
        DOT_PRODUCTS ? _mm256_madd_epi16(sums, minus) : _mm256_mullo_epi16(sums, minus);
    if (DOT_PRODUCTS) {
        scales = _mm256_castps_si256(both);
        total *= both;
    }
    if (!offset)
        correction = _mm256_castps_si256(total);
    out->scale[0] = _mm256_extract_epi32(scales, 0);
    out->scale[1] = _mm256_extract_epi32(scales, 4);
    out->correction[0] = _mm256_extract_epi32(correction, 0);
    out->correction[1] = _mm256_extract_epi32(correction, 4);
    out->sum = total[0] + total[4];
}

// `groups` has one for each of the chunk's rows.
INLINE void round_group(const float *x, float to_steps, int offset, struct group *groups, int row,
                        int rows) {
    if (!DOT_PRODUCTS && offset == 128)
        quantize_group(x, to_steps, offset, true, groups + row);
    else
        quantize_group(x, to_steps, offset, false, groups + row);
}

// ---- The group of a row, or with `paired` those of two, as the loops read it. A `part` is 0 or 1
// for 16 of its values, or WHOLE for all.

// What the products are added to.
INLINE byte_sums first_sums(const struct group *group, bool paired, int part, bool has_offset) {
    const uint32_t first = group->correction[part % WHOLE];
    return (byte_sums)all_words(has_offset ? first + (part == WHOLE ? group->correction[1] : 0)
                                           : 0);
}

// A vector with the bytes of that step.
INLINE words step_bytes(const struct group *group, bool paired, int step) {
    return all_words(group->bytes[step]);
}

INLINE byte_sums add_byte_products(byte_sums sums, words codes, words bytes, bool paired,
                                   int step) {
    sums = add_bytes_times(sums, codes, bytes);
    KEEP(sums);
    return sums;
}

INLINE floats scaled_sums(byte_sums sums, const struct group *group, bool paired, int part,
                          bool has_offset) {
    return sums_times(sums, all_words(group->scale[part % WHOLE]));
}

// The sum of the values, which a weight's minimum multiplies.
INLINE floats sum_of_values(const struct group *group, bool paired, int part) {
    return all(part == WHOLE ? group->sum : group->half_sum[part]);
}

INLINE void store_together(float *to, const floats *x, int count) {
    UNROLLED (i, count)
        store(to + i * LANES, x[i]);
}
