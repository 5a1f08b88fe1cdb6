// A linear layer in two stages: prepare its inputs (a norm or an activation, then integer codes if its weights are
// integers), and multiply them by its panels.

#include "linear.h"

// From one row of inputs to the next. The extra group keeps rows of 2^n inputs out of each other's way in the cache.
INLINE int64_t stride_of(const Linear *linear) { return (PARTS(linear->inputs, GROUP) + 1) * GROUP; }

// ---------------------------------------------------------------------------------------------------------- prepare

void normalise(const Norm *norm, const float *x, int32_t n, float *y) {
    if (norm->kind == NO_NORM) {
        memmove(y, x, n * sizeof *x);
        return;
    }
    Sum sum = {0}, squares = {0};
    if (norm->kind == LAYER_NORM) EACH_PART(i, v, 0, n) sum.part[v] += load(x + i, n - i);
    float mean = total(sum) / n;
    EACH_PART(i, v, 0, n) {
        vec centred = load(x + i, n - i) - mean;
        if (n - i < LANES) centred = where(lanes_below(n - i), centred, all(0));
        squares.part[v] = fused(centred, centred, squares.part[v]);
    }
    float scale = 1 / sqrtf(total(squares) / n + norm->eps);
    for (int64_t i = 0; i < n; i += LANES) {
        vec unit = (load(x + i, n - i) - mean) * scale;
        store(y + i, fused(unit, load(norm->weight + i, n - i), load(norm->bias + i, n - i)), n - i);
    }
}

// Row n's inputs x as 16-bit codes, with a step for each group. The batch has N rows.
static void encode_int16(const Linear *linear, float *x, int64_t n, int32_t N, const Work *work) {
    int64_t K = padded_inputs(INT16, linear->inputs);
    int16_t *codes = (int16_t *)work->codes + n * stride_of(linear);
    float *steps = work->steps + n * stride_of(linear) / GROUP;
    for (int64_t i = linear->inputs; i < K; i++) x[i] = 0;
    for (int64_t from = 0; from < K; from += INT16_GROUP)
        steps[from / INT16_GROUP] = to_int16(x + from, MIN(INT16_GROUP, K - from), codes + from);
    if (runs_on_amx(INT16, N)) split_for_amx(codes, K);
}

// Row n's inputs x as 8-bit codes: scaled, rotated and rounded as quantize.py describes. x is overwritten.
static void encode_int8(const Linear *linear, float *x, int64_t n, const Work *work) {
    int64_t K = linear->inputs, groups = PARTS(K, GROUP);
    Sum common = {0};
    vec peak = all(1e-20f);
    for (int64_t g = 0; g < groups; g++) {
        vec part[GROUP / LANES];
        UNROLLED for (int32_t v = 0; v < GROUP / LANES; v++) {
            int64_t i = g * GROUP + v * LANES;
            vec value = load(x + i, K - i);
            common.part[v % SUM_VECTORS] = fused(value, load(linear->mean + i, K - i), common.part[v % SUM_VECTORS]);
            part[v] = value * load(linear->spread + i, K - i);
        }
        hadamard(part);
        UNROLLED for (int32_t v = 0; v < GROUP / LANES; v++) {
            peak = larger(magnitude(part[v]), peak);
            store(x + g * GROUP + v * LANES, part[v], LANES);
        }
    }
    float step = largest(peak) / 127;
    work->steps[n * stride_of(linear) / GROUP] = step / sqrtf(GROUP);
    work->common[n] = total(common);

    int8_t *codes = work->codes + n * stride_of(linear);
    for (int64_t i = 0; i < groups * GROUP; i += LANES)
        store_bytes(codes + i, rounded(load(x + i, LANES) * (1 / step)));

    // Each weight is stored with 64 added. The offsets take that out of the sums again.
    int32_t *offsets = work->offsets + n * stride_of(linear) / SMALL_RUN;
    if (linear->kind == INT8) {
        int32_t sum = 0;
        for (int64_t i = 0; i < groups * GROUP; i++) sum += codes[i];
        offsets[0] = -64 * sum;
        return;
    }
    for (int64_t run = 0; run < groups * GROUP / SMALL_RUN; run++) {
        int8_t negated[SMALL_RUN];
        for (int32_t i = 0; i < SMALL_RUN; i++) negated[i] = -codes[run * SMALL_RUN + i];
        ivec sum = all_ints(0);
        UNROLLED for (int32_t i = 0; i < SMALL_RUN; i += 4)
            sum = dot_small(sum, all_ints(0x40404040), load_four(negated + i));
        offsets[run] = sum[0];
    }
}

