// Interleaves the blocks of a panel's rows, and takes them apart again. formats.h has the layout.
#include "plug.h"

// The fifth bits of Q5_0 and Q5_1: bit 4 * step + byte goes to bit `step` of byte `byte`, where a
// step finds it.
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
    if ((format == Q5_0 || format == Q5_1) && index == 0)
        return packing ? spread_bits(word) : gather_bits(word);
    return format == Q8_0 ? word ^ 0x80808080 : word;
}

// Copies a run of parts of `size` bytes into their column of `packed`, or out of it.
INLINE void move_run(enum format format, struct run run, int size, uint8_t *packed, int column,
                     uint8_t *plain, bool packing) {
    _Pragma("GCC unroll 8") for (int i = 0; i < run.count; i++) {
        uint8_t *there = packed + size * (i * PANEL + column), *here = plain + run.at + size * i;
        uint32_t part = 0;
        memcpy(&part, packing ? here : there, size);
        part = size == 4 ? converted(format, i, part, packing) : part;
        memcpy(packing ? there : here, &part, size);
    }
}

INLINE void move_block(enum format format, uint8_t *packed, int column, uint8_t *plain,
                       bool packing) {
    const struct layout *of = LAYOUTS + format;
    move_run(format, of->words, 4, packed + words_start(format) * PANEL, column, plain, packing);
    move_run(format, of->halves, 2, packed, column, plain, packing);
    move_run(format, of->bytes, 1, packed + bytes_start(format) * PANEL, column, plain, packing);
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
    _Pragma("GCC unroll 32") for (enum format each = 0; each < FORMATS; each++) {
        if (each == format)
            pack_as(each, panel, plain, row_bytes, rows);
    }
}

void unpack_row(enum format format, uint8_t *plain, const uint8_t *panel, size_t row_bytes,
                int row) {
    for (size_t at = 0; at < row_bytes; at += block_bytes(format))
        move_block(format, (uint8_t *)panel + at * PANEL, row, plain + at, false);
}
