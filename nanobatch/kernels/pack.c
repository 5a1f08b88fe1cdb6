// From a checkpoint's matrix to the panels that kernels.c reads. packed.py calls this, and describes the layouts.
//
// A thread takes a panel at a time. It widens the panel's 32 rows into a small buffer of floats, turned so that each
// lane of a vector is one row. All that follows works lane by lane, so every CPU writes the same bytes.

#include "linear.h"

enum { FROM_FLOAT32, FROM_FLOAT16, FROM_BFLOAT16 };
enum { TOP = 63, N_LEVELS = 16, N_TARGETS = 3 };  // as in quantize.py

typedef struct {
    int32_t dtype, kind, inputs, outputs, threads;
    int64_t step, panel_bytes;  // bytes from one weight of a row to the next, and from one panel to the next
    const char *const *rows;  // (outputs,): where each row starts, as they may come from several tensors
    float *buffers;  // (threads, inputs + AMX_INPUTS, PANEL), which has room for the padding
    char *panels;
    float *scales;  // (outputs,)
    const float *mean, *spread;  // (inputs,), for int8 and int4
    const float *levels, *targets;  // for int4
    _Atomic int32_t is_lossy;
} Packing;

typedef float Column[PANEL];  // one input's weights for all outputs of a panel

// ---------------------------------------------------------------------------------------------------------- reading

INLINE float weight_at(const char *at, int32_t dtype) {
    uint16_t half;
    float weight;
    memcpy(&half, at, 2);
    if (dtype == FROM_FLOAT16) return from_half(half);
    if (dtype == FROM_BFLOAT16) memcpy(&weight, &(uint32_t){(uint32_t)half << 16}, 4);
    else memcpy(&weight, at, 4);
    return weight;
}

// A group of inputs at a time, so that what is read and what is written both stay in the cache.
INLINE void transpose(const Packing *p, int32_t dtype, int64_t panel, Column *w) {
    for (int64_t first = 0, step = p->step; first < p->inputs; first += GROUP)
        for (int64_t r = 0, n = MIN(GROUP, p->inputs - first); r < PANEL; r++) {
            const char *at = p->rows[MIN(panel * PANEL + r, p->outputs - 1)] + first * step;  // the last row pads
            __builtin_prefetch(at + 4 * GROUP * step);
            _Pragma("GCC unroll 8") for (int64_t k = 0; k < n; k++) w[first + k][r] = weight_at(at + k * step, dtype);
        }
}

// One panel's weights (inputs, PANEL), in this thread's buffer.
static Column *read_panel(const Packing *p, int64_t panel, const Thread *me) {
    Column *w = (Column *)p->buffers + me->shares.from * (p->inputs + AMX_INPUTS);
    if (p->dtype == FROM_FLOAT16) transpose(p, FROM_FLOAT16, panel, w);
    else if (p->dtype == FROM_BFLOAT16) transpose(p, FROM_BFLOAT16, panel, w);
    else transpose(p, FROM_FLOAT32, panel, w);
    return w;
}

#define EACH_LANES for (int64_t r = 0; r < PANEL; r += LANES)

// Each row's largest magnitude; NaN if the row has a weight that is not finite.
static void find_peaks(Column *w, int64_t inputs, Column peaks) {
    vec peak[PANEL / LANES] = {0}, zero[PANEL / LANES] = {0};
    for (int64_t k = 0; k < inputs; k++)
        UNROLLED EACH_LANES {
            vec weight = load(w[k] + r, LANES);
            peak[r / LANES] = larger(magnitude(weight), peak[r / LANES]);
            zero[r / LANES] += weight - weight;
        }
    EACH_LANES store(peaks + r, peak[r / LANES] + zero[r / LANES], LANES);
}

static void keep_scales(const Packing *p, int64_t panel, Column scales) {
    memcpy(p->scales + panel * PANEL, scales, MIN(PANEL, p->outputs - panel * PANEL) * sizeof(float));
}

// ---------------------------------------------------------------------------------------------------- without loss

// A power of 2 changes no digit. It lifts each row to the top of float16's range, which then holds bfloat16 too.
static void find_powers(Column *w, int64_t inputs, Column scales) {
    find_peaks(w, inputs, scales);
    for (int r = 0; r < PANEL; r++) {
        int exponent = 15;
        if (isfinite(scales[r])) frexpf(scales[r], &exponent);
        scales[r] = ldexpf(1, MAX(exponent, -100) - 15);
    }
}

