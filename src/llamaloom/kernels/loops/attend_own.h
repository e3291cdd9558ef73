// Attention of one row over cells that few others see. A lane is a dimension of a head.
//
// Memory sets the pace here, so all the heads of a few cells are read before the next cells.
#pragma once

enum {
    OWN_BATCH = 64,
    // The heads of a group that share each load, and the cells or vectors that they take at once.
    OWN_HEADS = REGISTERS == 16 ? 3 : 4,
    OWN_WIDTH = 4,
    // The cells whose values are added before the sums go back to memory.
    OWN_RUN = 16,
};

struct own_row {
    int count, key_width, value_width;
    // The keys, the values and the next keys, which is the order of reading.
    const half *reads[2 * OWN_BATCH + OWN_RUN];
    float bias[OWN_BATCH];
    // [head][width], [head][OWN_BATCH] and [head][width].
    float *queries, *scores, *sums;
};

INLINE int own_width(int size) { return round_up(size, OWN_WIDTH * LANES); }

INLINE size_t own_scratch(const struct attention *a) {
    return a->heads * (size_t)(own_width(a->key_size) + own_width(a->value_size) + OWN_BATCH);
}

INLINE void score_own(int heads, const struct attention *a, const struct own_row *own, int cell,
                      int64_t offset, int head) {
    floats sums[OWN_HEADS][OWN_WIDTH];
    UNROLLED (h, heads)
        UNROLLED (i, OWN_WIDTH)
            sums[h][i] = all(0);
    const int size = a->key_size, width = own->key_width;
    for (int d = 0; d < size; d += LANES) {
        floats query[OWN_HEADS];
        UNROLLED (h, heads) {
            query[h] = load(own->queries + (head + h) * width + d);
            KEEP(query[h]);
        }
        UNROLLED (i, OWN_WIDTH) {
            const floats key = load_f16(own->reads[cell + i] + offset + vector_start(d, size));
            UNROLLED (h, heads)
                sums[h][i] = fused(key, query[h], sums[h][i]);
        }
    }
    UNROLLED (h, heads)
        _mm_storeu_ps(own->scores + (head + h) * OWN_BATCH + cell, sums_of_four(sums[h]));
}

INLINE void add_own_values(int heads, const struct attention *a, const struct own_row *own,
                           int cell, int64_t offset, int head) {
    const int size = a->value_size, width = own->value_width, end = MIN(cell + OWN_RUN, own->count);
    const half *const *values = own->reads + round_up(own->count, OWN_WIDTH);
    const float *weights = own->scores + head * OWN_BATCH;
    for (int d = 0; d < size; d += OWN_WIDTH * LANES) {
        float *out = own->sums + head * width + d;
        floats sums[OWN_HEADS][OWN_WIDTH];
        UNROLLED (h, heads)
            UNROLLED (i, OWN_WIDTH)
                sums[h][i] = load(out + h * width + i * LANES);
        for (int c = cell; c < end; c++) {
            UNROLLED (line, OWN_WIDTH * LANES / 32)
                __builtin_prefetch(values[c + OWN_RUN] + offset + d + 32 * line);
            floats weight[OWN_HEADS];
            UNROLLED (h, heads)
                weight[h] = all(weights[h * OWN_BATCH + c]);
            UNROLLED (i, OWN_WIDTH) {
                const floats x = load_f16(values[c] + offset + vector_start(d + i * LANES, size));
                UNROLLED (h, heads)
                    sums[h][i] = fused(x, weight[h], sums[h][i]);
            }
        }
        UNROLLED (h, heads)
            UNROLLED (i, OWN_WIDTH)
                store(out + h * width + i * LANES, sums[h][i]);
    }
}

// One pass over the batch, through its keys or its values.
INLINE void read_own(bool keys, const struct attention *a, const struct own_row *own) {
    const int kv_heads = a->heads / a->group;
    for (int cell = 0; cell < own->count; cell += keys ? OWN_WIDTH : OWN_RUN)
        for (int kv_head = 0; kv_head < kv_heads; kv_head++) {
            const int64_t offset = kv_head * (keys ? a->key_head : a->value_head);
            for (int d = 0; keys && d < a->key_size; d += 32)
                UNROLLED (i, OWN_WIDTH)
                    __builtin_prefetch(own->reads[cell + i + OWN_RUN] + offset + d);
            for (int done = 0, heads; done < a->group; done += heads) {
                const int left = a->group - done, head = kv_head * a->group + done;
                heads = left == OWN_HEADS + 1 ? OWN_HEADS - 1 : MIN(left, OWN_HEADS);
                UNROLLED (h, OWN_HEADS)
                    if (heads == h + 1)
                        (keys ? score_own : add_own_values)(h + 1, a, own, cell, offset, head);
            }
        }
}

