// The most products of bytes that the processor can sum, against which the benchmark holds a step.
#pragma once

static int64_t peak(int64_t rounds) {
    enum { CHAINS = 12 };
    words sums[CHAINS] = {0}, u = all_words(1), s = all_words(2);
    for (int64_t round = 0; round < rounds; round++)
        UNROLLED (i, CHAINS) {
            KEEP(u);
#if VNNI
            sums[i] = add_byte_products(sums[i], u, s);
#else
            sums[i] = (words)((shorts)sums[i] + byte_products(u, s));
#endif
            KEEP(sums[i]);
        }
    UNROLLED (i, CHAINS)
        __asm__ volatile("" : : "r"(sums[i][0]));
    return rounds * CHAINS * LANES * 4;
}