static void check_floats(const void *arguments, const Thread *me) {
    Packing *p = (Packing *)arguments;
    Range mine = my_part(me, PARTS(p->outputs, PANEL));
    for (int64_t panel = mine.from; panel < mine.to && !p->is_lossy; panel++) {
        Column *w = read_panel(p, panel, me), scales;
        find_powers(w, p->inputs, scales);
        vec worst = all(0);
        EACH_LANES {
            vec lift = 1 / load(scales + r, LANES);
            for (int64_t k = 0; k < p->inputs; k++) {
                uint16_t halves[LANES];
                vec lifted = load(w[k] + r, LANES) * lift;
                store_halves(halves, lifted);
                worst = larger(magnitude(widen(halves) - lifted), worst);
            }
        }
        if (largest(worst) > 0x1p-24f) p->is_lossy = 1;  // float16's smallest step
    }
}

static void write_floats(const Packing *p, int64_t panel, Column *w) {
    char *to = p->panels + panel * p->panel_bytes;
    Column scales, lifts;
    find_powers(w, p->inputs, scales);
    keep_scales(p, panel, scales);
    EACH_LANES store(lifts + r, 1 / load(scales + r, LANES), LANES);
    for (int64_t k = 0; k < p->inputs; k++)
        UNROLLED EACH_LANES {
            vec lifted = load(w[k] + r, LANES) * load(lifts + r, LANES);
            if (p->kind == FLOAT16) store_halves((uint16_t *)to + k * PANEL + r, lifted);
            else store((float *)to + k * PANEL + r, lifted, LANES);
        }
}

// ------------------------------------------------------------------------------------------------------------ int16

// A row's scale is the least power of 2 that is large enough for each group. That changes no digit, so all but the
// smallest weights of a bfloat16 row stay exact.
static void find_int16_scales(Column *w, int64_t K, Column scales) {
    Column peaks, most = {0};
    find_peaks(w, K, peaks);
    for (int64_t from = 0; from < K; from += INT16_GROUP) {
        vec squares[PANEL / LANES] = {0};
        for (int64_t k = from; k < MIN(from + INT16_GROUP, K); k++)
            UNROLLED EACH_LANES {
                vec weight = load(w[k] + r, LANES);
                squares[r / LANES] = fused(weight, weight, squares[r / LANES]);
            }
        EACH_LANES store(most + r, larger(squares[r / LANES], load(most + r, LANES)), LANES);
    }
    for (int r = 0, exponent; r < PANEL; r++) {
        float step = int16_step(peaks[r], most[r]);
        frexpf(step, &exponent);
        scales[r] = isfinite(step + peaks[r]) ? ldexpf(1, exponent) : NAN;
    }
}

static void write_int16(const Packing *p, int64_t panel, Column *w) {
    int64_t K = padded_inputs(INT16, p->inputs);
    Column scales, lifts;
    memset(w + p->inputs, 0, (K - p->inputs) * sizeof *w);
    find_int16_scales(w, K, scales);
    keep_scales(p, panel, scales);
    EACH_LANES store(lifts + r, 1 / load(scales + r, LANES), LANES);
    int32_t *pairs = (int32_t *)(p->panels + panel * p->panel_bytes);
    for (int64_t k = 0; k < K; k += 2, pairs += PANEL)
        UNROLLED EACH_LANES {
            vec lift = load(lifts + r, LANES);  // NaN gives codes of 0 on every CPU, and the row's scale stays NaN
            ivec first = rounded(load(w[k] + r, LANES) * lift), second = rounded(load(w[k + 1] + r, LANES) * lift);
            store_bits(pairs + r, (first & 0xffff) | second << 16);
        }
}

// ---------------------------------------------------------------------------------------------------- int8 and int4
// quantize.py explains the method, and has the same steps in PyTorch.

// w = ((w - mean) / spread) R, but for R's factor of 1 / sqrt(GROUP).
static void rotate_groups(const Packing *p, Column *w) {
    for (int64_t first = 0; first < p->inputs; first += GROUP)
        EACH_LANES {
            vec x[GROUP];
            for (int64_t i = 0, k = first; i < GROUP; i++, k++)
                x[i] = k < p->inputs ? (load(w[k] + r, LANES) - p->mean[k]) / p->spread[k] : all(0);
            UNROLLED for (int distance = 1; distance < GROUP; distance *= 2)
                _Pragma("GCC unroll 32") for (int i = 0; i < GROUP; i++)
                    if (!(i & distance)) {
                        vec a = x[i], b = x[i + distance];
                        x[i] = a + b, x[i + distance] = a - b;
                    }
            for (int64_t i = 0; i < GROUP; i++) store(w[first + i] + r, x[i], LANES);
        }
}

