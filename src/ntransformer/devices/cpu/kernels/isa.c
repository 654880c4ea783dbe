// Which of the kernel builds this processor and its operating system can run.
#include "common.h"

#if defined(__x86_64__)
#include <cpuid.h>

EXPORT int nt_supports_avx2(void) {
    unsigned a, b, c, d;
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
           __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
}

EXPORT int nt_supports_avx_vnni(void) {
    enum { AVX_VNNI = 1 << 4 }; // which older compilers do not know by name
    unsigned a, b, c, d;
    return nt_supports_avx2() && __get_cpuid_count(7, 1, &a, &b, &c, &d) && (a & AVX_VNNI);
}

EXPORT int nt_supports_avx512(void) {
    return nt_supports_avx2() && __builtin_cpu_supports("avx512f") &&
           __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
           __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni");
}
#endif

EXPORT int nt_supports_plain(void) { return 1; }
