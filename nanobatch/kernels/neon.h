// What vectors.h needs of a CPU, for 64-bit ARM. x86.h has the same functions, and says what each does.

#pragma once
#include <arm_neon.h>

enum { LANES = 4, REGISTERS = 32, ROWS_PER_POINTER = 1 };

typedef float vec __attribute__((vector_size(4 * LANES)));
typedef int32_t ivec __attribute__((vector_size(4 * LANES)));

INLINE vec all(float x) { return vdupq_n_f32(x); }
INLINE ivec all_ints(int32_t x) { return vdupq_n_s32(x); }
INLINE vec fused(vec a, vec b, vec c) { return vfmaq_f32(c, a, b); }
INLINE vec larger(vec a, vec b) { return vbslq_f32(vcgtq_f32(a, b), a, b); }  // vmaxq treats NaN otherwise than x86
INLINE vec smaller(vec a, vec b) { return vbslq_f32(vcltq_f32(a, b), a, b); }
INLINE ivec rounded(vec x) { return vcvtnq_s32_f32(x); }
INLINE ivec lane_numbers(void) { return (ivec){0, 1, 2, 3}; }

INLINE uint16_t to_half(float x) { return vreinterpret_u16_f16(vcvt_f16_f32(all(x)))[0]; }
INLINE float from_half(uint16_t half) { return vcvt_f32_f16(vreinterpret_f16_u16(vdup_n_u16(half)))[0]; }
INLINE vec widen(const void *p) { return vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(p))); }
INLINE void store_halves(void *p, vec v) { vst1_u8(p, vreinterpret_u8_f16(vcvt_f16_f32(v))); }

INLINE vec load_first(const float *p, int32_t n) { return (vec){n > 0 ? p[0] : 0, n > 1 ? p[1] : 0, n > 2 ? p[2] : 0}; }
INLINE void store_first(float *p, vec v, int32_t n) {
    if (n > 0) p[0] = v[0];
    if (n > 1) p[1] = v[1];
    if (n > 2) p[2] = v[2];
}
INLINE vec swapped(vec v, int32_t distance) { return distance == 1 ? vrev64q_f32(v) : vextq_f32(v, v, 2); }
INLINE void store_bytes(int8_t *p, ivec v) {
    int8x8_t bytes = vqmovn_s16(vcombine_s16(vqmovn_s32(v), vdup_n_s16(0)));
    memcpy(p, &bytes, LANES);
}
INLINE void store_shorts(int16_t *p, ivec v) { vst1_s16(p, vqmovn_s32(v)); }
INLINE ivec byte_table(const void *p) { return (ivec)vld1q_u8(p); }
INLINE ivec look_up(ivec table, ivec codes) { return (ivec)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)codes); }

// ------------------------------------------------------------------------------------------ the tiles' inner steps
// All multiply by one lane of a register. Given intrinsics, compilers first copy x to all lanes, which takes as long
// as a multiplication, and load so far ahead that the sums no longer fit the registers.

INLINE vec add_product(vec sum, vec w, float x) {
    __asm__ volatile("fmla %0.4s, %1.4s, %2.s[0]" : "+w"(sum) : "w"(w), "w"(x));
    return sum;
}

typedef float Four;  // bytes, in a type that is loaded straight into a vector register

// w[0] gets the first input's weights for all eight outputs, and w[1] the second's.
INLINE void load_pairs(ivec w[2], const void *p) {
    int16x8x2_t both = vld2q_s16(p);
    w[0] = (ivec)both.val[0], w[1] = (ivec)both.val[1];
}

INLINE void dot_pairs(ivec sum[2], const ivec w[2], Four x) {
#if defined(__clang__)  // smlal takes x from the first 16 registers, and clang puts only whole vectors there on request
    vec pair = __builtin_shufflevector(all(x), all(x), 0, -1, -1, -1);
#else
    Four pair = x;
#endif
    __asm__ volatile("smlal %0.4s, %2.4h, %4.h[0]\n\tsmlal2 %1.4s, %2.8h, %4.h[0]\n\t"
                     "smlal %0.4s, %3.4h, %4.h[1]\n\tsmlal2 %1.4s, %3.8h, %4.h[1]"
                     : "+&w"(sum[0]), "+&w"(sum[1])
                     : "w"(w[0]), "w"(w[1]), "x"(pair));
}

// sdot takes both sides as signed, and w's bytes are below 128.
INLINE ivec dot_bytes(ivec sum, ivec w, Four x) {
#if defined(__ARM_FEATURE_DOTPROD)
    __asm__ volatile("sdot %0.4s, %1.16b, %2.4b[0]" : "+w"(sum) : "w"(w), "w"(x));
#else  // sixteen products in 16 bits, added in pairs, and those in pairs again
    int8x16_t weights = (int8x16_t)w, codes = (int8x16_t)all(x);
    int16x8_t low = vmull_s8(vget_low_s8(weights), vget_low_s8(codes)), high = vmull_high_s8(weights, codes);
    sum = vpadalq_s16(sum, vpaddq_s16(low, high));
    __asm__ volatile("" : "+w"(sum));
#endif
    return sum;
}

enum { SMALL_RUN = 32 };
INLINE ivec dot_small(ivec sum, ivec w, Four x) { return dot_bytes(sum, w, x); }
INLINE ivec small_total(ivec sum) { return sum; }
