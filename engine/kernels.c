// model.py's Block in C, for x86 CPUs. build.py compiles this file at first use, and kernels.py calls it.
//
// Read `run_block`, near the end, beside Block.forward. It has three kinds of stage, with a barrier after each:
//
//     prepare    a norm or an activation, on the way into a linear layer
//     multiply   the linear layer, its bias and the residual
//     attend     attention, straight from the pages of the KV cache
//
// One tile does all the multiplying. Weights lie in panels of (K, 32), and a tile keeps the sums of a few rows times
// one panel in registers. A page of keys is such a panel, and so is a page of values.
//
// Every sum runs in one fixed order, whatever shares its tile or its thread. So a token's result is the same to the bit
// in any batch. That is why all fused multiply-adds are spelled out, and the compiler is told to add none of its own.

#include <immintrin.h>
#include <math.h>
#include <stdint.h>
#include <string.h>

#include "threads.h"

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 12")
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define PARTS(n, size) (((n) + (size) - 1) / (size))

// ---------------------------------------------------------------------------------------------------------- vectors
// A `vec` is LANES floats, on which + - * / work lane by lane. This section is all that depends on the CPU.

#if defined(__AVX512BW__)
enum { LANES = 16, ROWS = 12 };  // a tile's sums take 24 of the 32 registers
#define V(name) _mm512_##name
typedef __m512i bits;
typedef __m256i halves;
#define LOAD_FIRST(p, n) _mm512_maskz_loadu_ps((1 << (n)) - 1, p)
#define STORE_FIRST(p, v, n) _mm512_mask_storeu_ps(p, (1 << (n)) - 1, v)
#define EVERY_128_BITS(v) _mm512_broadcast_i32x4(v)
#elif defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
enum { LANES = 8, ROWS = 6 };  // 12 of the 16
#define V(name) _mm256_##name
typedef __m256i bits;
typedef __m128i halves;
#define LOAD_FIRST(p, n) _mm256_maskload_ps(p, (bits)(lane_numbers() < (int)(n)))
#define STORE_FIRST(p, v, n) _mm256_maskstore_ps(p, (bits)(lane_numbers() < (int)(n)), v)
#define EVERY_128_BITS(v) _mm256_broadcastsi128_si256(v)
#else
#error "these kernels need AVX2 or AVX-512"
#endif

typedef float vec __attribute__((vector_size(4 * LANES)));
typedef int32_t ivec __attribute__((vector_size(4 * LANES)));
typedef int8_t narrow __attribute__((vector_size(LANES)));

INLINE vec all(float x) { return V(set1_ps)(x); }
INLINE vec fused(vec a, vec b, vec c) { return V(fmadd_ps)(a, b, c); }  // a * b + c
INLINE vec larger(vec a, vec b) { return V(max_ps)(a, b); }  // b, if either is NaN
INLINE vec magnitude(vec x) { return (vec)((ivec)x & INT32_MAX); }
INLINE vec where(ivec mask, vec a, vec b) { return (vec)((mask & (ivec)a) | (~mask & (ivec)b)); }
INLINE ivec load_bits(const void *p) { ivec v; memcpy(&v, p, sizeof v); return v; }
INLINE vec widen(const void *p) { halves h; memcpy(&h, p, sizeof h); return V(cvtph_ps)(h); }  // from float16
INLINE ivec lane_numbers(void) { return load_bits((int32_t[]){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15}); }

// Of a row that has n floats left. Lanes past its end read as 0, and are not written.
INLINE vec load(const float *p, long n) { return n >= LANES ? V(loadu_ps)(p) : LOAD_FIRST(p, MAX(n, 0)); }
INLINE void store(float *p, vec v, long n) { n >= LANES ? V(storeu_ps)(p, v) : STORE_FIRST(p, v, MAX(n, 0)); }

INLINE vec swapped(vec v, int distance) {  // lane i gets lane i ^ distance
    bits from = (bits)(lane_numbers() ^ distance);
#if defined(__AVX512BW__)
    return _mm512_permutexvar_ps(from, v);
#else
    return _mm256_permutevar8x32_ps(v, from);
#endif
}

// To each lane's sum, add the products of four unsigned bytes of w with four signed bytes of x.
INLINE ivec dot_bytes(ivec sum, ivec w, ivec x) {
#if defined(__AVX512VNNI__)
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(w), "v"(x));  // the intrinsic makes GCC copy every sum
#elif defined(__AVXVNNI__) && !defined(__AVX512BW__)
    __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(w), "x"(x));
#else  // pairs are added in 16 bits, which is why a quantised weight has only 7
    sum += (ivec)V(madd_epi16)(V(maddubs_epi16)((bits)w, (bits)x), V(set1_epi16)(1));
    __asm__("" : "+v"(sum));  // or GCC reorders the additions, and runs out of registers
