// A panel of F16 weights times many rows, in 16-bit fixed point. x86 multiplies twice as
// many such numbers at once as floats.
//
// A segment of a row, or of a column, is scaled to a length of NORM. So each number fits in 16
// bits, and the product of two segments in 32. A word holds the numbers at i and i + LANES.
#pragma once

#define NORM 32000.f
// A row is too uneven for this if, in some segment, few of its numbers reach COARSE.
#define COARSE 64.f
enum { FEW_IN = 8, FIXED_WIDTH = 2, FIXED_ROWS = REGISTERS / 4 };

INLINE words rounded_pair(floats low, floats high, floats scale) {
    // Adding this leaves the nearest integer in the low bits.
    const floats shift = all(0x1.8p23f);
    return ((words)fused(low, scale, shift) & 0xffff) | (words)fused(high, scale, shift) << 16;
}

static bool round_to_fixed(const float *x, int size, int16_t *out, float *unit) {
    floats squares[2] = {0};
    for (int k = 0; k < size; k += 2 * LANES)
        UNROLLED (i, 2)
            squares[i] = fused(load(x + k + i * LANES), load(x + k + i * LANES), squares[i]);
    *unit = sqrtf(sum_of_lanes(squares[0] + squares[1])) / NORM;
    const floats scale = all(*unit ? 1 / *unit : 0), coarse = all(COARSE * *unit);
    // A true comparison is -1.
    ints large = {0}, nonzero = {0};
    for (int k = 0; k < size; k += 2 * LANES) {
        const floats pair[] = {load(x + k), load(x + k + LANES)};
        store((float *)(out + k), (floats)rounded_pair(pair[0], pair[1], scale));
        UNROLLED (i, 2) {
            large += magnitude(pair[i]) > coarse;
            nonzero += pair[i] != 0;
        }
    }
    if (!any_lane(nonzero != 0))
        return true;
    // Outside this range the squares overflow or lose their bits.
    return *unit > 1e-15f && *unit < 1e14f &&
           sum_of_lanes(to_floats((words)(nonzero - FEW_IN * large))) >= 0;
}

struct fixed_columns {
    words numbers[SEGMENT / 2][FIXED_WIDTH];
    floats units[FIXED_WIDTH];
};

INLINE void round_columns(const uint8_t *weights, int size, struct fixed_columns *out) {
    const int step = PANEL * sizeof(half);
    floats squares[4][FIXED_WIDTH] = {0}, scales[FIXED_WIDTH];
    for (int k = 0; k < size; k += 4)
        UNROLLED (i, 4)
            UNROLLED (v, FIXED_WIDTH) {
                const floats w = load_f16(weights + (k + i) * step + v * LANES * sizeof(half));
                squares[i][v] = fused(w, w, squares[i][v]);
            }
    UNROLLED (v, FIXED_WIDTH) {
        const floats sum = (squares[0][v] + squares[1][v]) + (squares[2][v] + squares[3][v]);
        out->units[v] = square_roots(sum) / NORM;
        scales[v] = choose(sum > 0, 1 / out->units[v], all(0));
    }
    for (int k = 0; k < size; k += 2 * LANES)
        for (int i = 0; i < LANES; i++)
            UNROLLED (v, FIXED_WIDTH) {
                const uint8_t *low = weights + (k + i) * step + v * LANES * sizeof(half);
                __builtin_prefetch(weights + (size + k + 2 * i + v) * step, 0, 2);
                out->numbers[k / 2 + i][v] =
                    rounded_pair(load_f16(low), load_f16(low + LANES * step), scales[v]);
            }
}

// Adds one segment's products to `sums`, which is [row][FIXED_WIDTH].
INLINE void add_fixed_tile(int rows, const struct fixed_columns *columns,
                           const struct fixed_rows *x, int64_t first, int size, floats *sums) {
    const int16_t *numbers = x->numbers + first * SEGMENT;
    const float *units = x->units + first;
    ints dots[FIXED_ROWS][FIXED_WIDTH];
    UNROLLED (r, rows)
        UNROLLED (v, FIXED_WIDTH)
            dots[r][v] = (ints){0};
    const words *weights = columns->numbers[0];
    ROLLED for (const int16_t *end = numbers + size; numbers < end;
                numbers += 4, weights += 2 * FIXED_WIDTH) UNROLLED (step, 2) {
        words w[FIXED_WIDTH];
        UNROLLED (v, FIXED_WIDTH) {
            w[v] = weights[step * FIXED_WIDTH + v];
            KEEP(w[v]);
        }
        UNROLLED (r, rows) {
            uint32_t pair;
            memcpy(&pair, numbers + r * SEGMENT + 2 * step, sizeof pair);
            UNROLLED (v, FIXED_WIDTH) {
                dots[r][v] = add_short_products(dots[r][v], w[v], all_words(pair));
                KEEP(dots[r][v]);
            }
        }
    }
    UNROLLED (r, rows)
        UNROLLED (v, FIXED_WIDTH)
            sums[r * FIXED_WIDTH + v] =
                fused(to_floats((words)dots[r][v]), columns->units[v] * units[r],
                      sums[r * FIXED_WIDTH + v]);
}

static void multiply_fixed(const uint8_t *weights, const struct fixed_rows *x, int64_t begin,
                           int64_t end) {
    floats sums[MOST_FIXED_ROWS * FIXED_WIDTH];
    struct fixed_columns columns;
    for (int64_t column = begin; column < end; column += FIXED_WIDTH * LANES) {
        const uint8_t *first = weights + (column / PANEL * PANEL * x->depth + column % PANEL) * 2;
        memset(sums, 0, x->rows * FIXED_WIDTH * sizeof(floats));
        for (int64_t k = 0; k < x->depth; k += SEGMENT) {
            const int size = MIN(SEGMENT, x->depth - k);
            round_columns(first + k * PANEL * sizeof(half), size, &columns);
            const int64_t at = k / SEGMENT * x->segment_rows;
            int row = 0;
            for (; row + FIXED_ROWS <= x->rows; row += FIXED_ROWS)
                add_fixed_tile(FIXED_ROWS, &columns, x, at + row, size, sums + row * FIXED_WIDTH);
            for (; row < x->rows; row++)
                add_fixed_tile(1, &columns, x, at + row, size, sums + row * FIXED_WIDTH);
        }
        for (int row = 0; row < x->rows; row++)
            UNROLLED (v, FIXED_WIDTH)
                if (column + v * LANES < end)
                    store_some(x->out + row * x->out_row + column + v * LANES,
                               sums[row * FIXED_WIDTH + v], end - column - v * LANES);
    }
}
