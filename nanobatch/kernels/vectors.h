// A `vec` is LANES floats, on which + - * / work lane by lane. Only x86.h and neon.h know the CPU.
//
// Every CPU gives the same bits, by three rules:
//   - A multiply and an add are fused only where the source says `fused`. build.py forbids the compiler to add any.
//   - A sum across lanes goes through `Sum`, which has 16 lanes on every CPU.
//   - No exp or log comes from the C library, as each library rounds them in its own way.

#pragma once
#include <math.h>
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#if defined(__clang__)
#define UNROLLED _Pragma("clang loop unroll(full)")  // given a count, it would unroll before the constants are known
#pragma clang diagnostic ignored "-Wpass-failed"  // which it also says of a loop that it has already removed
#else
#define UNROLLED _Pragma("GCC unroll 16")
#endif

#if defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
#include "x86.h"
#elif defined(__aarch64__)
#include "neon.h"
#else
#error "this CPU has neither AVX2 nor 64-bit ARM's NEON"
#endif

INLINE vec as_floats(ivec x) { return __builtin_convertvector(x, vec); }
INLINE vec magnitude(vec x) { return (vec)((ivec)x & INT32_MAX); }
INLINE vec where(ivec mask, vec a, vec b) { return (vec)((mask & (ivec)a) | (~mask & (ivec)b)); }
INLINE ivec lanes_below(int64_t n) { return lane_numbers() < all_ints(n < LANES ? n : LANES); }

INLINE ivec load_bits(const void *p) {
    ivec v;
    memcpy(&v, p, sizeof v);
    return v;
}
INLINE Four load_four(const int8_t *p) {
    Four four;
    memcpy(&four, p, sizeof four);
    return four;
}
INLINE void store_bits(void *p, ivec v) { memcpy(p, &v, sizeof v); }

// Of a row that has n floats left. Lanes past its end read as 0, and are not written.
INLINE vec load(const float *p, int64_t n) { return n >= LANES ? (vec)load_bits(p) : load_first(p, n > 0 ? n : 0); }
INLINE void store(float *p, vec v, int64_t n) {
    if (n >= LANES) store_bits(p, (ivec)v);
    else store_first(p, v, n > 0 ? n : 0);
}

INLINE float largest(vec v) {
    UNROLLED for (int32_t distance = 1; distance < LANES; distance *= 2) v = larger(v, swapped(v, distance));
    return v[0];
}

// Sixteen running sums: number i of a row is added to sum i % 16, which is in vector i % 16 / LANES.
enum { SUM_LANES = 16, SUM_VECTORS = SUM_LANES / LANES };
typedef struct { vec part[SUM_VECTORS]; } Sum;

// For the vectors of a row from `from`, a multiple of 16, to `to`: each starts at i, and is added to part[v].
// The last few may lie past the end.
#define EACH_PART(i, v, from, to)                                  \
    for (int64_t start = (from); start < (to); start += SUM_LANES) \
        UNROLLED for (int64_t v = 0, i = start; v < SUM_VECTORS; v++, i += LANES)

// Add sums that are 8 apart, then 4, 2 and 1.
INLINE float total(Sum sum) {
    UNROLLED for (int32_t n = SUM_VECTORS / 2; n > 0; n /= 2)
        for (int32_t v = 0; v < n; v++) sum.part[v] += sum.part[v + n];
    vec last = sum.part[0];
    UNROLLED for (int32_t distance = LANES / 2; distance > 0; distance /= 2) last += swapped(last, distance);
    return last[0];
}

// The Hadamard rotation of 32 numbers, times sqrt(32). Pairs (a, b) that are 1, 2, 4, 8 and then 16 apart become
// (a + b, a - b): first within a vector, then between vectors.
INLINE void hadamard(vec part[32 / LANES]) {
    UNROLLED for (int32_t distance = 1; distance < LANES; distance *= 2) {
        vec signs = where((lane_numbers() & distance) == 0, all(1), all(-1));
        UNROLLED for (int32_t v = 0; v < 32 / LANES; v++) part[v] = fused(part[v], signs, swapped(part[v], distance));
    }
    UNROLLED for (int32_t distance = 1; distance < 32 / LANES; distance *= 2)
        UNROLLED for (int32_t v = 0; v < 32 / LANES; v++) {
            if (v & distance) continue;
            vec a = part[v], b = part[v + distance];
            part[v] = a + b;
            part[v + distance] = a - b;
        }
}

// e^x = 2^n e^r, with a Taylor series for the small r. Exactly 0 far below, so that a masked key adds nothing.
INLINE vec exponential(vec x) {
    static const float taylor[] = {1.f / 5040, 1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1, 1};
    ivec tiny = x < -64.f;
    x = smaller(all(80), x);
    // Adding 1.5 * 2^23 rounds x / ln 2 to a whole number n, and leaves it in the float's low bits.
    vec shifted = fused(x, all(1.44269504f), all(0x1.8p23f));
    vec n = shifted - 0x1.8p23f;
    vec r = fused(n, all(2.12194440e-4f), fused(n, all(-0.693359375f), x));  // x - n ln 2, with ln 2 in two parts
    vec series = all(taylor[0]);
    UNROLLED for (int32_t i = 1; i < 8; i++) series = fused(series, r, all(taylor[i]));
    vec power = (vec)(((ivec)shifted << 23) + (ivec)all(1));  // 2^n
    return (vec)((ivec)(series * power) & ~tiny);
}
