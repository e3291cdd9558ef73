// Attention over cells that several queries see. A lane is a query: one head of one row.
//
// A batch of cells is widened to floats once, and then every tile of queries that sees any of it
// goes through it. The softmax is kept running: `top` is the largest score so far, and the sums
// are scaled down when it rises.
#pragma once

enum {
    TILE_VECTORS = 3,
    QUERY_TILE = TILE_VECTORS * LANES,
    CELL_BATCH = 48,
    // The scalars that are multiplied into a tile at once.
    STRIP = REGISTERS / 4,
};

struct query_tile {
    floats top[TILE_VECTORS], total[TILE_VECTORS];
    // Each lane's row, counted from its vector's `first_row`.
    words row[TILE_VECTORS];
    int first_row[TILE_VECTORS], vectors;
    uint64_t rows;
    // [key_size][QUERY_TILE] queries, then [value_size, padded][QUERY_TILE] sums.
    _Alignas(64) float data[];
};

struct cell_batch {
    int count;
    const uint64_t *seers;
    uint64_t seen_by_any, seen_by_all;
    // [cell][size], and [cell][QUERY_TILE].
    float *keys, *values, *scores;
    // One head's keys and values in the pool, and the next batch's cells that are yet to be asked
    // for.
    const half *pool_keys, *pool_values;
    const int32_t *coming, *coming_end;
};

INLINE size_t query_tile_floats(const struct attention *a) {
    return sizeof(struct query_tile) / sizeof(float) +
           round_up((a->key_size + round_up(a->value_size, STRIP)) * QUERY_TILE, 16);
}

INLINE size_t cell_batch_floats(const struct attention *a) {
    return CELL_BATCH * (a->key_size + a->value_size + QUERY_TILE) + 2 * LANES;
}

INLINE size_t shared_scratch(const struct attention *a, int rows) {
    return cell_batch_floats(a) + divide_up(rows * a->group, QUERY_TILE) * query_tile_floats(a);
}

// A head is read in whole vectors. If its size is ragged, the last overlaps the one before.
INLINE int vector_start(int at, int size) { return MIN(at, size - LANES); }

static void start_tile(const struct attention *a, const float *queries, int first, int count,
                       struct query_tile *tile) {
    memset(tile, 0, query_tile_floats(a) * sizeof(float));
    tile->vectors = divide_up(count, LANES);
    for (int lane = 0; lane < count; lane++) {
        const int row = (first + lane) / a->group, head = (first + lane) % a->group;
        const float *query = queries + row * a->query_row + head * a->query_head;
        for (int d = 0; d < a->key_size; d++)
            tile->data[d * QUERY_TILE + lane] = query[d] * a->scale;
        if (lane % LANES == 0)
            tile->first_row[lane / LANES] = row;
        tile->row[lane / LANES][lane % LANES] = row - tile->first_row[lane / LANES];
        tile->rows |= 1ull << row;
    }
    UNROLLED (v, TILE_VECTORS)
        tile->top[v] = all(NO_SCORE);
}

static void finish_tile(const struct attention *a, const struct query_tile *tile, int first,
                        int count, struct partial *out) {
    const float *sums = tile->data + a->key_size * QUERY_TILE;
    for (int lane = 0; lane < count; lane++) {
        const int row = (first + lane) / a->group, head = (first + lane) % a->group;
        struct partial *part = partial_at(a, out, row * a->heads + head);
        part->top = tile->top[lane / LANES][lane % LANES];
        part->total = tile->total[lane / LANES][lane % LANES];
        for (int d = 0; d < a->value_size; d++)
            part->sums[d] = sums[d * QUERY_TILE + lane];
    }
}

// Zero times infinity would reach queries that do not see the cell, so the fault moves to its key.
static void confine_faults(const struct attention *a, struct cell_batch *batch) {
    for (int i = 0; i < batch->count * a->value_size; i++)
        if (!isfinite(batch->values[i])) {
            batch->values[i] = 0;
            batch->keys[i / a->value_size * a->key_size] = NAN;
        }
}

