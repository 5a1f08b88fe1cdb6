// DeltaNet.mix of models/qwen3_5.py. It goes a token at a time, so a row's bits do not depend on how it is cut up.

#include "kernels.h"

enum { STRIP = 32 };  // columns of a head's matrix S. They do not affect the others, and so many stay in the L1 cache

typedef struct {
    int32_t KH, DK, VH, DV, taps;
    const float *conv;  // (taps, W)
    const float *A_log, *dt_bias;  // (VH,)
} Delta;

typedef struct {  // a row's part of the flat run, and its state before and after that, which may be the same memory
    int64_t first, count;
    const float *recent, *S;  // (taps - 1, W) and (VH, DK, DV); NULL at the start of a text
    float *new_recent, *new_S;
} Scan;

typedef struct {
    const Delta *d;
    const Scan *scans;
    int32_t n_scans;
    const float *x;  // (N, W), before the convolution
    float *qkv, *beta, *decay, *y;
} Call;

INLINE int64_t width_of(const Delta *d) { return 2 * d->KH * d->DK + d->VH * d->DV; }

// The convolution's input at the row's token t, which may be one of those before this step. NULL stands for zeros.
static const float *input_at(const Call *c, const Scan *s, int64_t t) {
    if (t >= 0) return c->x + (s->first + t) * width_of(c->d);
    return s->recent ? s->recent + (c->d->taps - 1 + t) * width_of(c->d) : NULL;
}

// log(1 + e^x) = max(x, 0) + 2 atanh(z), for a z of at most 1/3.
INLINE vec softplus(vec x) {
    vec small = exponential(-magnitude(x)), z = small / (2 + small), series = all(0);
    UNROLLED for (int32_t odd = 15; odd > 0; odd -= 2) series = fused(series, z * z, all(2.f / odd));
    return fused(z, series, larger(all(0), x));
}

// One token's q, k, v, beta and decay.
static void prepare_token(const Call *c, const Scan *s, int64_t t) {
    const Delta *d = c->d;
    int64_t W = width_of(d), DK = d->DK, n = s->first + t;
    float *qkv = c->qkv + n * W, *beta = c->beta + n * d->VH, *decay = c->decay + n * d->VH;
    const float *inputs[d->taps];
    for (int32_t tap = 0; tap < d->taps; tap++) inputs[tap] = input_at(c, s, t - (d->taps - 1) + tap);
    for (int64_t i = 0; i < W; i += LANES) {
        vec sum = all(0);
        for (int32_t tap = 0; tap < d->taps; tap++)
            if (inputs[tap]) sum = fused(load(inputs[tap] + i, W - i), load(d->conv + tap * W + i, W - i), sum);
        store(qkv + i, activated(SILU, sum), W - i);
    }
    for (int64_t h = 0; h < 2 * d->KH; h++) {
        float *head = qkv + h * DK;
        Sum squares = {0};
        EACH_PART(i, v, 0, DK) squares.part[v] = fused(load(head + i, DK - i), load(head + i, DK - i), squares.part[v]);
        float scale = 1 / sqrtf((total(squares) + 1e-6f) * (h < d->KH ? DK : 1));
        for (int64_t i = 0; i < DK; i += LANES) store(head + i, load(head + i, DK - i) * scale, DK - i);
    }
    for (int64_t h = 0, left = d->VH; left > 0; h += LANES, left -= LANES) {
        vec rate = exponential(load(d->A_log + h, left)) * softplus(load(decay + h, left) + load(d->dt_bias + h, left));
        store(decay + h, exponential(-rate), left);
        store(beta + h, sigmoid(load(beta + h, left)), left);
    }
}

// All of a row's tokens, for the strip of head h's matrix that begins at column `from`.
static void scan_strip(const Call *c, const Scan *s, int64_t h, int64_t from) {
    enum { V = STRIP / LANES };
    const Delta *d = c->d;
    int64_t DK = d->DK, DV = d->DV, left = DV - from, corner = h * DK * DV + from, key_head = h / (d->VH / d->KH);
    vec S[DK][V];
    for (int64_t i = 0; i < DK; i++)
        UNROLLED for (int32_t j = 0; j < V; j++)
            S[i][j] = s->S ? load(s->S + corner + i * DV + j * LANES, left - j * LANES) : all(0);
    for (int64_t n = s->first; n < s->first + s->count; n++) {
        const float *q = c->qkv + n * width_of(d) + key_head * DK, *k = q + d->KH * DK;
        const float *v = c->qkv + n * width_of(d) + 2 * d->KH * DK + h * DV + from;
        float decay = c->decay[n * d->VH + h], beta = c->beta[n * d->VH + h];
        vec u[V] = {0}, y[V] = {0};
        for (int64_t i = 0; i < DK; i++)
            UNROLLED for (int32_t j = 0; j < V; j++) u[j] = fused(S[i][j], all(k[i]), u[j]);
        UNROLLED for (int32_t j = 0; j < V; j++) u[j] = (load(v + j * LANES, left - j * LANES) - u[j] * decay) * beta;
        for (int64_t i = 0; i < DK; i++)
            UNROLLED for (int32_t j = 0; j < V; j++) {
                S[i][j] = fused(u[j], all(k[i]), S[i][j] * decay);
                y[j] = fused(S[i][j], all(q[i]), y[j]);
            }
        UNROLLED for (int32_t j = 0; j < V; j++)
            store(c->y + (n * d->VH + h) * DV + from + j * LANES, y[j], left - j * LANES);
    }
    for (int64_t i = 0; i < DK; i++)
        UNROLLED for (int32_t j = 0; j < V; j++)
            store(s->new_S + corner + i * DV + j * LANES, S[i][j], left - j * LANES);
}

static void delta_job(const void *arguments, const Thread *me) {
    const Call *c = arguments;
    const Scan *last = c->scans + c->n_scans - 1;
    int64_t W = width_of(c->d), VH = c->d->VH, kept = c->d->taps - 1;
    Range mine = my_part(me, last->first + last->count);
    for (const Scan *s = c->scans; s <= last; s++)
        for (int64_t n = MAX(s->first, mine.from); n < MIN(s->first + s->count, mine.to); n++)
            prepare_token(c, s, n - s->first);
    barrier(me);
    for (int64_t item; (item = next_item(me)) < c->n_scans * VH;) {
        const Scan *s = c->scans + item / VH;
        for (int64_t from = 0; from < c->d->DV; from += STRIP) scan_strip(c, s, item % VH, from);
        for (int64_t i = 0; i < kept && item % VH == 0; i++) {
            const float *input = input_at(c, s, s->count - kept + i);
            if (input) memcpy(s->new_recent + i * W, input, W * sizeof *input);
            else memset(s->new_recent + i * W, 0, W * sizeof *input);
        }
    }
}

// y (N, VH, DV) from x (N, W), and from beta and decay (N, VH), which are overwritten. qkv is a buffer like x.
void run_delta(const Delta *d, const Scan *scans, int32_t n_scans, const float *x, float *qkv, float *beta,
               float *decay, float *y, int32_t threads) {
    in_parallel(delta_job, &(Call){d, scans, n_scans, x, qkv, beta, decay, y}, threads);
}
