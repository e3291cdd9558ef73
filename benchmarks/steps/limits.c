// One core's inner loops for measuring a machine. Build it with -march=native.
#include <immintrin.h>
#include <stdint.h>

#ifdef __AVX512BW__
typedef __m512i vector;
#define OP(name) _mm512_##name
#else
typedef __m256i vector;
#define OP(name) _mm256_##name
#endif

#define KEEP(x) __asm__ volatile("" : "+v"(x))
#define CHAINS 12

// Returns the products of bytes summed. Without VNNI, each multiplication needs an addition.
int64_t multiply_bytes(int64_t rounds) {
    vector sums[CHAINS] = {0}, a = {1}, b = {2};
    for (int64_t round = 0; round < rounds; round++)
        _Pragma("GCC unroll 12") for (int i = 0; i < CHAINS; i++) {
            KEEP(a);
#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)
            sums[i] = OP(dpbusd_epi32)(sums[i], a, b);
#else
            sums[i] = OP(add_epi16)(sums[i], OP(maddubs_epi16)(a, b));
#endif
            KEEP(sums[i]);
        }
    return rounds * CHAINS * sizeof(vector);
}

// Reads `size` bytes as so many streams side by side, and returns `size`.
int64_t read_memory(const char *memory, int64_t size, int streams, int ahead) {
    vector seen = {0};
    const int64_t length = size / streams / 64 * 64;
    for (int64_t at = 0; at < length; at += 64)
        for (int stream = 0; stream < streams; stream++) {
            const char *line = memory + stream * length + at;
            if (ahead)
                __builtin_prefetch(line + ahead);
            seen |= *(const vector *)line;
        }
    KEEP(seen);
    return size;
}
