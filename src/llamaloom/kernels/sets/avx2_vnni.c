// AVX-VNNI: Intel's desktop and laptop cores since Alder Lake.
#define KERNELS avx2_vnni_kernels
#define VNNI 1
#include "avx2.h"

#include "../loops/all.h"
