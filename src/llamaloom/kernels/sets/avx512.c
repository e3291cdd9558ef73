// AVX-512 without VNNI: Skylake servers.
#define KERNELS avx512_kernels
#define VNNI 0
#include "avx512.h"

#include "../loops/all.h"
