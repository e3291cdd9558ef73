// Rounds a row of activations to bytes.
//
// With VNNI, 32 values share a scale, as in llama.cpp. Without it, products are summed in 16-bit
// lanes, eight to a lane, and then widened by a multiplication that applies a 16-bit scale for
// free. So each such eight has a scale of its own, which is large enough that no weights can make
// the lane overflow. Of 16 values, the first lane takes 0, 1, 4, 5, 8, 9, 12 and 13.
//
// Scales of 16 bits cannot span a row in which a few values dwarf the rest. Such a row is uneven:
// its small groups are rounded again, in a finer unit.
#pragma once

// A row's unit is its largest value over 127 * SCALE_STEPS. A scale is at most 8 * 127 / 251 times
// this, which fits in 16 bits.
#define SCALE_STEPS 8000.f
// A group is small if no scale of it is above this. The finer unit is FINER times less.
#define SMALL_SCALE 7
#define FINER 1024.f

typedef __m256 eight;

INLINE eight magnitudes(eight x) { return _mm256_andnot_ps(_mm256_set1_ps(-0.f), x); }
INLINE eight neighbours(eight x) { return _mm256_permute_ps(x, 0xB1); }
INLINE eight other_pair(eight x) { return _mm256_permute_ps(x, 0x4E); }
INLINE eight other_half(eight x) { return _mm256_permute2f128_ps(x, x, 1); }

// The largest magnitude, or NaN if a value is not finite.
INLINE float largest_magnitude(const float *x, int64_t depth) {
    floats top[2] = {0}, fault[2] = {0};
    for (int64_t k = 0; k < depth; k += 2 * LANES)
        UNROLLED (i, 2) {
            floats value = load(x + k + i * LANES);
            top[i] = larger(top[i], magnitude(value));
            fault[i] = fused(value, all(0), fault[i]);
        }
    return largest_lane(larger(top[0], top[1])) + sum_of_lanes(fault[0] + fault[1]);
}

// For each of 16 values, the magnitude that its lane's scale must map to 127.
INLINE eight lane_reach(eight a, eight b, bool full_weights) {
    eight reach = _mm256_max_ps(magnitudes(a), magnitudes(b));
    if (full_weights) {
        // Times 255, a pair must not saturate. Times 128, the eight must not wrap once rounded.
        eight pairs = _mm256_max_ps(magnitudes(a + neighbours(a)), magnitudes(b + neighbours(b)));
        eight sum = magnitudes(a) + magnitudes(b);
        sum += neighbours(sum);
        sum += other_half(sum);
        reach = _mm256_max_ps(_mm256_max_ps(reach, pairs), sum * (127.f / 251.f));
    }
    reach = _mm256_max_ps(reach, neighbours(reach));
    return _mm256_max_ps(reach, other_half(reach));
}

INLINE void quantize_group(const float *x, float to_steps, int offset, bool full_weights,
                           struct group *out) {
    eight values[4], scale[2];
    UNROLLED (i, 4)
        values[i] = _mm256_loadu_ps(x + 8 * i) * to_steps;
    UNROLLED (h, 2)
        scale[h] = lane_reach(values[2 * h], values[2 * h + 1], full_weights);
    if (VNNI) {
        eight both = _mm256_max_ps(scale[0], scale[1]);
        scale[0] = scale[1] = _mm256_max_ps(both, other_pair(both));
    }
    __m256i rounded[4];
    UNROLLED (h, 2) {
        scale[h] = _mm256_max_ps(VNNI ? scale[h] : _mm256_ceil_ps(scale[h]),
                                 _mm256_set1_ps(VNNI ? 1e-20f : 1));
        eight inverse = 127.f / scale[h];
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
    eight both = _mm256_blend_ps(scale[0], scale[1], 0xF0);
    __m256i scales = _mm256_cvtps_epi32(_mm256_permute_ps(both, 0x88));
    scales = _mm256_packs_epi32(scales, scales);
    eight total = _mm256_cvtepi32_ps(_mm256_madd_epi16(sums, VNNI ? _mm256_set1_epi16(1) : scales));
    __m256i minus = _mm256_set1_epi16((short)-offset);
    __m256i correction = VNNI ? _mm256_madd_epi16(sums, minus) : _mm256_mullo_epi16(sums, minus);
    if (VNNI) {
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

INLINE void round_group(const float *x, float to_steps, int offset, struct group *out) {
    if (!VNNI && offset == 128)
        quantize_group(x, to_steps, offset, true, out);
    else
        quantize_group(x, to_steps, offset, false, out);
}

INLINE bool is_small(const struct group *group) {
    return !((group->scale[0] | group->scale[1]) & ~(SMALL_SCALE * 0x10001));
}

static struct rounding quantize(const float *x, int64_t depth, int offset, struct group *out,
                                int stride) {
    const float top = largest_magnitude(x, depth), unit = top / (127 * SCALE_STEPS);
    const float to_steps = top > 1e-30f ? SCALE_STEPS / top : 0;
    const int64_t groups = depth / 32;
    int64_t small = 0;
    for (int64_t i = 0; i < groups; i++) {
        round_group(x + 32 * i, to_steps, offset, out + i * stride);
        small += is_small(out + i * stride);
    }
    if (VNNI || 2 * small < groups || !(top > 1e-20f))
        return (struct rounding){unit, false};
    float finer = 1;
    for (int64_t i = 0; i < groups; i++, out += stride) {
        const float before = finer;
        finer = is_small(out) ? FINER : 1;
        round_group(x + 32 * i, to_steps * finer, offset, out);
        out->rescale = finer / before;
    }
    return (struct rounding){unit / finer, true};
}
