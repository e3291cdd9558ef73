// Takes a row out of a panel again, which undoes loops/pack.h.
#include "plug.h"

static uint32_t gather_bits(uint32_t bits) {
    uint32_t out = 0;
    for (int bit = 0; bit < 32; bit++)
        out |= (bits >> (bit % 4 * 8 + bit / 4) & 1) << bit;
    return out;
}

// Copies a run of parts of `size` bytes out of their column of `packed`.
INLINE void move_run(enum format format, struct run run, int size, const uint8_t *packed,
                     int column, uint8_t *plain) {
    for (int i = 0; i < run.count; i++) {
        uint32_t part = 0;
        memcpy(&part, packed + size * (i * PANEL + column), size);
        if (size == 4)
            part = has_fifth_bits(format) && i == 0 ? gather_bits(part) : part ^ sign_flips(format);
        memcpy(plain + run.at + size * i, &part, size);
    }
}

void unpack_row(enum format format, uint8_t *plain, const uint8_t *panel, size_t row_bytes,
                int row) {
    const struct layout *of = LAYOUTS + format;
    for (size_t at = 0; at < row_bytes; at += block_bytes(format)) {
        const uint8_t *block = panel + at * PANEL;
        move_run(format, of->halves, 2, block, row, plain + at);
        move_run(format, of->words, 4, block + words_start(format) * PANEL, row, plain + at);
        move_run(format, of->bytes, 1, block + bytes_start(format) * PANEL, row, plain + at);
    }
}
