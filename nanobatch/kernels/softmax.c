// The sampler's sums, exponentials and logarithms. PyTorch's own round differently from CPU to CPU: see sums.py.

#include "linear.h"

enum { SOFTMAX, LOG_SOFTMAX, SUM, LOG };

// For x = m 2^e, log x = e log 2 + 2 atanh((m - 1) / (m + 1)). With m near 1, the series of atanh is short.
static double logarithm(double x) {
    if (!(x > 0 && x < INFINITY)) return log(x);  // infinite or NaN, so nothing is rounded
    int e;
    double m = frexp(x, &e), series = 0;
    if (m < 0.7) m *= 2, e--;
    double z = (m - 1) / (m + 1);
    for (int32_t odd = 21; odd > 0; odd -= 2) series = series * z * z + 1.0 / odd;
    return e * 0.6931471805599453 + 2 * z * series;
}

// A float32 sum loses its small terms once it has grown. So pieces are summed in float32, and their sums in float64.
static double sum_of(const float *x, int64_t n) {
    enum { PIECE = 512 };
    double whole = 0;
    for (int64_t from = 0; from < n; from += PIECE) {
        Sum sum = {0};
        EACH_PART(i, v, from, MIN(n, from + PIECE)) sum.part[v] += load(x + i, n - i);
        whole += total(sum);
    }
    return whole;
}

// `exponential` gives 0 below -64, which would rule out tokens that are only very unlikely.
INLINE vec full_exponential(vec x) {
    ivec is_low = x < -60.f;
    return exponential(where(is_low, x + 60, x)) * where(is_low, all(8.75651076e-27f), all(1));  // e^-60
}

static void softmax(const float *x, int64_t n, int32_t as_logs, float *y) {
    vec peak[SUM_VECTORS];
    for (int32_t v = 0; v < SUM_VECTORS; v++) peak[v] = all(-INFINITY);
    int64_t whole = n / SUM_LANES * SUM_LANES;
    EACH_PART(i, v, 0, whole) peak[v] = larger(load(x + i, LANES), peak[v]);
    for (int32_t v = 1; v < SUM_VECTORS; v++) peak[0] = larger(peak[v], peak[0]);
    for (int64_t i = whole; i < n; i++) peak[0] = larger(all(x[i]), peak[0]);
    float best = largest(peak[0]) + 0;  // which turns -0 into 0, whichever came first

    for (int64_t i = 0; i < n; i += LANES) store(y + i, full_exponential(load(x + i, n - i) - best), n - i);
    double sum = sum_of(y, n);
    float log_sum = logarithm(sum), share = 1 / sum;
    for (int64_t i = 0; i < n; i += LANES)
        store(y + i, as_logs ? load(x + i, n - i) - best - log_sum : load(y + i, n - i) * share, n - i);
}

typedef struct {
    int32_t kind, rows, n;
    const float *x;
    float *y;
} Call;

static void rows_job(const void *arguments, const Thread *me) {
    const Call *c = arguments;
    Range mine = my_part(me, c->rows);
    for (int64_t r = mine.from; r < mine.to; r++) {
        const float *x = c->x + r * c->n;
        if (c->kind == SUM) c->y[r] = sum_of(x, c->n);
        else if (c->kind == LOG) c->y[r] = logarithm(*x);
        else softmax(x, c->n, c->kind == LOG_SOFTMAX, c->y + r * c->n);
    }
}

// x (rows, n) -> y: (rows, n) for a softmax, or else (rows,).
void run_on_rows(int32_t kind, int32_t rows, int32_t n, const float *x, float *y, int32_t threads) {
    int32_t is_small = (int64_t)rows * n < 1 << 16;  // waking the threads would take longer
    in_parallel(rows_job, &(Call){kind, rows, n, x, y}, is_small ? 1 : MIN(threads, rows));
}
