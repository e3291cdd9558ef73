// A panel of F16 or BF16 weights times a chunk of rows, in single precision.
//
// A tile of sums stays in registers for the whole depth. Every sum is made in the order of the
// depth, so the tile's shape changes no result.
#pragma once

enum { TILE_ROWS = REGISTERS == 16 ? 6 : 10, PANEL_VECTORS = PANEL / LANES };

INLINE void multiply_tile(enum format format, int rows, const uint8_t *panel,
                          const struct chunk *chunk, int first, int64_t column, int columns) {
    // Few rows need the whole panel's width to keep enough sums in flight.
    const int vectors = rows <= 2 ? PANEL_VECTORS : 2;
    const float *const *in = chunk->in + first;
    const int64_t depth = chunk->depth;
    ROLLED for (int c = 0; c < columns; c += vectors * LANES) {
        floats sums[TILE_ROWS][PANEL_VECTORS];
        UNROLLED (r, rows)
            UNROLLED (v, vectors)
                sums[r][v] = all(0);
        const half *weights = (const half *)panel + c;
        // The first pass is ahead of its own reading, and the others fetch the next panel.
        const int64_t ahead = first || c ? depth * PANEL : PREFETCH_BYTES / (int)sizeof(half);
        _Pragma("GCC unroll 2") for (int64_t k = 0; k < depth; k++, weights += PANEL) {
            __builtin_prefetch(weights + ahead, 0, 2);
            floats w[PANEL_VECTORS];
            UNROLLED (v, vectors)
                w[v] = (format == F16 ? load_f16 : load_bf16)(weights + v * LANES);
            UNROLLED (r, rows) {
                const floats x = all(in[r][k]);
                UNROLLED (v, vectors)
                    sums[r][v] = fused(w[v], x, sums[r][v]);
            }
        }
        UNROLLED (r, rows)
            UNROLLED (v, vectors) {
                const int at = c + v * LANES;
                if (at < columns)
                    store_some(chunk->out[first + r] + column + at, sums[r][v], columns - at);
            }
    }
}

INLINE void multiply_floats(enum format format, const uint8_t *panel, const struct chunk *chunk,
                            int64_t column, int columns) {
    // Tiles are as equal as they can be, because a small one is slow.
    for (int first = 0, tiles = divide_up(chunk->rows, TILE_ROWS); tiles; tiles--) {
        const int rows = divide_up(chunk->rows - first, tiles);
        UNROLLED (size, TILE_ROWS)
            if (rows == size + 1)
                multiply_tile(format, size + 1, panel, chunk, first, column, columns);
        first += rows;
    }
}
