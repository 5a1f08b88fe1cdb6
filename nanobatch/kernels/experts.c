// A mixture of experts, as Experts.forward in models/experts.py.
//
// The visits are sorted by expert, so that each expert's weights are read once. Threads take whole experts, or parts of
// their panels when few are visited. A token's answers are added up in the order of their scores, whoever made them.

#include "kernels.h"

// One token's k best experts, the first of equals first, and their shares.
static void route(const Experts *e, const float *scores, const float *scales, int32_t *chosen, float *shares) {
    char taken[e->count];
    memset(taken, 0, sizeof taken);
    for (int32_t j = 0; j < e->k; j++) {
        int32_t best = -1;
        for (int32_t i = 0; i < e->count; i++)
            if (!taken[i] && (best < 0 || scores[i] > scores[best])) best = i;
        chosen[j] = best, taken[best] = 1;
    }
    float weights[e->count], sum = 0;  // of the softmax
    for (int32_t i = 0; i < e->count; i += LANES)
        store(weights + i, exponential(load(scores + i, e->count - i) - scores[chosen[0]]), e->count - i);
    for (int32_t i = 0; i < e->count; i++) sum += weights[i] * (taken[i] || !e->normalize);
    for (int32_t j = 0; j < e->k; j++) shares[j] = weights[chosen[j]] / sum * (scales ? scales[chosen[j]] : 1);
}

// A counting sort.
static void sort_visits(const Experts *e, int32_t visits, const Routing *r) {
    memset(r->starts, 0, (e->count + 1) * sizeof *r->starts);
    for (int32_t v = 0; v < visits; v++) r->places[v] = r->starts[r->chosen[v] + 1]++;
    r->busy[0] = 0;
    for (int32_t i = 0; i < e->count; i++) {
        if (r->starts[i + 1]) r->busy[++r->busy[0]] = i;
        r->starts[i + 1] += r->starts[i];
    }
    for (int32_t v = 0; v < visits; v++) r->places[v] += r->starts[r->chosen[v]];
}

// Each busy expert's `up` or `down`, from its rows of x to its rows of y. No thread waits for another meanwhile.
static void multiply_all(const Experts *e, const Linear *layers, const float *x, float *y, const Routing *r,
                         const Thread *me) {
    const Work *work = r->works + me->shares.from;
    const Thread alone = {{0, 1}, 1, NULL};
    int64_t n_busy = r->busy[0], parts = PARTS(2 * me->n_shares - 1, MAX(n_busy, 1));
    for (int64_t item; (item = next_item(me)) < n_busy * parts;) {
        int64_t i = r->busy[1 + item / parts], first = r->starts[i], n = r->starts[i + 1] - first, part = item % parts;
        const Linear *linear = layers + i;
        if (layers == e->up) prepare(linear, x + first * linear->inputs, n, &(Norm){.kind = NO_NORM}, work, &alone);
        else prepare_activated(linear, e->activation, e->gated, x + first * e->up->outputs, n, work, &alone);
        multiply(linear, n, y + first * linear->outputs, 0, linear, work, &(Thread){{part, part + 1}, parts, NULL});
    }
    barrier(me);
}

// y (N, C) += the experts' answers to norm(x), by the router's scores (N, count). x may be y.
void add_experts(const Experts *e, const Norm *norm, const float *x, const float *scores, const float *scales,
                 int32_t N, float *y, const Routing *r, const Thread *me) {
    int64_t C = e->up->inputs, k = e->k;
    Range mine = my_part(me, N);
    for (int64_t n = mine.from; n < mine.to; n++)
        route(e, scores + n * e->count, scales, r->chosen + n * k, r->shares + n * k);
    barrier(me);
    if (me->shares.from == 0) sort_visits(e, N * k, r);
    barrier(me);
    for (int64_t v = mine.from * k; v < mine.to * k; v++) normalise(norm, x + v / k * C, C, r->rows + r->places[v] * C);
    barrier(me);
    multiply_all(e, e->up, r->rows, r->hidden, r, me);
    multiply_all(e, e->down, r->hidden, r->rows, r, me);
    for (int64_t n = mine.from; n < mine.to; n++)
        for (int64_t i = 0; i < C; i += LANES) {
            vec sum = all(0);
            for (int64_t v = n * k; v < (n + 1) * k; v++)
                sum = fused(load(r->rows + r->places[v] * C + i, C - i), all(r->shares[v]), sum);
            store(y + n * C + i, load(y + n * C + i, C - i) + sum, C - i);
        }
    barrier(me);
}

typedef struct {
    const Experts *experts;
    int32_t N;
    const float *x, *scores, *scales;
    float *y;
    const Routing *routing;
} Call;

static void experts_job(const void *arguments, const Thread *me) {
    const Call *c = arguments;
    add_experts(c->experts, &(Norm){.kind = NO_NORM}, c->x, c->scores, c->scales, c->N, c->y, c->routing, me);
}

// For a block that runs in Python.
void run_experts(const Experts *e, int32_t N, const float *x, const float *scores, const float *scales, float *y,
                 const Routing *r) {
    in_parallel(experts_job, &(Call){e, N, x, scores, scales, y, r}, r->works->threads);
}
