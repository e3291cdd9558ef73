// A panel of F16 or BF16 weights times a chunk of rows, in single precision.
//
// A tile of sums stays in registers for the whole depth. Every sum is made in the order of the
// depth, so the tile's shape changes no result.
#pragma once

enum { TILE_ROWS = REGISTERS == 16 ? 6 : 12, PANEL_VECTORS = PANEL / LANES };

// `ahead` is where to prefetch, counted from the weights being read.
INLINE void multiply_tile(enum format format, int rows, const half *panel, const float *const *in,
                          int64_t depth, int64_t ahead, float *out) {
    // Few rows need the whole panel's width to keep enough sums in flight.
    const int vectors = rows <= 2 ? PANEL_VECTORS : 2;
    ROLLED for (int c = 0; c < PANEL; c += vectors * LANES) {
        floats sums[TILE_ROWS][PANEL_VECTORS];
        UNROLLED (r, rows)
            UNROLLED (v, vectors)
                sums[r][v] = all(0);
        const half *weights = panel + c;
        ROLLED for (int64_t k = 0; k < depth; k++, weights += PANEL) {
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
            UNROLLED (v, vectors)
                store(out + r * PANEL + c + v * LANES, sums[r][v]);
    }
}

INLINE void multiply_floats(enum format format, const uint8_t *panel, const struct chunk *chunk,
                            float *sums) {
    // Tiles are as equal as they can be, because a small one is slow.
    for (int first = 0, tiles = divide_up(chunk->rows, TILE_ROWS); tiles; tiles--) {
        const int rows = divide_up(chunk->rows - first, tiles);
        // The first tile is just ahead of its own reading, and the others fetch the next panel.
        const int64_t ahead = first ? chunk->depth * PANEL : PREFETCH_BYTES;
        UNROLLED (size, TILE_ROWS)
            if (rows == size + 1)
                multiply_tile(format, size + 1, (const half *)panel, chunk->in + first,
                              chunk->depth, ahead, sums + first * PANEL);
        first += rows;
    }
}
