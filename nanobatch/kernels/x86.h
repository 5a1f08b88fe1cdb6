// What vectors.h needs of a CPU, for AVX2 and AVX-512. neon.h has the same functions.

#pragma once
#include <immintrin.h>

#if defined(__AVX512BW__)
enum { LANES = 16, REGISTERS = 32 };
#define V(name) _mm512_##name
typedef __m512i bits;
typedef __m256i halves;
#else
enum { LANES = 8, REGISTERS = 16 };
#define V(name) _mm256_##name
typedef __m256i bits;
typedef __m128i halves;
#endif
enum { ROWS_PER_POINTER = 3 };  // an address may add an index register, times 1 or 2

typedef float vec __attribute__((vector_size(4 * LANES)));
typedef int32_t ivec __attribute__((vector_size(4 * LANES)));

INLINE vec all(float x) { return V(set1_ps)(x); }
INLINE ivec all_ints(int32_t x) { return (ivec)V(set1_epi32)(x); }
INLINE vec fused(vec a, vec b, vec c) { return V(fmadd_ps)(a, b, c); }  // a * b + c, rounded once
INLINE vec larger(vec a, vec b) { return V(max_ps)(a, b); }  // b, if either is NaN
INLINE vec smaller(vec a, vec b) { return V(min_ps)(a, b); }  // likewise
INLINE ivec rounded(vec x) { return (ivec)V(cvtps_epi32)(x); }  // ties to even
INLINE ivec lane_numbers(void) {
    ivec numbers;
    memcpy(&numbers, (int32_t[]){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15}, sizeof numbers);
    return numbers;
}

// To and from float16: one number, or LANES of them in memory.
INLINE uint16_t to_half(float x) { return _mm_extract_epi16(_mm_cvtps_ph(_mm_set_ss(x), 0), 0); }
INLINE float from_half(uint16_t half) { return _cvtsh_ss(half); }
INLINE vec widen(const void *p) {
    halves narrow;
    memcpy(&narrow, p, sizeof narrow);
    return V(cvtph_ps)(narrow);
}
INLINE void store_halves(void *p, vec v) {
    halves narrow = V(cvtps_ph)(v, 0);
    memcpy(p, &narrow, sizeof narrow);
}

// load_first, store_first: only the first n < LANES floats.    swapped: lane i gets lane i ^ distance.
// store_bytes, store_shorts: each lane in 8 or in 16 bits.     byte_table: 16 bytes, as `look_up` wants them.
#if defined(__AVX512BW__)
INLINE vec load_first(const float *p, int32_t n) { return _mm512_maskz_loadu_ps((1 << n) - 1, p); }
INLINE void store_first(float *p, vec v, int32_t n) { _mm512_mask_storeu_ps(p, (1 << n) - 1, v); }
INLINE vec swapped(vec v, int32_t distance) { return _mm512_permutexvar_ps((bits)(lane_numbers() ^ distance), v); }
INLINE void store_bytes(int8_t *p, ivec v) { _mm_storeu_si128((__m128i *)p, _mm512_cvtsepi32_epi8((bits)v)); }
INLINE void store_shorts(int16_t *p, ivec v) { _mm256_storeu_si256((__m256i *)p, _mm512_cvtsepi32_epi16((bits)v)); }
INLINE ivec byte_table(const void *p) { return (ivec)_mm512_broadcast_i32x4(_mm_loadu_si128(p)); }
#else
INLINE vec load_first(const float *p, int32_t n) { return _mm256_maskload_ps(p, (bits)(lane_numbers() < n)); }
INLINE void store_first(float *p, vec v, int32_t n) { _mm256_maskstore_ps(p, (bits)(lane_numbers() < n), v); }
INLINE vec swapped(vec v, int32_t distance) {
    if (distance == 1) return _mm256_permute_ps(v, 0xb1);
    if (distance == 2) return _mm256_permute_ps(v, 0x4e);
    return _mm256_permute2f128_ps(v, v, 1);
}
INLINE __m128i shorts(ivec v) {
    return _mm_packs_epi32(_mm256_castsi256_si128((bits)v), _mm256_extracti128_si256((bits)v, 1));
}
INLINE void store_bytes(int8_t *p, ivec v) { _mm_storel_epi64((__m128i *)p, _mm_packs_epi16(shorts(v), shorts(v))); }
INLINE void store_shorts(int16_t *p, ivec v) { _mm_storeu_si128((__m128i *)p, shorts(v)); }
INLINE ivec byte_table(const void *p) { return (ivec)_mm256_broadcastsi128_si256(_mm_loadu_si128(p)); }
#endif