INLINE void encode(const Linear *linear, float *x, int64_t n, int32_t N, const Work *work) {
    if (linear->kind == INT16) encode_int16(linear, x, n, N, work);
    if (linear->kind >= INT8) encode_int8(linear, x, n, work);
}

// Floats on their way to being codes are soon done with, so a thread keeps using its first row for them.
INLINE float *inputs_of(const Linear *linear, int64_t n, Range mine, const Work *work) {
    return work->inputs + (linear->kind >= INT16 ? mine.from : n) * stride_of(linear);
}

// The layer's inputs are norm(x), for x (N, inputs).
void prepare(const Linear *linear, const float *x, int32_t N, const Norm *norm, const Work *work, const Thread *me) {
    Range mine = my_part(me, N);
    for (int64_t n = mine.from; n < mine.to; n++) {
        float *inputs = inputs_of(linear, n, mine, work);
        normalise(norm, x + n * linear->inputs, linear->inputs, inputs);
        encode(linear, inputs, n, N, work);
    }
    barrier(me);
}

// The layer's inputs are activation(x), times the second half of x's row if it is gated.
void prepare_activated(const Linear *linear, int32_t activation, int32_t gated, const float *x, int32_t N,
                       const Work *work, const Thread *me) {
    int64_t K = linear->inputs;
    Range mine = my_part(me, N);
    for (int64_t n = mine.from; n < mine.to; n++) {
        const float *row = x + n * K * (gated ? 2 : 1);
        float *inputs = inputs_of(linear, n, mine, work);
        for (int64_t i = 0; i < K; i += LANES) {
            vec value = activated(activation, load(row + i, K - i));
            store(inputs + i, gated ? value * load(row + K + i, K - i) : value, K - i);
        }
        encode(linear, inputs, n, N, work);
    }
    barrier(me);
}

// --------------------------------------------------------------------------------------------------------- multiply

enum { BAND = 96 };  // rows that are multiplied in one pass over the weights
enum { SLICE_BYTES = 16384 };  // of a panel at a time, so that all tiles of a band find them in the L1 cache

INLINE Range my_panels(const Linear *linear, const Thread *me) { return my_part(me, PARTS(linear->outputs, PANEL)); }

enum { ON_VECTORS, ON_AMX, AS_TWINS };

// sums (rows, PANEL) = these rows of the inputs times one panel. `coming` is the panel that will be needed next.
// AS_TWINS, there is one row, and it is multiplied by `coming` too, into a second row of sums.
static void sum_panel(const Linear *linear, Range rows, const char *panel, const char *coming, float *sums,
                      int32_t way, const Work *work) {
    int64_t kind = linear->kind, stride = stride_of(linear), K = padded_inputs(kind, linear->inputs);
    int64_t slices = PARTS(linear->panel_bytes, kind == INT4 ? SLICE_BYTES / 2 : SLICE_BYTES);
    int64_t slice = kind == INT16 ? MIN(INT16_GROUP, K) : PARTS(K, slices * GROUP) * GROUP;
    const char *x = kind >= INT16 ? (char *)work->codes : (char *)work->inputs;
    Product product = {.kind = kind, .rows = rows.to - rows.from, .y = sums, .levels = linear->levels,
                       .x_stride = stride, .w_stride = PANEL, .y_stride = PANEL};
    if (way == AS_TWINS) product.twin = coming - panel, product.rows = 2, product.x_stride = 0;
    for (int64_t k = 0; k < K; k += slice) {
        int64_t first = rows.from * stride + k, next = k + slice;
        product.K = MIN(slice, K - k);
        product.add_to_y = k > 0;
        product.x = x + first * input_bytes(kind);
        product.offsets = work->offsets + first / SMALL_RUN;
        product.steps = work->steps + rows.from * stride / GROUP + k / INT16_GROUP;
        product.w = panel + bytes_of(kind, k);
        product.ahead = next < K ? panel + bytes_of(kind, next) : coming + bytes_of(kind, k ? next - K : 0);
        (way == ON_AMX ? multiply_panel_on_amx : multiply_panel)(&product);
    }
}