#endif
    return sum;
}

INLINE float total(vec v) {
    UNROLLED for (int distance = 1; distance < LANES; distance *= 2) v += swapped(v, distance);
    return v[0];
}

INLINE float largest(vec v) {
    UNROLLED for (int distance = 1; distance < LANES; distance *= 2) v = larger(v, swapped(v, distance));
    return v[0];
}

// e^x = 2^n e^r, with a Taylor series for the small r. Exactly 0 far below, so that a masked key adds nothing.
INLINE vec exponential(vec x) {
    ivec tiny = x < -64.f;
    x = V(min_ps)(all(80), larger(all(-64), x));
    ivec whole = (ivec)V(cvtps_epi32)(x * 1.44269504f);
    vec n = V(cvtepi32_ps)((bits)whole), r = fused(n, all(2.12194440e-4f), fused(n, all(-0.693359375f), x));
    vec series = all(1.f / 5040);
    UNROLLED for (int i = 6, factorial = 720; i >= 0; factorial /= MAX(i, 1), i--)
        series = fused(series, r, all(1.f / factorial));
    return (vec)((ivec)(series * (vec)((whole + 127) << 23)) & ~tiny);
}

// ------------------------------------------------------------------------------------ what kernels.py hands over

enum { PANEL = 32, PAGE = 32, GROUP = 32 };  // outputs in a panel; positions in a page; inputs rotated together
enum { FLOAT32, FLOAT16, INT8, INT4 };
enum { NO_NORM, RMS_NORM, LAYER_NORM };
enum { NO_ACTIVATION, RELU, SILU, GELU, GELU_TANH };

typedef struct {
    int kind, inputs, outputs;
    long panel_bytes;
    const char *panels;
    const float *scales, *bias;  // (outputs,)
    const float *spread, *mean;  // (inputs,), if quantised: see quantize.py
    const char *levels;  // what int4's sixteen codes stand for
} Linear;

typedef struct {
    int kind;
    float eps;
    const float *weight, *bias;
} Norm;

typedef struct {
    Norm attention_norm, q_norm, k_norm, post_attention_norm, mlp_norm, post_mlp_norm;
    Linear qkv, out, up, down;
    int layer, window, activation, gated, parallel;
    float q_scale;
    int n_turned;  // RoPE: how many channels of a head turn...
    const float *cos, *sin;  // ...and (positions, n_turned) by how much
} Block;

typedef struct {  // a flat run of N tokens, and the KV cache that they see
    int N, H, KV, D, half, n_pages, n_tables, n_kept, longest;
    char **layers;  // each (pages, KV, 2, PAGE * D), in float16 if `half`: values (PAGE, D), then keys (D, PAGE)
    int *tables;  // the page tables of all rows, end to end
    int *positions, *table_at;  // (N,): each token's place in its text, and where its row's table starts
    int *keep;  // the tokens that get logits
} Step;

typedef struct {  // room for what passes between the stages
    int threads;
    float *inputs;  // (N, stride), of the next linear layer
    int8_t *codes;  // the same, quantised...
    int32_t *offsets;  // ...with what each group's sums start from, (N, stride / GROUP)
    float *steps, *common;  // ...and (N,) what to multiply the sums by, and to add
    float *qkv, *mixed, *hidden;  // (N, ...)
    float *scores;  // (threads, ROWS, longest)
    const Thread *me;
} Work;

// ------------------------------------------------------------------------------------------------------------ tiles

typedef struct {
    const void *x;  // (rows, K), floats or codes
    const char *w;  // (K, PANEL)
    float *y;  // (rows, PANEL)
    long x_stride, w_stride, y_stride;  // in elements
    int K, add_to_y;
    const char *ahead;  // memory that will be needed soon, to be fetched meanwhile...
    long pace;  // ...at this many bytes for every 64 of w
    const int32_t *offsets;
    const char *levels;
} Tile;

// In what follows, `rows`, `width` and `kind` are constants by the time the code is inlined, so that loops unroll and
// `sum` lives in registers. A tile is `width` vectors wide, from `column` on.
#define EACH_ROW UNROLLED for (int r = 0; r < rows; r++)
#define EACH_VECTOR UNROLLED for (int v = 0; v < width; v++)
INLINE ivec four_codes(const int8_t *p) { int32_t four; memcpy(&four, p, 4); return (ivec)V(set1_epi32)(four); }

// Fetching takes the core's time too, as does moving a pointer. So a tile does both once for a run of several inputs.
INLINE const char *fetch(const char *ahead, long bytes) {
    for (long line = 0; line < bytes; line += 64) __builtin_prefetch(ahead + line, 0, 2);
    return ahead + bytes;
}

