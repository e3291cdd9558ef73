// The two operations that carry a state from token to token. Each takes its tokens one at a time,
// so the state does not depend on how they are cut into batches.
#pragma once

INLINE void convolve_with(int taps, const struct convolution *c, int first, int count) {
    float weights[MOST_TAPS][CHANNEL_RUN], past[MOST_TAPS - 1][CHANNEL_RUN];
    for (int i = 0; i < count; i++)
        UNROLLED (tap, taps)
            weights[tap][i] = c->weights[(first + i) * taps + tap];
    for (int sequence = 0; sequence < c->sequences; sequence++) {
        const float *before = c->before + sequence * c->before_sequence + first * (taps - 1);
        for (int i = 0; i < count; i++)
            UNROLLED (tap, taps - 1)
                past[tap][i] = before[i * (taps - 1) + tap];
        const float *in = c->in + sequence * c->in_sequence + first;
        float *out = c->out + (int64_t)sequence * c->tokens * c->channels + first;
        for (int token = 0; token < c->tokens; token++, in += c->in_token, out += c->channels) {
            for (int i = 0; i < count; i += LANES) {
                __builtin_prefetch(in + 2 * c->in_token + i);
                floats later = load(in + i), sum = later * load(weights[taps - 1] + i);
                UNROLLED (back, taps - 1) {
                    const int tap = taps - 2 - back;
                    const floats earlier = load(past[tap] + i);
                    sum = fused(earlier, load(weights[tap] + i), sum);
                    store(past[tap] + i, later);
                    later = earlier;
                }
                store(out + i, sum);
            }
            const int plane = c->tokens - 1 - token;
            if (plane >= c->planes)
                continue;
            float *after = c->after + plane * c->after_plane + sequence * c->after_sequence;
            for (int i = 0; i < count; i++)
                UNROLLED (tap, taps - 1)
                    after[(first + i) * (taps - 1) + tap] = past[tap][i];
        }
    }
}

static void convolve(const struct convolution *c, int first, int count) {
    if (c->taps == MOST_TAPS)
        convolve_with(MOST_TAPS, c, first, count);
    else
        convolve_with(LEAST_TAPS, c, first, count);
}

// What one token gives every row of a head's state.
struct delta_token {
    _Alignas(64) float decay[MOST_DELTA_SIZE], decayed_key[MOST_DELTA_SIZE],
        decayed_query[MOST_DELTA_SIZE];
    float key_times_query;
};

INLINE void read_delta_token(const struct delta_net *d, const float *query, const float *key,
                             const float *gate, struct delta_token *out) {
    floats decay = power_of_two(all(gate[0] * LOG2_E)), products = {0};
    for (int i = 0; i < d->size; i += LANES) {
        if (d->gate_by_channel)
            decay = power_of_two(load(gate + i) * LOG2_E);
        store(out->decay + i, decay);
        store(out->decayed_key + i, decay * load(key + i));
        store(out->decayed_query + i, decay * load(query + i));
        products = fused(load(key + i), load(query + i), products);
    }
    out->key_times_query = sum_of_lanes(products);
}

INLINE void prefetch_series(struct series series, int64_t token, int size) {
    for (int i = 0; i < size; i += 16)
        __builtin_prefetch(series.first + token * series.step + i);
}

// Four rows' deltas and outputs. Both products come from the old rows.
INLINE quad read_four_rows(const struct delta_token *token, const float *rows, int size, bool cold,
                           const float *values, float beta, float *out) {
    floats with_key[4] = {0}, with_query[4] = {0};
    for (int i = 0; i < size; i += LANES) {
        UNROLLED (line, LANES / 4)
            if (cold)
                __builtin_prefetch(rows + 8 * size + 4 * i + 16 * line);
        UNROLLED (r, 4) {
            floats state = load(rows + r * size + i);
            KEEP(state);
            with_key[r] = fused(state, load(token->decayed_key + i), with_key[r]);
            with_query[r] = fused(state, load(token->decayed_query + i), with_query[r]);
        }
    }
    quad value;
    memcpy(&value, values, sizeof value);
    const quad delta = (value - sums_of_four(with_key)) * beta;
    const quad result =
        (sums_of_four(with_query) + delta * token->key_times_query) * (1 / sqrtf(size));
    memcpy(out, &result, sizeof result);
    return delta;
}

INLINE void write_four_rows(const struct delta_token *token, const float *rows, int size,
                            quad deltas, const float *key, float *out) {
    for (int i = 0; i < size; i += LANES) {
        const floats decay = load(token->decay + i), keys = load(key + i);
        UNROLLED (r, 4)
            store(out + r * size + i,
                  fused(all(deltas[r]), keys, decay * load(rows + r * size + i)));
    }
}

// A row s becomes decay * s + delta * key, where delta is beta * (value - decay * s . key), and the
// output is the new s . query.
INLINE void delta_net_of(int size, const struct delta_net d) {
    struct delta_token token;
    quad deltas[MOST_DELTA_SIZE / 4];
    const float *from = d.before;
    for (int64_t t = 0; t < d.tokens; t++) {
        float *to = d.after + MIN(d.tokens - 1 - t, d.planes - 1) * d.after_plane;
        const float *key = d.key.first + t * d.key.step;
        // A token's inputs lie too far from the last one's for the processor to foresee.
        prefetch_series(d.query, t + 2, size);
        prefetch_series(d.key, t + 2, size);
        prefetch_series(d.value, t + 2, d.rows);
        prefetch_series((struct series){d.out, d.out_step}, t + 2, d.rows);
        read_delta_token(&d, d.query.first + t * d.query.step, key, d.gate.first + t * d.gate.step,
                         &token);
        // Once the state is in the cache, all the deltas come first, so no row waits for its own.
        const int together = t ? d.rows : 4;
        for (int first = 0; first < d.rows; first += together) {
            for (int row = first; row < first + together; row += 4)
                deltas[row / 4] = read_four_rows(
                    &token, from + row * size, size, t == 0, d.value.first + t * d.value.step + row,
                    d.beta.first[t * d.beta.step], d.out + t * d.out_step + row);
            for (int row = first; row < first + together; row += 4)
                write_four_rows(&token, from + row * size, size, deltas[row / 4], key,
                                to + row * size);
        }
        from = to;
    }
}

static void apply_delta_net(const struct delta_net *d) {
    // With the usual size, a token's vectors can stay in registers.
    if (d->size == 128)
        delta_net_of(128, *d);
    else
        delta_net_of(d->size, *d);
}
