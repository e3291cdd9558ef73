// What picks a token's experts from a row of scores.
#pragma once

static float sum(const float *x, int64_t size) {
    floats sums = {0};
    for (int64_t i = 0; i < size; i += LANES)
        sums += load_some(x + i, size - i);
    return sum_of_lanes(sums);
}

static void softmax(float *out, const float *x, int64_t size) {
    float top = -INFINITY;
    for (int64_t i = 0; i < size; i++)
        top = MAX(x[i], top);
    for (int64_t i = 0; i < size; i += LANES)
        store_some(out + i, power_of_two((load_some(x + i, size - i) - top) * LOG2_E), size - i);
    map_MULTIPLY(out, out, NULL, size, 1 / sum(out, size), 0);
}

// A value's place is the count of those above it. For a few hundred, that is faster than sorting.
static void sort_descending(int32_t *out, const float *x, int size) {
    enum { AT_ONCE = 4 };
    // As integers, even NaNs have an order.
    int32_t keys[MOST_SORTED + AT_ONCE * LANES], places[AT_ONCE * LANES];
    memcpy(keys, x, size * sizeof *keys);
    memset(keys + size, 0, sizeof places);
    for (int i = 0; i < size; i++) {
        keys[i] ^= keys[i] >> 31 & INT32_MAX;
        out[i] = -1;
    }
    for (int first = 0; first < size; first += AT_ONCE * LANES) {
        ints above[AT_ONCE] = {0};
        for (int other = 0; other < size; other++)
            UNROLLED (v, AT_ONCE)
                above[v] -= keys[other] > (ints)load_words(keys + first + v * LANES);
        memcpy(places, above, sizeof places);
        for (int i = first; i < MIN(size, first + AT_ONCE * LANES); i++) {
            int place = places[i - first];
            while (out[place] >= 0)
                place++;
            out[place] = i;
        }
    }
}