// For each byte of `codes`, that byte of the table.
INLINE ivec look_up(ivec table, ivec codes) { return (ivec)V(shuffle_epi8)((bits)table, (bits)codes); }

// ------------------------------------------------------------------------------------------ the tiles' inner steps
// Left to themselves, compilers reorder these and copy sums about, until they run out of registers. Hence the asm.

// sum + w * x
INLINE vec add_product(vec sum, vec w, float x) {
    __asm__ volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(w), "v"(all(x)));
    return sum;
}

typedef int32_t Four;  // bytes: four int8s or two int16s

// Two vectors of weights, as `dot_pairs` wants them.
INLINE void load_pairs(ivec w[2], const void *p) {
    const float *first = p;
    w[0] = (ivec)V(loadu_ps)(first), w[1] = (ivec)V(loadu_ps)(first + LANES);
}

// dot_pairs: for two vectors, to each lane's sum add the products of its two int16s of w with the two of x.
// dot_bytes: to each lane's sum, add the products of its four bytes of w, from 0 to 127, with the four of x.
// dot_small: the same for the small weights of int4, over at most SMALL_RUN inputs. `small_total` then gives the sums.
#if defined(__AVX512BW__) ? defined(__AVX512VNNI__) : defined(__AVXVNNI__)
enum { SMALL_RUN = 32 };
#if defined(__AVX512BW__)
#define VNNI(name, sum, w) __asm__(name " %2, %1, %0" : "+v"(sum) : "v"(w), "v"(all_ints(x)))
#else
#define VNNI(name, sum, w) __asm__("%{vex%} " name " %2, %1, %0" : "+x"(sum) : "x"(w), "x"(all_ints(x)))
#endif
INLINE void dot_pairs(ivec sum[2], const ivec w[2], Four x) {
    VNNI("vpdpwssd", sum[0], w[0]);
    VNNI("vpdpwssd", sum[1], w[1]);
}
INLINE ivec dot_bytes(ivec sum, ivec w, Four x) {
    VNNI("vpdpbusd", sum, w);
    return sum;
}
INLINE ivec dot_small(ivec sum, ivec w, Four x) { return dot_bytes(sum, w, x); }
INLINE ivec small_total(ivec sum) { return sum; }
#else
INLINE void dot_pairs(ivec sum[2], const ivec w[2], Four x) {
    ivec first, second = all_ints(x);  // the products. On Zen 3 it is faster to make both before adding either
    __asm__ volatile("vpmaddwd %4, %3, %2\n\tvpmaddwd %5, %3, %3\n\tvpaddd %2, %0, %0\n\tvpaddd %3, %1, %1"
                     : "+v"(sum[0]), "+v"(sum[1]), "=&v"(first), "+&v"(second)
                     : "v"(w[0]), "v"(w[1]));
}

// Without VNNI, products of bytes are added in pairs into 16 bits, which is why an int8 weight has only 7. A second
// multiplication widens them. int4 can put that off: its levels are within +-32, and 8 * 32 * 127 still fits 16 bits.
enum { SMALL_RUN = 16 };
INLINE ivec small_total(ivec sum) { return (ivec)V(madd_epi16)((bits)sum, V(set1_epi16)(1)); }
INLINE ivec dot_bytes(ivec sum, ivec w, Four x) {
    sum += small_total((ivec)V(maddubs_epi16)((bits)w, (bits)all_ints(x)));
    __asm__ volatile("" : "+v"(sum));
    return sum;
}
INLINE ivec dot_small(ivec sum, ivec w, Four x) {
    sum = (ivec)V(add_epi16)((bits)sum, V(maddubs_epi16)((bits)w, (bits)all_ints(x)));
    __asm__ volatile("" : "+v"(sum));
    return sum;
}
#endif