// A pointer for every third row of x. Left to itself, GCC keeps an offset for each row, and runs out of registers.
typedef struct { const char *at[4]; long stride; } Rows;
INLINE Rows rows_of(const char *x, long step) { return (Rows){{x, x + 3 * step, x + 6 * step, x + 9 * step}, step}; }
INLINE const void *row(Rows x, int r) { return x.at[r / 3] + r % 3 * x.stride; }
INLINE Rows onwards(Rows x, int rows, int bytes) {
    UNROLLED for (int i = 0; 3 * i < rows; i++) __asm__("" : "=r"(x.at[i]) : "0"(x.at[i] + bytes));
    return x;
}

INLINE const char *float_tile(int rows, int width, int kind, int column, Tile t) {
    enum { RUN = 8 };
    Rows x = rows_of(t.x, t.x_stride * sizeof(float));
    long size = kind == FLOAT16 ? 2 : 4;
    vec sum[ROWS][4], w[4];
    EACH_ROW EACH_VECTOR sum[r][v] = t.add_to_y ? load(t.y + r * t.y_stride + column + v * LANES, LANES) : all(0);
    for (const char *at = t.w + column * size; t.K > 0; t.K -= RUN, x = onwards(x, rows, 4 * RUN)) {
        t.ahead = fetch(t.ahead, RUN * PANEL * size / 64 * t.pace);
        UNROLLED for (int k = 0; k < RUN; k++, at += t.w_stride * size) {
            if (k == t.K) break;
            EACH_VECTOR w[v] = kind == FLOAT16 ? widen(at + v * LANES * size) : (vec)load_bits(at + v * LANES * size);
            EACH_ROW EACH_VECTOR sum[r][v] = fused(all(((const float *)row(x, r))[k]), w[v], sum[r][v]);
        }
    }
    EACH_ROW EACH_VECTOR store(t.y + r * t.y_stride + column + v * LANES, sum[r][v], LANES);
    return t.ahead;
}

// The panel is (K / 4, PANEL, 4) bytes, each a weight plus 64. The offsets take the 64 out again.
INLINE const char *int8_tile(int rows, int width, int column, Tile t) {
    Rows x = rows_of(t.x, t.x_stride);
    ivec sum[ROWS][4], w[4];
    EACH_ROW EACH_VECTOR sum[r][v] = (ivec)V(set1_epi32)(t.offsets[r * t.x_stride / GROUP]);
    for (const char *at = t.w + column * 4; t.K; t.K -= GROUP, x = onwards(x, rows, GROUP)) {
        t.ahead = fetch(t.ahead, GROUP * PANEL / 64 * t.pace);
        UNROLLED for (int k = 0; k < GROUP; k += 4, at += PANEL * 4) {
            EACH_VECTOR w[v] = load_bits(at + v * LANES * 4);
            EACH_ROW EACH_VECTOR sum[r][v] = dot_bytes(sum[r][v], w[v], four_codes((const int8_t *)row(x, r) + k));
        }
    }
    EACH_ROW EACH_VECTOR store(t.y + r * t.y_stride + column + v * LANES, V(cvtepi32_ps)((bits)sum[r][v]), LANES);
    return t.ahead;
}

// For each group the panel has PANEL float16 scales, then (4, PANEL, 4) bytes: inputs 0-15 in their low halves, and
// 16-31 in their high ones. A code picks one of sixteen levels, which are weights as int8_tile has them.
INLINE const char *int4_tile(int rows, int width, int column, Tile t) {
    Rows x = rows_of(t.x, t.x_stride);
    bits levels = EVERY_128_BITS(_mm_loadu_si128((const __m128i *)t.levels));
    vec scaled[ROWS][4];
    EACH_ROW EACH_VECTOR scaled[r][v] = all(0);
    for (const char *at = t.w; t.K; t.K -= GROUP, at += PANEL * (2 + GROUP / 2), t.offsets++) {
        ivec sum[ROWS][4], w[4];
        t.ahead = fetch(t.ahead, PANEL * (2 + GROUP / 2) / 64 * t.pace);
        EACH_ROW EACH_VECTOR sum[r][v] = (ivec)V(set1_epi32)(t.offsets[r * (t.x_stride / GROUP)]);
        UNROLLED for (int k = 0; k < GROUP; k += 4, x = onwards(x, rows, 4)) {
            EACH_VECTOR {
                ivec pairs = load_bits(at + PANEL * (2 + k % 16) + (column + v * LANES) * 4);
                w[v] = (ivec)V(shuffle_epi8)(levels, (bits)((k < 16 ? pairs : pairs >> 4) & 0x0f0f0f0f));
            }
            EACH_ROW EACH_VECTOR sum[r][v] = dot_bytes(sum[r][v], w[v], four_codes(row(x, r)));
        }
        EACH_ROW EACH_VECTOR
            scaled[r][v] = fused(V(cvtepi32_ps)((bits)sum[r][v]), widen(at + (column + v * LANES) * 2), scaled[r][v]);
    }
    EACH_ROW EACH_VECTOR store(t.y + r * t.y_stride + column + v * LANES, scaled[r][v], LANES);
    return t.ahead;
}

