// Joins the partial softmaxes of one query.
#pragma once

// A sink is a score that has no value. Pass NO_SCORE for none.
static void merge(const struct partial *const *parts, int count, float sink, int size, float *out) {
    float top = sink, weights[2 * MOST_PARTS + LANES];
    for (int p = 0; p < count; p++) {
        weights[p] = parts[p]->top;
        top = MAX(weights[p], top);
    }
    store(weights + count, all(sink));
    for (int p = 0; p <= count; p += LANES)
        store(weights + p, power_of_two(load(weights + p) - top));
    float total = weights[count];
    for (int p = 0; p < count; p++)
        total += weights[p] * parts[p]->total;
    for (int d = 0; d < size; d += LANES) {
        const int start = vector_start(d, size);
        floats sum = all(0);
        for (int p = 0; p < count; p++)
            sum = fused(load(parts[p]->sums + start), all(weights[p]), sum);
        store(out + start, sum * (1 / total));
    }
}