static void weigh_own(const struct attention *a, const struct own_row *own, int head,
                      struct partial *part) {
    float *scores = own->scores + head * OWN_BATCH, *sums = own->sums + head * own->value_width;
    floats top = all(part->top), total = all(0);
    for (int c = 0; c < own->count; c += LANES) {
        floats score = load(scores + c), bias = load(own->bias + c);
        if (a->cap)
            score = a->cap * hyperbolic_tangent(score);
        score = choose(bias == all(-INFINITY), bias, score + bias);
        store(scores + c, score);
        top = larger(score, top);
    }
    top = all(largest_lane(top));
    for (int c = 0; c < own->count; c += LANES) {
        const floats weight = power_of_two(load(scores + c) - top);
        store(scores + c, weight);
        total += weight;
    }
    const floats shrink = power_of_two(part->top - top);
    for (int d = 0; d < a->value_size; d += LANES)
        store(sums + d, load(sums + d) * shrink);
    part->top = top[0];
    part->total = part->total * shrink[0] + sum_of_lanes(total);
}

// Takes the row's next cells from `*from` on, and looks a little further for prefetching.
static void gather_own(const struct attention *a, const half *biases, uint64_t seer,
                       struct cells cells, int *from, struct own_row *own) {
    int64_t found[OWN_BATCH + OWN_RUN];
    int count = 0;
    for (int i = *from; i < cells.count && count < OWN_BATCH + OWN_RUN; i++) {
        if (count < OWN_BATCH)
            *from = i + 1;
        if (cells.seers[i] & seer)
            found[count++] = cells.index[i];
    }
    own->count = MIN(count, OWN_BATCH);
    if (!count)
        return;
    const int padded = round_up(own->count, OWN_WIDTH);
    for (int c = 0; c < padded; c++) {
        const int64_t cell = found[MIN(c, count - 1)];
        own->reads[c] = a->keys + cell * a->key_cell;
        own->reads[padded + c] = a->values + cell * a->value_cell;
    }
    for (int c = 0; c < OWN_RUN; c++)
        own->reads[2 * padded + c] = a->keys + found[MIN(OWN_BATCH + c, count - 1)] * a->key_cell;
    for (int c = 0; c < OWN_BATCH; c++)
        own->bias[c] = c >= count ? -INFINITY : biases ? LOG2_E * _cvtsh_ss(biases[found[c]]) : 0;
}

static void attend_own(const struct attention *a, int row, uint64_t seer, struct cells cells,
                       bool biased, struct partial *out, float *scratch) {
    struct own_row own;
    own.key_width = own_width(a->key_size);
    own.value_width = own_width(a->value_size);
    own.queries = scratch;
    own.scores = own.queries + a->heads * own.key_width;
    own.sums = own.scores + a->heads * OWN_BATCH;
    memset(own.scores, 0, a->heads * (OWN_BATCH + own.value_width) * sizeof(float));
    for (int head = 0; head < a->heads; head++) {
        const float *query = a->queries + row * a->query_row + head * a->query_head;
        float *scaled = own.queries + head * own.key_width;
        for (int d = 0; d < a->key_size; d += LANES) {
            const int start = vector_start(d, a->key_size);
            store(scaled + d, load(query + start) * a->scale);
            // What a ragged last vector reads for the second time must not count twice.
            for (int i = 0; i < d - start; i++)
                scaled[d + i] = 0;
        }
        *partial_at(a, out, head) = (struct partial){.top = NO_SCORE};
    }
    for (int from = 0; from < cells.count;) {
        gather_own(a, biased ? a->mask + row * a->mask_row : NULL, seer, cells, &from, &own);
        read_own(true, a, &own);
        for (int head = 0; head < a->heads; head++)
            weigh_own(a, &own, head, partial_at(a, out, head));
        read_own(false, a, &own);
    }
    for (int head = 0; head < a->heads; head++)
        for (int d = 0; d < a->value_size; d += LANES)
            store(partial_at(a, out, head)->sums + vector_start(d, a->value_size),
                  load(own.sums + head * own.value_width + d));
}