INLINE void tile_of(int rows, int kind, Tile t) {
    int width = rows <= 2 ? PANEL / LANES : 2;  // AVX2 has registers for a whole panel only if the rows are few
    t.pace = PARTS(t.pace * width * LANES, PANEL);
    for (int column = 0; column < PANEL; column += width * LANES)
        if (kind == FLOAT32) t.ahead = float_tile(rows, width, FLOAT32, column, t);
        else if (kind == FLOAT16) t.ahead = float_tile(rows, width, FLOAT16, column, t);
        else if (kind == INT8) t.ahead = int8_tile(rows, width, column, t);
        else t.ahead = int4_tile(rows, width, column, t);
}

// y = x @ w, for at most ROWS rows.
static void tile(int rows, int kind, const Tile *t) {
#define CASE(n) if (n <= ROWS && rows == n) tile_of(MIN(n, ROWS), kind, *t);
    CASE(1) CASE(2) CASE(3) CASE(4) CASE(5) CASE(6) CASE(7) CASE(8) CASE(9) CASE(10) CASE(11) CASE(12)
}

// ---------------------------------------------------------------------------------------------------- linear layers

// From one row of inputs to the next. The extra group keeps rows of 2^n inputs out of each other's way in the cache.
INLINE long stride_of(const Linear *linear) { return (PARTS(linear->inputs, GROUP) + 1) * GROUP; }

static void normalise(const Norm *norm, const float *x, int n, float *y) {
    if (norm->kind == NO_NORM) {
        memmove(y, x, n * sizeof *x);
        return;
    }
    vec sum = all(0), squares = all(0);
    for (int i = 0; i < n && norm->kind == LAYER_NORM; i += LANES) sum += load(x + i, n - i);
    float mean = total(sum) / n;
    for (int i = 0; i < n; i += LANES) {
        vec centred = where(lane_numbers() < n - i, load(x + i, n - i) - mean, all(0));
        squares = fused(centred, centred, squares);
    }
    float scale = 1 / sqrtf(total(squares) / n + norm->eps);
    for (int i = 0; i < n; i += LANES) {
        vec unit = (load(x + i, n - i) - mean) * scale;
        store(y + i, fused(unit, load(norm->weight + i, n - i), load(norm->bias + i, n - i)), n - i);
    }
}

INLINE vec activated(int kind, vec x) {
    if (kind == RELU) return larger(all(0), x);
    if (kind == SILU) return x / (1 + exponential(-x));
    if (kind == GELU_TANH) return x / (1 + exponential(x * fused(x * x, all(-0.07135481627f), all(-1.595769122f))));
    // The normal distribution's tail, by formula 7.1.26 of Abramowitz and Stegun: right to about 1e-7.
    vec t = 1 / fused(magnitude(x), all(0.2316419f), all(1));
    vec series = 0.127414796f + t * (-0.142248368f + t * (0.7107068705f + t * (-0.7265760135f + t * 0.5307027145f)));
    vec tail = t * series * exponential(-0.5f * x * x);
    return x * where(x < 0, tail, 1 - tail);
}