INLINE void widen_head(float *out, const half *in, int size, floats *fault) {
    floats sum = all(0);
    for (int d = 0; d < size; d += LANES) {
        const floats x = load_f16(in + vector_start(d, size));
        store(out + vector_start(d, size), x);
        sum += x;
    }
    if (fault)
        *fault += sum;
}

static void widen_cells(const struct attention *a, struct cells cells, int first,
                        struct cell_batch *batch) {
    const half *keys = batch->pool_keys, *values = batch->pool_values;
    const int key_size = a->key_size, value_size = a->value_size;
    const int count = MIN(CELL_BATCH, cells.count - first);
    uint64_t any = 0, every = ~0ull;
    floats fault = all(0);
    for (int c = 0; c < count; c++) {
        const int64_t cell = cells.index[first + c];

        widen_head(batch->keys + c * key_size, keys + cell * a->key_cell, key_size, NULL);
        widen_head(batch->values + c * value_size, values + cell * a->value_cell, value_size,
                   &fault);
        any |= cells.seers[first + c];
        every &= cells.seers[first + c];
    }
    batch->count = count;
    batch->seers = cells.seers + first;
    batch->seen_by_any = any;
    batch->seen_by_all = every;
    batch->coming = cells.index + first + count;
    batch->coming_end = cells.index + MIN(first + count + CELL_BATCH, cells.count);
    // Strips run past the last cell and the last dimension. What they find there is not used.
    memset(batch->keys + count * key_size, 0,
           (round_up(count, STRIP) - count) * key_size * sizeof(float));
    store(batch->values + count * value_size, all(0));
    if (!isfinite(sum_of_lanes(fault)))
        confine_faults(a, batch);
}

// Asked for a little before each strip, the next batch arrives while this one is computed.
INLINE void prefetch_some(const struct attention *a, struct cell_batch *batch) {
    for (int i = 0; i < STRIP / 2 && batch->coming < batch->coming_end; i++) {
        const int64_t cell = *batch->coming++;
        for (int d = 0; d < a->key_size; d += 32)
            __builtin_prefetch(batch->pool_keys + cell * a->key_cell + d, 0, 2);
        for (int d = 0; d < a->value_size; d += 32)
            __builtin_prefetch(batch->pool_values + cell * a->value_cell + d, 0, 2);
    }
}

// sums[i] += scalars[i * across + j * along] * lanes[j], for each j under `count`.
INLINE void multiply_strip(int vectors, floats sums[STRIP][TILE_VECTORS], const float *lanes,
                           const float *scalars, int64_t across, int64_t along, int count) {
    ROLLED for (int j = 0; j < count; j++, lanes += QUERY_TILE, scalars += along) {
        floats x[TILE_VECTORS];
        UNROLLED (v, vectors) {
            x[v] = load(lanes + v * LANES);
            KEEP(x[v]);
        }
        UNROLLED (i, STRIP) {
            const floats scalar = all(scalars[i * across]);
            UNROLLED (v, vectors)
                sums[i][v] = fused(x[v], scalar, sums[i][v]);
        }
    }
}

INLINE void score_cells(int vectors, const struct attention *a, const struct query_tile *tile,
                        struct cell_batch *batch) {
    const int size = a->key_size;
    for (int c = 0; c < batch->count; c += STRIP) {
        prefetch_some(a, batch);
        floats sums[STRIP][TILE_VECTORS];
        UNROLLED (i, STRIP)
            UNROLLED (v, vectors)
                sums[i][v] = all(0);
        multiply_strip(vectors, sums, tile->data, batch->keys + c * size, size, 1, size);
        UNROLLED (i, STRIP)
            UNROLLED (v, vectors)
                store(batch->scores + (c + i) * QUERY_TILE + v * LANES, sums[i][v]);
    }
}

