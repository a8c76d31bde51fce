// Chooses between the vector and the portable loops, once, when a module is loaded.
#pragma once

#include <cstdlib>
#include <cstring>

#define KERNEL_INLINE inline __attribute__((always_inline))

#ifdef __x86_64__
#include <cpuid.h>
#include <immintrin.h>
#define KERNEL_AVX2 __attribute__((target("avx2,f16c")))
#endif

namespace kernels {

static bool detect_avx2() {
    const char* portable = std::getenv("AIOTENSOR_PORTABLE");
    if (portable && std::strcmp(portable, "1") == 0) return false;
#ifdef __x86_64__
    // Older compilers do not know F16C by name.
    unsigned a, b, c, d;
    __builtin_cpu_init();
    return __builtin_cpu_supports("avx2") && __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
#else
    return false;
#endif
}

static const bool use_avx2 = detect_avx2();

// Streaming stores are not ordered by the release of a lock, as other stores are.
inline void finish_streaming() {
#ifdef __x86_64__
    _mm_sfence();
#endif
}

}  // namespace kernels