// Row n's inputs x as 8-bit codes: scaled, rotated and rounded as by QuantizedLinear.forward. x is overwritten.
static void quantise(const Linear *linear, float *x, long n, Work *work) {
    enum { VECS = GROUP / LANES };
    int K = linear->inputs, groups = PARTS(K, GROUP);
    vec common = all(0), peak = all(1e-20f);
    for (int g = 0; g < groups; g++) {
        vec part[VECS];
        UNROLLED for (int v = 0; v < VECS; v++) {
            int i = g * GROUP + v * LANES;
            vec value = load(x + i, K - i);
            common = fused(value, load(linear->mean + i, K - i), common);
            part[v] = value * load(linear->spread + i, K - i);
            // The Hadamard rotation turns pairs (a, b) into (a + b, a - b): first within a vector, then between them.
            UNROLLED for (int d = 1; d < LANES; d *= 2)
                part[v] = fused(part[v], where((lane_numbers() & d) == 0, all(1), all(-1)), swapped(part[v], d));
        }
        UNROLLED for (int d = 1; d < VECS; d *= 2)
            UNROLLED for (int v = 0; v < VECS; v++)
                if (!(v & d)) {
                    vec a = part[v], b = part[v + d];
                    part[v] = a + b, part[v + d] = a - b;
                }
        UNROLLED for (int v = 0; v < VECS; v++) {
            peak = larger(magnitude(part[v]), peak);
            store(x + g * GROUP + v * LANES, part[v], LANES);
        }
    }
    float step = largest(peak) / 127;
    work->steps[n] = step / sqrtf(GROUP), work->common[n] = total(common);
    int32_t *offsets = work->offsets + n * stride_of(linear) / GROUP;
    vec sum = all(0);  // of whole numbers, so exact
    for (int g = 0; g < groups; g++) {
        UNROLLED for (int i = g * GROUP; i < (g + 1) * GROUP; i += LANES) {
            ivec whole = (ivec)V(cvtps_epi32)(load(x + i, LANES) * (1 / step));
            narrow codes = __builtin_convertvector(whole, narrow);
            memcpy(work->codes + n * stride_of(linear) + i, &codes, LANES);
            sum += V(cvtepi32_ps)((bits)whole);
        }
        if (linear->kind == INT4) offsets[g] = _mm_cvtt_ss2si(_mm_set_ss(-64 * total(sum))), sum = all(0);
    }
    if (linear->kind == INT8) offsets[0] = _mm_cvtt_ss2si(_mm_set_ss(-64 * total(sum)));
}

// A linear layer's inputs: norm(x), or else activation(x), times x's second half if it is gated.
static void prepare(const Linear *linear, const float *x, int N, const Norm *norm, int activation, int gated,
                    Work *work) {
    long K = linear->inputs, quantised = linear->kind >= INT8;
    Range mine = my_part(work->me, N);
    for (long n = mine.from; n < mine.to; n++) {
        const float *row = x + n * K * (1 + gated);
        float *inputs = work->inputs + (quantised ? mine.from : n) * stride_of(linear);
        if (!activation) normalise(norm, row, K, inputs);
        for (long i = 0; i < K && activation; i += LANES) {
            vec value = activated(activation, load(row + i, K - i));
            store(inputs + i, gated ? value * load(row + K + i, K - i) : value, K - i);
        }
        if (quantised) quantise(linear, inputs, n, work);
    }
    barrier(work->me);
}

INLINE Range my_panels(const Linear *linear, Work *work) { return my_part(work->me, PARTS(linear->outputs, PANEL)); }

// y (N, outputs) = linear(the prepared inputs), added to y if `residual`. `next` is the layer that comes after.
static void multiply(const Linear *linear, int N, float *y, int residual, const Linear *next, Work *work) {
    long quantised = linear->kind >= INT8, stride = stride_of(linear), outputs = linear->outputs;
    _Alignas(64) float sums[ROWS][PANEL];
    Tile t = {.y = sums[0], .x_stride = stride, .w_stride = PANEL, .y_stride = PANEL, .levels = linear->levels};
    t.K = quantised ? PARTS(linear->inputs, GROUP) * GROUP : linear->inputs;
    // A band of rows stays in the core's own cache while the panels stream past it.
    long tiles = PARTS(N, ROWS), bands = PARTS(tiles, MAX(4, 400000 / (ROWS * t.K * (quantised ? 1 : 4))));
    Range panels = my_panels(linear, work);
    for (long band = 0; band < bands; band++)
        for (long p = panels.from; p < panels.to; p++) {
            Range these = part_of(tiles, band, bands);
            // Memory is slow. So the tiles of this panel fetch the next one, each its share.
            const Linear *coming = band + 1 < bands || p + 1 < panels.to ? linear : next;
            t.w = linear->panels + p * linear->panel_bytes;
            t.ahead = coming->panels + (p + 1 < panels.to ? p + 1 : my_panels(coming, work).from) * coming->panel_bytes;
            t.pace = PARTS(64, these.to - these.from);
            for (long i = these.from; i < these.to; i++, t.ahead += linear->panel_bytes * t.pace / 64) {
                Range rows = part_of(N, i, tiles);
                t.x = quantised ? (void *)(work->codes + rows.from * stride) : work->inputs + rows.from * stride;
                t.offsets = work->offsets + rows.from * stride / GROUP;
                tile(rows.to - rows.from, linear->kind, &t);
                for (long column = p * PANEL; column < MIN((p + 1) * PANEL, outputs); column += LANES) {
                    long left = outputs - column;
                    vec scale = load(linear->scales + column, left), bias = load(linear->bias + column, left);
                    for (long n = rows.from; n < rows.to; n++) {
                        vec sum = load(sums[n - rows.from] + column % PANEL, LANES);
                        if (quantised) sum = fused(sum * work->steps[n], scale, bias + work->common[n]);
                        else sum = fused(sum, scale, bias);
                        float *out = y + n * outputs + column;
                        store(out, residual ? load(out, left) + sum : sum, left);
                    }
                }
            }
        }
    barrier(work->me);
}

