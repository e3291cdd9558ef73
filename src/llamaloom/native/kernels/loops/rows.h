// The small operations between the matrices, on one row.
#pragma once

// Applies `function` to whole vectors, and then to what is left.
INLINE void map(floats (*function)(floats, floats), float *out, const float *a, const float *b,
                int64_t size) {
    int64_t i = 0;
    for (; i + LANES <= size; i += LANES)
        store(out + i, function(load(a + i), load(b + i)));
    if (i < size)
        store_some(out + i, function(load_some(a + i, size - i), load_some(b + i, size - i)),
                   size - i);
}

INLINE floats plus(floats a, floats b) { return a + b; }
INLINE floats times(floats a, floats b) { return a * b; }
INLINE floats silu_times(floats x, floats up) { return damped(x, x * -LOG2_E) * up; }

// The tanh form of GELU, since (1 + tanh(y)) / 2 is 1 / (1 + exp(-2y)).
INLINE floats gelu_times(floats x, floats up) {
    const float root_of_2_over_pi = 0.79788456f;
    return damped(x, x * fused(x * x, all(0.044715f), all(1)) * (-2 * LOG2_E * root_of_2_over_pi)) *
           up;
}

INLINE floats gelu_alone(floats x, floats unused) {
    (void)unused;
    return gelu_times(x, all(1));
}

static void add(float *out, const float *a, const float *b, int64_t size) {
    map(plus, out, a, b, size);
}

static void scale(float *out, const float *a, const float *b, int64_t size) {
    map(times, out, a, b, size);
}

static void swiglu(float *out, const float *gate, const float *up, int64_t size) {
    map(silu_times, out, gate, up, size);
}

static void geglu(float *out, const float *gate, const float *up, int64_t size) {
    map(gelu_times, out, gate, up, size);
}

static void gelu(float *out, const float *x, int64_t size) { map(gelu_alone, out, x, x, size); }

// The mean of (x - centre), or of its square.
INLINE float moment(const float *x, int64_t size, float centre, bool square) {
    floats sums[2] = {0};
    int64_t i = 0;
    for (; i + 2 * LANES <= size; i += 2 * LANES)
        UNROLLED (v, 2) {
            const floats value = load(x + i + v * LANES) - centre;
            sums[v] = square ? fused(value, value, sums[v]) : value + sums[v];
        }
    float sum = sum_of_lanes(sums[0] + sums[1]);
    for (; i < size; i++)
        sum += (x[i] - centre) * (square ? x[i] - centre : 1);
    return sum / size;
}

static void normalize(float *out, const float *x, int64_t size, bool centre, float epsilon) {
    const float mean = centre ? moment(x, size, 0, false) : 0;
    const float factor = 1 / sqrtf(moment(x, size, mean, true) + epsilon);
    int64_t i = 0;
    for (; i + LANES <= size; i += LANES)
        store(out + i, (load(x + i) - mean) * factor);
    for (; i < size; i++)
        out[i] = (x[i] - mean) * factor;
}

// `size` is a multiple of 16.
static void rotate(float *out, const float *x, const float *turns, int size, bool adjacent) {
    for (int i = 0; adjacent && i < size; i += 8) {
        const eight pairs = _mm256_loadu_ps(x + i), turn = _mm256_loadu_ps(turns + i);
        _mm256_storeu_ps(out + i, _mm256_addsub_ps(pairs * _mm256_moveldup_ps(turn),
                                                   neighbours(pairs) * _mm256_movehdup_ps(turn)));
    }
    for (int i = 0, j = size / 2; !adjacent && j < size; i += 8, j += 8) {
        const eight a = _mm256_loadu_ps(x + i), cosine = _mm256_loadu_ps(turns + i);
        const eight b = _mm256_loadu_ps(x + j), sine = _mm256_loadu_ps(turns + j);
        _mm256_storeu_ps(out + i, a * cosine - b * sine);
        _mm256_storeu_ps(out + j, a * sine + b * cosine);
    }
}

// `size` is a multiple of 8.
static void narrow(half *out, const float *x, int64_t size) {
    for (int64_t i = 0; i < size; i += 8)
        _mm_storeu_si128((__m128i *)(out + i), _mm256_cvtps_ph(_mm256_loadu_ps(x + i), 0));
}
