// Reads the mask of a block of rows, once for all layers, into lists of cells.
//
// A cell that enough queries see is shared, and is read once for all of them. Any other is left to
// its rows. Sequences that generate together interleave their cells in the pool, so both lists are
// sorted by the first row that sees a cell, which brings each sequence's cells together.
#include "plug.h"

#define HIDDEN 0xFC00

static bool read_mask(uint64_t *restrict seers, const half *restrict mask, int64_t mask_row,
                      int rows, int cells) {
    half biases = 0;
    for (int c = 0; c < cells; c++)
        seers[c] = mask ? 0 : ~0ull >> (64 - rows);
    for (int row = 0; mask && row < rows; row++, mask += mask_row)
        for (int c = 0; c < cells; c++) {
            seers[c] |= (uint64_t)(mask[c] != HIDDEN) << row;
            biases |= mask[c] != HIDDEN ? mask[c] : 0;
        }
    return biases & 0x7fff;
}

// A shared cell costs every lane of the tiles that it touches, but a lane is 2.5 times as cheap.
static bool worth_sharing(uint64_t seers, const struct kernels *kernels, int rows, int group) {
    const int queries = rows * group, tile = kernels->query_tile;
    const int useful = __builtin_popcountll(seers) * group;
    int lanes = 0;
    for (int first = 0; first < queries; first += tile) {
        const int count = MIN(tile, queries - first);
        const int low = first / group, high = (first + count - 1) / group;
        if (seers >> low << (63 - (high - low)))
            lanes += round_up(count, kernels->lanes);
    }
    return 5 * useful > 2 * lanes && (useful > group || group >= 2 * kernels->lanes);
}

void plan_block(struct plan *plan, const struct kernels *kernels, const half *mask,
                int64_t mask_row, int rows, int cells, int group, uint64_t *seers) {
    plan->biased = read_mask(seers, mask, mask_row, rows, cells);
    plan->index = (int32_t *)(plan->seers + cells);
    uint8_t *keys = (uint8_t *)(seers + cells);
    // The verdicts on the last pattern that began with each row.
    uint64_t judged[BLOCK_ROWS] = {0};
    bool shared[BLOCK_ROWS];
    int place[2 * BLOCK_ROWS + 1] = {0};
    for (int c = 0; c < cells; c++) {
        if (!seers[c])
            continue;
        const int row = __builtin_ctzll(seers[c]);
        if (judged[row] != seers[c]) {
            judged[row] = seers[c];
            shared[row] = !plan->biased && worth_sharing(seers[c], kernels, rows, group);
        }
        keys[c] = shared[row] ? row : BLOCK_ROWS + row;
        place[keys[c] + 1]++;
    }
    for (int key = 1; key < COUNT(place); key++)
        place[key] += place[key - 1];
    plan->shared = place[BLOCK_ROWS];
    for (int c = 0; c < cells; c++)
        if (seers[c]) {
            plan->seers[place[keys[c]]] = seers[c];
            plan->index[place[keys[c]]++] = c;
        }

    memset(plan->own_from, 0, sizeof plan->own_from);
    memset(plan->own_to, 0, sizeof plan->own_to);
    for (int i = plan->shared; i < place[2 * BLOCK_ROWS]; i++)
        for (uint64_t left = plan->seers[i]; left; left &= left - 1) {
            const int row = __builtin_ctzll(left);
            if (!plan->own_to[row])
                plan->own_from[row] = i;
            plan->own_to[row] = i + 1;
        }
}
