// Linear layers: what bindings.py hands over, and what linear.c, tiles.c and amx.c offer the other files.

#pragma once
#include "threads.h"
#include "vectors.h"

#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define PARTS(n, size) (((n) + (size) - 1) / (size))

enum { PANEL = 32, PAGE = 32, GROUP = 32 };  // outputs in a panel; positions in a page; inputs rotated together
enum { FLOAT32, FLOAT16, INT16, INT8, INT4, UNPACKED };  // the last is int4 with a byte for each weight: see tiles.c
enum { NO_NORM, RMS_NORM, LAYER_NORM };
enum { NO_ACTIVATION, RELU, SILU, GELU, GELU_TANH };

typedef struct {
    int32_t kind, inputs, outputs;
    int64_t panel_bytes;
    const char *panels;  // tiles.c has their layouts
    const float *scales, *bias;  // (outputs,)
    const float *spread, *mean;  // (inputs,), for INT8 and INT4: see quantize.py
    const char *levels;  // what int4's sixteen codes stand for
} Linear;

typedef struct {
    int32_t kind;
    float eps;
    const float *weight, *bias;
} Norm;

typedef struct {  // buffers for what passes between the stages
    int32_t threads;
    float *inputs;  // (N, stride), of the next linear layer
    int8_t *codes;  // the same in 8 or 16 bits...
    int32_t *offsets;  // ...with what the sums start from, (N, stride / SMALL_RUN)
    float *steps;  // ...what to multiply them by, (N, stride / GROUP): one for a row, or for each INT16_GROUP of it
    float *common;  // ...and (N,) what to add
    float *qkv, *mixed, *hidden;  // (N, ...)
} Work;

typedef struct {  // y = x @ w
    int32_t kind, rows, K, add_to_y;
    const void *x;  // (rows, K), floats or codes
    const char *w;  // (K, PANEL)
    float *y;  // (rows, PANEL). For INT8 it holds int32s
    int64_t x_stride, w_stride, y_stride;  // in elements
    const char *ahead;  // as many bytes as w has, which will be needed next and are prefetched meanwhile
    const int32_t *offsets;  // for INT4, as Work has them...
    const char *levels;  // ...and as Linear has them
    const float *steps;  // for INT16, as Work has them
    int64_t twin;  // if not 0, there are two rows, and the second has weights of its own, this many bytes further on
} Product;

enum { HALF_GROUP = GROUP / 2 };
enum { ROWS = REGISTERS * 3 / 8 };  // the most in a tile: at two vectors each, its sums take 3/4 of the registers

// INT16 sums a group of inputs in 32 bits. Its inputs and its weights are each scaled to a Euclidean length of at most
// INT16_LENGTH, and rounding adds at most 16, even to a head of 1,024. So by Cauchy and Schwarz, the sum is
// within 46316^2 < 2^31.
enum { INT16_GROUP = 256, INT16_LENGTH = 46300 };
enum { AMX_ROWS = 16, AMX_INPUTS = 64 };  // what AMX multiplies at once

// What a code of 1 stands for, given a group's largest magnitude and its sum of squares. NaN if that is not finite.
INLINE float int16_step(float peak, float squares) {
    float for_length = sqrtf(squares + 1e-30f) / INT16_LENGTH;  // 1e-30 outweighs any squares that were rounded to 0
    return MAX(peak / INT16_MAX, for_length) + (squares - squares);
}

// One group's codes, filled up with zeros to a multiple of 16. Returns their step.
INLINE float to_int16(const float *x, int64_t n, int16_t *codes) {
    Sum squares = {0};
    vec peak = all(0);
    EACH_PART(i, v, 0, n) {
        vec value = load(x + i, n - i);
        squares.part[v] = fused(value, value, squares.part[v]);
        peak = larger(magnitude(value), peak);
    }
    float step = int16_step(largest(peak), total(squares)), stretch = 1 / step;
    EACH_PART(i, v, 0, n) store_shorts(codes + i, rounded(load(x + i, n - i) * stretch));
    return step;
}

// The groups' sums are added up in floats, in order.
INLINE void add_group(float *y, ivec sum, float step, int32_t add_to_y) {
    store(y, fused(as_floats(sum), all(step), add_to_y ? load(y, LANES) : all(0)), LANES);
}

// Integer panels are filled up with zeros to this many inputs.
INLINE int64_t padded_inputs(int32_t kind, int64_t K) {
    int64_t unit = kind == INT16 ? AMX_INPUTS : kind >= INT8 ? GROUP : 1;
    return PARTS(K, unit) * unit;
}

// Of one input, once it is prepared.
INLINE int64_t input_bytes(int32_t kind) { return kind >= INT8 ? 1 : kind == INT16 ? 2 : 4; }

// Of the first K inputs of a panel.
INLINE int64_t bytes_of(int32_t kind, int64_t K) {
    if (kind == INT4) return K / GROUP * PANEL * (2 + HALF_GROUP);
    return K * PANEL * (kind == INT8 ? 1 : kind == FLOAT32 ? 4 : 2);
}

INLINE vec activated(int32_t kind, vec x) {
    if (kind == RELU) return larger(all(0), x);
    if (kind == SILU) return x / (1 + exponential(-x));
    if (kind == GELU_TANH) return x / (1 + exponential(x * fused(x * x, all(-0.07135481627f), all(-1.595769122f))));
    // The normal distribution's tail, by formula 7.1.26 of Abramowitz and Stegun: right to about 1e-7.
    vec t = 1 / fused(magnitude(x), all(0.2316419f), all(1));
    vec series = 0.127414796f + t * (-0.142248368f + t * (0.7107068705f + t * (-0.7265760135f + t * 0.5307027145f)));
    vec tail = t * series * exponential(-0.5f * x * x);
    return x * where(x < 0, tail, 1 - tail);
}

#pragma GCC visibility push(hidden)  // or a `multiply` in some other library of the process could be called instead

// tiles.c
void multiply_panel(const Product *product);

// amx.c
int32_t runs_on_amx(int32_t kind, int32_t N);
void split_for_amx(int16_t *codes, int64_t K);
void start_amx(void);
void multiply_panel_on_amx(const Product *product);
void stop_amx(void);

// linear.c
void normalise(const Norm *norm, const float *x, int32_t n, float *y);
void prepare(const Linear *linear, const float *x, int32_t N, const Norm *norm, const Work *work, const Thread *me);
void prepare_activated(const Linear *linear, int32_t activation, int32_t gated, const float *x, int32_t N,
                       const Work *work, const Thread *me);
void multiply(const Linear *linear, int32_t N, float *y, int32_t residual, const Linear *next, const Work *work,
              const Thread *me);

#pragma GCC visibility pop