// x: a group's weights, within +-TOP. `to` is the place of these lanes in the group's (GROUP / 4, PANEL, 4) bytes.
INLINE void write_int8(const vec *x, char *to) {
    for (int k = 0; k < GROUP; k += 4) {
        ivec four = {0};
        UNROLLED for (int i = 0; i < 4; i++) four |= (rounded(x[k + i]) + 64) << 8 * i;
        store_bits(to + k * PANEL, four);
    }
}

// For each target: map the group's largest weight to it, round all to the nearest level, and fit the scale by least
// squares. The fit with the least error wins.
INLINE void write_int4(const Packing *p, const vec *x, uint16_t *scales_to, char *to) {
    vec extreme = all(1e-4f), midpoints[N_LEVELS];
    for (int k = 0; k < GROUP; k++) extreme = where(magnitude(x[k]) > magnitude(extreme), x[k], extreme);
    // One integer, 16 * level + code, counts both as a weight passes the midpoints between levels.
    ivec rises[N_LEVELS], lowest = all_ints(16 * p->levels[0]);
    for (int i = 1; i < N_LEVELS; i++) {
        midpoints[i] = all((p->levels[i - 1] + p->levels[i]) / 2);
        rises[i] = all_ints(16 * (p->levels[i] - p->levels[i - 1]) + 1);
    }

    vec best_gain = all(-1), best_scale = all(0);
    ivec best[GROUP / 8] = {0};
    for (int t = 0; t < N_TARGETS; t++) {
        vec stretch = p->targets[t] / extreme, products = all(0), squares = all(0);
        ivec words[GROUP / 8] = {0};
        for (int k = 0; k < GROUP; k++) {
            ivec both = lowest;
            UNROLLED for (int i = 1; i < N_LEVELS; i++) both += (x[k] * stretch > midpoints[i]) & rises[i];
            vec level = as_floats(both >> 4);
            products = fused(level, x[k], products);
            squares = fused(level, level, squares);
            words[k % 16 / 4] |= (both & 15) << (k % 4 * 8 + k / 16 * 4);
        }
        vec scale = products / squares, gain = scale * products;  // the squared error is sum(x^2) - gain
        ivec wins = gain > best_gain;
        best_gain = where(wins, gain, best_gain);
        best_scale = where(wins, scale, best_scale);
        for (int i = 0; i < GROUP / 8; i++) best[i] = (words[i] & wins) | (best[i] & ~wins);
    }
    store_halves(scales_to, best_scale);
    for (int i = 0; i < GROUP / 8; i++) store_bits(to + i * 4 * PANEL, best[i]);
}

static void write_quantised(const Packing *p, int64_t panel, Column *w) {
    int64_t groups = PARTS(p->inputs, GROUP);
    Column steps, scales;
    rotate_groups(p, w);
    find_peaks(w, groups * GROUP, steps);
    for (int r = 0; r < PANEL; r++) {
        steps[r] = (steps[r] < 1e-20f ? 1e-20f : steps[r]) / TOP;
        scales[r] = steps[r] / sqrtf(GROUP);
    }
    keep_scales(p, panel, scales);
    for (int64_t g = 0; g < groups; g++) {
        char *to = p->panels + panel * p->panel_bytes + g * (p->panel_bytes / groups);
        EACH_LANES {
            vec x[GROUP], stretch = 1 / load(steps + r, LANES);
            // `larger` turns NaN into a number that may be rounded. The row's scale stays NaN.
            for (int k = 0; k < GROUP; k++) x[k] = larger(load(w[g * GROUP + k] + r, LANES) * stretch, all(-TOP));
            if (p->kind == INT8) write_int8(x, to + 4 * r);
            else write_int4(p, x, (uint16_t *)to + r, to + 2 * PANEL + 4 * r);
        }
    }
}

// ------------------------------------------------------------------------------------------- what packed.py calls

static void write_panels(const void *arguments, const Thread *me) {
    const Packing *p = arguments;
    Range mine = my_part(me, PARTS(p->outputs, PANEL));
    for (int64_t panel = mine.from; panel < mine.to; panel++) {
        Column *w = read_panel(p, panel, me);
        if (p->kind >= INT8) write_quantised(p, panel, w);
        else if (p->kind == INT16) write_int16(p, panel, w);
        else write_floats(p, panel, w);
    }
}

int32_t fits_float16(Packing *p) {
    in_parallel(check_floats, p, p->threads);
    return !p->is_lossy;
}

void pack(const Packing *p) { in_parallel(write_panels, p, p->threads); }