// x += norm(linear(the prepared inputs)). Only some families have such a norm.
static void add_to_stream(const Linear *linear, const Norm *norm, int N, float *x, const Linear *next, Work *work) {
    multiply(linear, N, norm->kind ? work->mixed : x, !norm->kind, next, work);
    if (!norm->kind) return;
    Range mine = my_part(work->me, N);
    for (long n = mine.from, C = linear->outputs; n < mine.to; n++) {
        normalise(norm, work->mixed + n * C, C, work->mixed + n * C);
        for (long i = n * C; i < (n + 1) * C; i++) x[i] += work->mixed[i];
    }
    barrier(work->me);
}

// -------------------------------------------------------------------------------------------------------- attention

INLINE long sheet_bytes(const Step *s) { return (long)PAGE * s->D * (s->half ? 2 : 4); }

// The values of KV head g on the p-th page of token n's row. Its keys are the sheet after.
INLINE char *sheets_of(const Step *s, int layer, int g, int n, int p) {
    return s->layers[layer] + ((long)s->tables[s->table_at[n] + p] * s->KV + g) * 2 * sheet_bytes(s);
}

// RoPE, as `rotate` in model.py. The sines come with their signs.
static void rotate(float *head, int n, const float *cos, const float *sin) {
    for (int i = 0, j = n / 2; j < n; i += LANES, j += LANES) {
        vec a = load(head + i, n - j), b = load(head + j, n - j);
        store(head + i, fused(b, load(sin + i, n - j), a * load(cos + i, n - j)), n - j);
        store(head + j, fused(a, load(sin + j, n - j), b * load(cos + j, n - j)), n - j);
    }
}

// qkv (N, H + 2 KV, D): finish the queries and keys, and write the keys and values into their pages.
static void remember(const Block *b, const Step *s, float *qkv, int N, Work *work) {
    long H = s->H, KV = s->KV, D = s->D;
    Range mine = my_part(work->me, N);
    for (long n = mine.from; n < mine.to; n++) {
        float *heads = qkv + n * (H + 2 * KV) * D;
        long angles = (long)s->positions[n] * b->n_turned;
        for (long h = 0; h < H + KV; h++) {
            const Norm *norm = h < H ? &b->q_norm : &b->k_norm;
            if (norm->kind) normalise(norm, heads + h * D, D, heads + h * D);
            if (b->n_turned) rotate(heads + h * D, b->n_turned, b->cos + angles, b->sin + angles);
        }
        for (long g = 0, slot = s->positions[n] % PAGE; g < KV; g++) {
            float *sheets = (float *)sheets_of(s, b->layer, g, n, s->positions[n] / PAGE);
            uint16_t *narrowed = (uint16_t *)sheets;
            const float *k = heads + (H + g) * D, *v = k + KV * D;
            for (long d = 0; d < D; d++) {
                long key = (D + d) * PAGE + slot, value = slot * D + d;
                if (s->half) narrowed[key] = _cvtss_sh(k[d], 0), narrowed[value] = _cvtss_sh(v[d], 0);
                else sheets[key] = k[d], sheets[value] = v[d];
            }
        }
    }
    barrier(work->me);
}

// Scores -> e^(score - the best), and 0 outside the positions from `first` to `last`. Returns their sum.
static float softmax(float *scores, int first, int last) {
    int from = first / PAGE * PAGE, to = (last / PAGE + 1) * PAGE;
    for (int j = from; j < first; j++) scores[j] = -INFINITY;
    for (int j = last + 1; j < to; j++) scores[j] = -INFINITY;
    vec best = all(-INFINITY), sum = all(0);
    for (int j = from; j < to; j += LANES) best = larger(load(scores + j, LANES), best);
    best = all(largest(best));
    for (int j = from; j < to; j += LANES) {
        vec weight = exponential(load(scores + j, LANES) - best);
        store(scores + j, weight, LANES);
        sum += weight;
    }
    return total(sum);
}

