// Interleaves the blocks of a panel's rows, and takes them apart again. kernels.h has the layout.
#include "plug.h"

// Q5_0's fifth bits: bit 4 * step + byte goes to bit `step` of byte `byte`, where a step finds it.
static uint32_t spread_bits(uint32_t bits) {
    uint32_t out = 0;
    for (int byte = 0; byte < 4; byte++) {
        uint32_t x = bits >> byte & 0x11111111;
        x = (x | x >> 3) & 0x03030303;
        x = (x | x >> 6) & 0x000f000f;
        out |= ((x | x >> 12) & 0xff) << 8 * byte;
    }
    return out;
}

static uint32_t gather_bits(uint32_t bits) {
    uint32_t out = 0;
    for (int bit = 0; bit < 32; bit++)
        out |= (bits >> (bit % 4 * 8 + bit / 4) & 1) << bit;
    return out;
}

INLINE uint32_t converted(enum format format, int index, uint32_t word, bool packing) {
    if (format == Q5_0 && index == 0)
        return packing ? spread_bits(word) : gather_bits(word);
    return format == Q8_0 ? word ^ 0x80808080 : word;
}

// Copies one row's block into its column of a packed block, or out of it.
INLINE void move_block(enum format format, uint8_t *packed, int column, uint8_t *plain,
                       bool packing) {
    const struct layout layout = LAYOUTS[format];
    _Pragma("GCC unroll 8") for (int i = 0; i < layout.words; i++) {
        uint8_t *there = packed + 4 * (i * PANEL + column), *here = plain + layout.words_at + 4 * i;
        uint32_t word;
        memcpy(&word, packing ? here : there, 4);
        word = converted(format, i, word, packing);
        memcpy(packing ? there : here, &word, 4);
    }
    _Pragma("GCC unroll 8") for (int i = 0; i < layout.halves; i++) {
        uint8_t *there = packed + 4 * layout.words * PANEL + 2 * (i * PANEL + column);
        uint8_t *here = plain + layout.halves_at + 2 * i;
        memcpy(packing ? there : here, packing ? here : there, 2);
    }
}

INLINE void pack_as(enum format format, uint8_t *panel, const uint8_t *plain, size_t row_bytes,
                    int rows) {
    for (size_t at = 0; at < row_bytes; at += block_bytes(format))
        for (int row = 0; row < rows; row++) {
            const uint8_t *block = plain + row * row_bytes + at;
            __builtin_prefetch(block + PANEL * row_bytes, 0, 2);
            move_block(format, panel + at * PANEL, row, (uint8_t *)block, true);
        }
}

void pack_panel(enum format format, uint8_t *panel, const uint8_t *plain, size_t row_bytes,
                int rows) {
    if (rows < PANEL)
        memset(panel, 0, PANEL * row_bytes);
    // This makes a copy of the loop for each format.
    _Pragma("GCC unroll 16") for (enum format each = 0; each < FORMATS; each++) {
        if (each == format)
            pack_as(each, panel, plain, row_bytes, rows);
    }
}

void unpack_row(enum format format, uint8_t *plain, const uint8_t *panel, size_t row_bytes,
                int row) {
    for (size_t at = 0; at < row_bytes; at += block_bytes(format))
        move_block(format, (uint8_t *)panel + at * PANEL, row, plain + at, false);
}
