// Interleaves the blocks of a file's rows, LANES rows at a time. formats.h has the layout.
#pragma once

// Lane j of out[i] is word i of row j.
INLINE void load_transposed(const uint8_t *plain, size_t row_bytes, words out[4]) {
    words rows[4], pairs[4];
    UNROLLED (i, 4)
        rows[i] = load_quads(plain + i * row_bytes, 4 * row_bytes);
    UNROLLED (i, 4)
        pairs[i] = interleaved(rows[i / 2], rows[i / 2 + 2], i % 2);
    UNROLLED (i, 4)
        out[i] = interleaved(pairs[i / 2], pairs[i / 2 + 2], i % 2);
}

// Copies one number of that type from each row. It is stored as a vector, since a processor
// stalls on a load that spans several recent stores.
#define GATHER(type, to, from, row_bytes)                                                          \
    do {                                                                                           \
        type one;                                                                                  \
        type each __attribute__((vector_size(LANES * sizeof(type)))) = {0};                        \
        UNROLLED (row, LANES) {                                                                    \
            memcpy(&one, (from) + row * (row_bytes), sizeof one);                                  \
            each[row] = one;                                                                       \
        }                                                                                          \
        memcpy(to, &each, sizeof each);                                                            \
    } while (0)

// Asks for one of so many `parts` of the bytes that LANES blocks take.
INLINE void prefetch_part(enum format format, const uint8_t *ahead, int part, int parts) {
    const int lines = divide_up(LANES * block_bytes(format), 64), first = lines * part / parts;
    UNROLLED (line, lines * (part + 1) / parts - first)
        __builtin_prefetch(ahead + 64 * (first + line), 0, 2);
}

// Packs one block of LANES rows into the columns of `block` from `column` on. Meanwhile it asks
// for as many bytes from `ahead`, unless that is NULL.
INLINE void pack_columns(enum format format, uint8_t *block, size_t column, const uint8_t *plain,
                         size_t row_bytes, const uint8_t *ahead) {
    const struct layout of = LAYOUTS[format];
    const int fours = divide_up(of.words.count, 4);
    if (ahead && !fours)
        prefetch_part(format, ahead, 0, 1);
    for (int i = 0; i < of.halves.count; i++)
        GATHER(half, block + 2 * (i * PANEL + column), plain + of.halves.at + 2 * i, row_bytes);
    if (of.bytes.count)
        GATHER(uint8_t, block + bytes_start(format) * PANEL + column, plain + of.bytes.at,
               row_bytes);
    // They are counted from the end, so the words that make no whole four are the first.
    UNROLLED (four, fours) {
        const int end = of.words.count - 4 * four, first = MAX(end - 4, 0);
        if (ahead)
            prefetch_part(format, ahead, four, fours);
        words found[4];
        load_transposed(plain + of.words.at + 4 * first, row_bytes, found);
        if (has_fifth_bits(format) && first == 0)
            found[0] = spread_bits(found[0]);
        UNROLLED (i, end - first)
            store((float *)(block + words_start(format) * PANEL) + (first + i) * PANEL + column,
                  (floats)(found[i] ^ sign_flips(format)));
    }
}

INLINE void pack(enum format format, uint8_t *panel, const uint8_t *plain, size_t row_bytes,
                 int rows) {
    const size_t bytes = block_bytes(format), stride = rows < PANEL ? bytes : row_bytes;
    uint8_t padded[PANEL * MOST_BLOCK_BYTES];
    if (rows < PANEL)
        memset(padded, 0, PANEL * bytes);
    for (size_t at = 0; at < row_bytes; at += bytes) {
        for (int row = 0; rows < PANEL && row < rows; row++)
            memcpy(padded + row * bytes, plain + row * row_bytes + at, bytes);
        const uint8_t *from = rows < PANEL ? padded : plain + at;
        ROLLED for (size_t column = 0; column < PANEL; column += LANES) {
            // The next panel, which is asked for in the order of its bytes.
            const uint8_t *ahead = plain + PANEL * (row_bytes + at) + column * bytes;
            pack_columns(format, panel + at * PANEL, column, from + column * stride, stride, ahead);
        }
    }
}