// Turns scores into weights, and gives the factor by which the earlier sums shrink.
INLINE void weigh_scores(int vectors, const struct attention *a, struct query_tile *tile,
                         const struct cell_batch *batch, floats shrink[TILE_VECTORS]) {
    const bool masked = tile->rows & ~batch->seen_by_all;
    const int count = batch->count;
    const float cap = a->cap;
    float *const scores = batch->scores;
    floats top[TILE_VECTORS], total[TILE_VECTORS];
    UNROLLED (v, vectors)
        top[v] = tile->top[v];
    for (int c = 0; c < count; c++)
        UNROLLED (v, vectors) {
            float *at = scores + c * QUERY_TILE + v * LANES;
            floats score = load(at);
            if (cap)
                score = cap * hyperbolic_tangent(score);
            if (masked) {
                words seers = all_words((uint32_t)(batch->seers[c] >> tile->first_row[v]));
                score = choose((seers >> tile->row[v] & 1) == 0, all(-INFINITY), score);
            }
            store(at, score);
            top[v] = larger(score, top[v]);
        }
    UNROLLED (v, vectors) {
        shrink[v] = power_of_two(tile->top[v] - top[v]);
        total[v] = tile->total[v] * shrink[v];
    }
    for (int c = 0; c < count; c++)
        UNROLLED (v, vectors) {
            float *at = scores + c * QUERY_TILE + v * LANES;
            const floats weight = power_of_two(load(at) - top[v]);
            store(at, weight);
            total[v] += weight;
        }
    UNROLLED (v, vectors) {
        tile->top[v] = top[v];
        tile->total[v] = total[v];
    }
}

INLINE void attend_tile(int vectors, const struct attention *a, struct query_tile *tile,
                        struct cell_batch *batch) {
    floats shrink[TILE_VECTORS];
    score_cells(vectors, a, tile, batch);
    weigh_scores(vectors, a, tile, batch, shrink);
    // Left in registers, the factors would push sums out of them.
    __asm__("" : : "r"(shrink) : "memory");
    const int size = a->value_size;
    float *out = tile->data + a->key_size * QUERY_TILE;
    for (int d = 0; d < size; d += STRIP, out += STRIP * QUERY_TILE) {
        prefetch_some(a, batch);
        floats sums[STRIP][TILE_VECTORS];
        UNROLLED (i, STRIP)
            UNROLLED (v, vectors)
                sums[i][v] = load(out + i * QUERY_TILE + v * LANES) * shrink[v];
        multiply_strip(vectors, sums, batch->scores, batch->values + d, 1, size, batch->count);
        UNROLLED (i, STRIP)
            UNROLLED (v, vectors)
                store(out + i * QUERY_TILE + v * LANES, sums[i][v]);
    }
}

static void attend_shared(const struct attention *a, int first_row, int rows, int kv_head,
                          struct cells cells, struct partial *out, float *scratch) {
    struct cell_batch batch = {.pool_keys = a->keys + kv_head * a->key_head,
                               .pool_values = a->values + kv_head * a->value_head,
                               .scores = scratch,
                               .keys = scratch + CELL_BATCH * QUERY_TILE};
    batch.values = batch.keys + CELL_BATCH * a->key_size;
    float *const tiles = scratch + cell_batch_floats(a);
    const size_t tile_floats = query_tile_floats(a);
    const int count = rows * a->group, head = kv_head * a->group;
    const float *queries = a->queries + first_row * a->query_row + head * a->query_head;

    for (int q = 0; q < count; q += QUERY_TILE)
        start_tile(a, queries, q, MIN(QUERY_TILE, count - q),
                   (struct query_tile *)(tiles + q / QUERY_TILE * tile_floats));
    for (int first = 0; first < cells.count; first += CELL_BATCH) {
        widen_cells(a, cells, first, &batch);
        for (int q = 0; q < count; q += QUERY_TILE) {
            struct query_tile *tile = (struct query_tile *)(tiles + q / QUERY_TILE * tile_floats);
            UNROLLED (v, TILE_VECTORS)
                if (tile->vectors == v + 1 && tile->rows & batch.seen_by_any)
                    attend_tile(v + 1, a, tile, &batch);
        }
    }
    for (int q = 0; q < count; q += QUERY_TILE)
        finish_tile(a, (struct query_tile *)(tiles + q / QUERY_TILE * tile_floats), q,
                    MIN(QUERY_TILE, count - q), partial_at(a, out, head));
}
