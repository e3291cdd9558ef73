// AVX-512 with VNNI: Intel's servers since Cascade Lake, and AMD since Zen 4.
#define KERNELS avx512_vnni_kernels
#define VNNI 1
#include "avx512.h"

#include "../loops/all.h"