// Some queries of KV head g, which is shared by G query heads. Query i is head i % G of token i / G.
static void attend_tile(const Block *b, const Step *s, const float *qkv, int g, long first_query, int rows,
                        float *mixed, Work *work) {
    long D = s->D, G = s->H / s->KV, size = s->half ? 2 : 4, wide = PARTS(D, PANEL) * PANEL;
    int token[ROWS], first[ROWS], last[ROWS], first_page = INT32_MAX, last_page = 0;
    float q[ROWS][D], y[ROWS][wide], sums[ROWS], scale = b->q_scale / sqrtf(D);
    float *scores = work->scores + (long)work->me->shares.from * ROWS * s->longest;
    for (int r = 0; r < rows; r++) {
        token[r] = (first_query + r) / G, last[r] = s->positions[token[r]];
        first[r] = b->window ? MAX(0, last[r] - b->window + 1) : 0;
        first_page = MIN(first_page, first[r] / PAGE), last_page = MAX(last_page, last[r] / PAGE);
        const float *query = qkv + (token[r] * (s->H + 2L * s->KV) + g * G + (first_query + r) % G) * D;
        for (long d = 0; d < D; d += LANES) store(q[r] + d, load(query + d, D - d) * scale, D - d);
    }
    memset(y, 0, rows * sizeof y[0]);

    // Two passes over the pages: scores = q @ keys, and after the softmax y = scores @ values.
    for (int values = 0; values < 2; values++) {
        for (int p = first_page; p <= last_page; p++) {
            const char *page[ROWS];
            for (int r = 0; r < rows; r++)
                page[r] = first[r] / PAGE <= p && p <= last[r] / PAGE ? sheets_of(s, b->layer, g, token[r], p) : NULL;
            for (int r = 0, end; r < rows; r = end) {
                // Queries with the same page share a tile: a head's group, a prompt's tokens, rows behind one prefix.
                int slots = 0, is_last = p == last[r] / PAGE;
                for (end = r; end < rows && page[end] == page[r]; end++) slots = MAX(slots, last[end] + 1 - p * PAGE);
                if (!page[r]) continue;
                const char *next = sheets_of(s, b->layer, g, token[r], is_last ? first[r] / PAGE : p + 1);
                Tile t = {.ahead = next + !(values || is_last) * sheet_bytes(s), .pace = 64};
                float *weights = scores + (long)r * s->longest + p * PAGE;
                if (!values) {
                    t.x = q[r], t.x_stride = D, t.w = page[r] + sheet_bytes(s), t.w_stride = PAGE, t.K = D;
                    t.y = weights, t.y_stride = s->longest;
                    tile(end - r, s->half, &t);
                }
                // Unwritten slots are left out, as they may hold NaN. Channels past D are computed, and never read.
                for (long d = 0; d < D && values; d += PANEL, t.ahead += PAGE * PANEL * size) {
                    t.x = weights, t.x_stride = s->longest, t.w = page[r] + d * size, t.w_stride = D;
                    t.K = MIN(slots, PAGE), t.y = y[r] + d, t.y_stride = wide, t.add_to_y = 1;
                    tile(end - r, s->half, &t);
                }
            }
        }
        for (int r = 0; r < rows && !values; r++) sums[r] = softmax(scores + (long)r * s->longest, first[r], last[r]);
    }

    for (int r = 0; r < rows; r++) {
        float *out = mixed + ((long)token[r] * s->H + g * G + (first_query + r) % G) * D;
        for (long d = 0; d < D; d += LANES) store(out + d, load(y[r] + d, LANES) * (1 / sums[r]), D - d);
    }
}

// mixed (N, H, D) = what each query finds in the pages of its row.
static void attend(const Block *b, const Step *s, const float *qkv, int N, float *mixed, Work *work) {
    long G = s->H / s->KV, queries = N * G, rows = G > ROWS ? ROWS : ROWS / G * G;
    while (rows > G && s->KV * PARTS(queries, rows) < 2 * work->threads) rows -= G;  // enough tiles for all threads
    for (long item, tiles = PARTS(queries, rows); (item = next_item(work->me)) < s->KV * tiles;)
        attend_tile(b, s, qkv, item / tiles, item % tiles * rows, MIN(rows, queries - item % tiles * rows), mixed, work);
    barrier(work->me);
}

// -------------------------------------------------------------------------------------------------------- the block

// Past the last block's keys and values, only the tokens that get logits matter. Move them to the front.
static void drop_unkept(Step *s, float *x, long C, Work *work) {
    long heads = (s->H + 2L * s->KV) * s->D;
    for (long i = 0; i < s->n_kept && work->me->shares.from == 0; i++) {
        long n = s->keep[i];
        memmove(x + i * C, x + n * C, C * sizeof *x);
        memmove(work->qkv + i * heads, work->qkv + n * heads, heads * sizeof *x);
        s->positions[i] = s->positions[n], s->table_at[i] = s->table_at[n];
    }
    barrier(work->me);
}

