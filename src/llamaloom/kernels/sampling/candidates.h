// The few tokens that a filter leaves, in order of id, and how to find the best of them unsorted.
#pragma once

#include "row.h"

#include <float.h>

struct candidate {
    float logit, weight;
    int32_t id;
};

// Of equal logits, the lower id is the better.
INLINE bool better(struct candidate a, struct candidate b) {
    return a.logit > b.logit || (a.logit == b.logit && a.id < b.id);
}

// Every token whose logit is at least `floor`, each with a weight of 1. Returns their number.
static int64_t gather(const struct row *row, float floor, struct candidate *found) {
    int64_t count = 0;
    floats bound = all(MAX(floor, -FLT_MAX));
    for (int64_t first = 0; first < row->blocks; first += LANES)
        for (int set = lanes_where(load(row->peaks + first) >= bound); set; set &= set - 1) {
            int64_t b = first + __builtin_ctz(set);
            uint64_t hits = 0;
            UNROLLED (i, VECTORS)
                hits |= (uint64_t)lanes_where(load(row->values[b] + i * LANES) >= bound)
                        << i * LANES;
            for (; hits; hits &= hits - 1) {
                int at = __builtin_ctzll(hits);
                found[count++] = (struct candidate){row->values[b][at], 1, b * BLOCK + at};
            }
        }
    return count;
}

// Sets their weights, and returns the sum.
static double reweigh(struct candidate *some, int64_t count, float peak, float scale) {
    double total = 0;
    for (int64_t first = 0; first < count; first += LANES) {
        floats logits;
        UNROLLED (i, LANES)
            logits[i] = some[MIN(first + i, count - 1)].logit;
        floats weights = weights_of(logits, peak, scale);
        for (int i = 0; i < MIN(LANES, count - first); i++)
            total += some[first + i].weight = weights[i];
    }
    return total;
}

// Going from the best down, the one at which the weights reach `mass`, or else the last.
// It reorders `some`, in linear time on average.
static struct candidate boundary(struct candidate *some, int64_t count, double mass) {
    for (uint64_t random = 1; count > 1;) {
        random = random * 6364136223846793005u + 1442695040888963407u;
        int64_t chosen = (random >> 32) * count >> 32, ahead = 0;
        struct candidate pivot = some[chosen];
        some[chosen] = some[--count];
        double weight = 0;
        for (int64_t i = 0; i < count; i++) {
            struct candidate one = some[i];
            bool first = better(one, pivot);
            some[i] = some[ahead];
            some[ahead] = one;
            ahead += first;
            weight += first * one.weight;
        }
        if (ahead && weight >= mass) {
            count = ahead;
            continue;
        }
        mass -= weight + pivot.weight;
        if (mass <= 0 || ahead == count)
            return pivot;
        some += ahead, count -= ahead;
    }
    return some[0];
}

// Keeps the best, up to a weight of `mass`, in their order. Returns their number.
static int64_t keep_best(struct candidate *some, int64_t count, double mass,
                         struct candidate *spare) {
    struct candidate last = boundary(memcpy(spare, some, count * sizeof *some), count, mass);
    int64_t kept = 0;
    for (int64_t i = 0; i < count; i++) {
        some[kept] = some[i];
        kept += !better(last, some[i]);
    }
    return kept;
}

// A logit that at least `k` tokens reach: the kth highest peak, of groups of blocks if there are
// enough.
static float floor_for(const struct row *row, int64_t k, struct candidate *spare) {
    int64_t count = 0;
    if (k > row->blocks)
        return -INFINITY;
    if (2 * k * VECTORS > row->blocks)
        for (; count < row->blocks; count++)
            spare[count] = (struct candidate){row->peaks[count], 1, count};
    else
        for (int64_t b = 0; b < row->blocks; b += BLOCK) {
            floats tops = all(-INFINITY);
            UNROLLED (i, VECTORS)
                tops = larger(tops, load(row->peaks + b + i * LANES));
            for (int i = 0; i < LANES; i++, count++)
                spare[count] = (struct candidate){tops[i], 1, count};
        }
    return boundary(spare, count, k).logit;
}

// The `k` best tokens, or as many as there are.
static int64_t top_k(const struct row *row, int64_t k, struct candidate *found,
                     struct candidate *spare) {
    int64_t count = gather(row, k == 1 ? row->peak : floor_for(row, k, spare), found);
    return count > k ? keep_best(found, count, k, spare) : count;
}

// The fewest best tokens that together weigh `mass`. The floor falls until they are all above it.
static int64_t nucleus(const struct row *row, double mass, struct candidate *found,
                       struct candidate *spare) {
    for (float depth = 3;; depth += 1.5f) {
        // Deeper down, the weights of a whole vocabulary are lost in the rounding of `mass`.
        bool last = depth > 30;
        int64_t count = gather(row, row->peak - depth, found);
        if (reweigh(found, count, row->peak, LOG2_E) >= mass || last)
            return keep_best(found, count, mass, spare);
    }
}
