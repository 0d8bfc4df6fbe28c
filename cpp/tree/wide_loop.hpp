// A loop that passes over whole prompts is also built for AVX2, which the loader picks if it can.
#pragma once

#include <cstdint>  // This tells which C library there is.

#if defined(__x86_64__) && defined(__GLIBC__)
#define WIDE_LOOP __attribute__((target_clones("avx2", "default"), flatten))
#else
#define WIDE_LOOP
#endif