// From panel p's sums to its columns of y: the scales, the bias and the residual.
static void finish_panel(const Linear *linear, Range rows, int64_t p, const float *sums, float *y, int32_t residual,
                         const Work *work) {
    int64_t kind = linear->kind, outputs = linear->outputs, stride = stride_of(linear);
    for (int64_t n = rows.from; n < rows.to; n++, sums += PANEL) {
        UNROLLED for (int32_t v = 0; v < PANEL / LANES; v++) {
            int64_t column = p * PANEL + v * LANES, left = outputs - column;
            vec sum = load(sums + v * LANES, LANES), bias = load(linear->bias + column, left);
            if (kind == INT8) sum = as_floats((ivec)sum + work->offsets[n * stride / SMALL_RUN]);
            if (kind >= INT8) sum *= work->steps[n * stride / GROUP], bias += work->common[n];
            sum = fused(sum, load(linear->scales + column, left), bias);
            float *out = y + n * outputs + column;
            store(out, residual ? load(out, left) + sum : sum, left);
        }
    }
}

// A single row waits on memory, and a core reads two places at once faster than one. So it takes a panel from each half
// of the thread's, which helps all kinds but int4. Returns the one that may be left over.
static Range multiply_twins(const Linear *linear, Range panels, float *y, int32_t residual, const Work *work) {
    _Alignas(64) float sums[2 * PANEL];
    int64_t half = (panels.to - panels.from) / 2;
    Range row = {0, 1};
    for (int64_t p = panels.from; p < panels.from + half; p++) {
        const char *panel = linear->panels + p * linear->panel_bytes;
        sum_panel(linear, row, panel, panel + half * linear->panel_bytes, sums, AS_TWINS, work);
        finish_panel(linear, row, p, sums, y, residual, work);
        finish_panel(linear, row, p + half, sums + PANEL, y, residual, work);
    }
    return (Range){panels.from + 2 * half, panels.to};
}

// y (N, outputs) = linear(the prepared inputs), added to y if `residual`. `next` is the layer that comes after.
void multiply(const Linear *linear, int32_t N, float *y, int32_t residual, const Linear *next, const Work *work,
              const Thread *me) {
    _Alignas(64) float sums[BAND * PANEL];
    Range panels = my_panels(linear, me);
    if (N == 1 && linear->kind != INT4) panels = multiply_twins(linear, panels, y, residual, work);
    int32_t on_amx = runs_on_amx(linear->kind, N);
    int64_t bands = PARTS(N, BAND), unit = on_amx ? AMX_ROWS : 1;
    if (on_amx) start_amx();
    for (int64_t band = 0; band < bands; band++) {
        Range units = part_of(PARTS(N, unit), band, bands), rows = {units.from * unit, MIN(units.to * unit, N)};
        const Linear *after = band + 1 < bands ? linear : next;
        const char *first_after = after->panels + my_panels(after, me).from * after->panel_bytes;
        for (int64_t p = panels.from; p < panels.to; p++) {
            const char *panel = linear->panels + p * linear->panel_bytes;
            const char *coming = p + 1 < panels.to ? panel + linear->panel_bytes : first_after;
            sum_panel(linear, rows, panel, coming, sums, on_amx ? ON_AMX : ON_VECTORS, work);
            finish_panel(linear, rows, p, sums, y, residual, work);
        }
    }
    if (on_amx) stop_amx();
    barrier(me);
}