// Block.forward, in place on the residual stream x (N, C). Every thread runs this, and takes its part of each stage.
static void run_block(const Block *b, Step *s, float *x, int is_last, const Linear *next, Work *work) {
    static const Norm no_norm = {.kind = NO_NORM};
    int N = s->N;
    prepare(&b->qkv, x, N, &b->attention_norm, NO_ACTIVATION, 0, work);
    multiply(&b->qkv, N, work->qkv, 0, b->parallel ? &b->up : &b->out, work);
    remember(b, s, work->qkv, N, work);
    if (is_last && s->n_kept < N) {
        drop_unkept(s, x, b->qkv.inputs, work);
        N = s->n_kept;
    }
    attend(b, s, work->qkv, N, work->mixed, work);

    if (b->parallel) {  // the MLP reads x before attention has added to it
        prepare(&b->up, x, N, &b->mlp_norm, NO_ACTIVATION, 0, work);
        multiply(&b->up, N, work->hidden, 0, &b->out, work);
    }
    prepare(&b->out, work->mixed, N, &no_norm, NO_ACTIVATION, 0, work);
    add_to_stream(&b->out, &b->post_attention_norm, N, x, b->parallel ? &b->down : &b->up, work);
    if (!b->parallel) {
        prepare(&b->up, x, N, &b->mlp_norm, NO_ACTIVATION, 0, work);
        multiply(&b->up, N, work->hidden, 0, &b->down, work);
    }
    prepare(&b->down, work->hidden, N, NULL, b->activation, b->gated, work);
    add_to_stream(&b->down, &b->post_mlp_norm, N, x, next, work);
}

// ------------------------------------------------------------------------------------------------ what Python calls

// Whether every index of the step is in range. Python asks before it makes one of the calls below.
int is_sound(const Step *s) {
    int N = s->N;
    for (int i = 0; i < s->n_tables; i++)
        if (s->tables[i] < 0 || s->tables[i] >= s->n_pages) return 0;
    for (int n = 0; n < N; n++) {
        if (s->positions[n] < 0 || (s->positions[n] / PAGE + 1L) * PAGE > s->longest) return 0;
        if (s->table_at[n] < 0 || (long)s->table_at[n] + s->positions[n] / PAGE >= s->n_tables) return 0;
    }
    for (int i = 0; i < s->n_kept; i++)
        if (s->keep[i] >= N || s->keep[i] <= (i ? s->keep[i - 1] : -1)) return 0;
    return 1;
}

typedef struct {
    const Block *blocks;
    const Norm *norm;
    const Linear *linear;
    Step *step;
    int count, end_the_model;
    float *x, *y;
    Work *work;
} Call;

static void blocks_job(const void *arguments, const Thread *me) {
    const Call *c = arguments;
    Work work = *c->work;
    work.me = me;
    for (int i = 0; i < c->count; i++)
        run_block(c->blocks + i, c->step, c->x, c->end_the_model && i == c->count - 1, &c->blocks[(i + 1) % c->count].qkv, &work);
}

static void linear_job(const void *arguments, const Thread *me) {
    const Call *c = arguments;
    Work work = *c->work;
    work.me = me;
    prepare(c->linear, c->x, c->count, c->norm, NO_ACTIVATION, 0, &work);
    multiply(c->linear, c->count, c->y, 0, c->linear, &work);
}

static void attention_job(const void *arguments, const Thread *me) {
    const Call *c = arguments;
    Work work = *c->work;
    work.me = me;
    remember(c->blocks, c->step, c->x, c->step->N, &work);
    attend(c->blocks, c->step, c->x, c->step->N, c->y, &work);
}

// If these blocks end the model, x comes back with only the kept tokens, at its front.
void run_blocks(const Block *blocks, int count, int end_the_model, Step *s, float *x, Work *work) {
    Call call = {.blocks = blocks, .count = count, .end_the_model = end_the_model, .step = s, .x = x, .work = work};
    in_parallel(blocks_job, &call, work->threads);
}

// y = linear(norm(x)): the head, or a quantised layer of a block that runs in Python.
void run_linear(const Norm *norm, const Linear *linear, int N, float *x, float *y, Work *work) {
    Call call = {.norm = norm, .linear = linear, .count = N, .x = x, .y = y, .work = work};
    in_parallel(linear_job, &call, work->threads);
}

// The `attend` of a block that runs in Python.
void run_attention(int layer, int window, Step *s, float *qkv, float *mixed, Work *work) {
    Block b = {.layer = layer, .window = window, .q_scale = 1};
    in_parallel(attention_job, &(Call){.blocks = &b, .step = s, .x = qkv, .y = mixed, .work = work}, work->threads);
}
