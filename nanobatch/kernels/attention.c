// Attention, straight from the pages of the KV cache.
//
// As in FlashAttention, queries pass over the keys one span at a time, and keep a running softmax. Spans start at fixed
// positions, so a query's sums do not depend on which other queries share its pass.
//
// For each KV head, a page has its values (PAGE, D) and then its keys, as a panel whose outputs are the positions.
// In an INT16 cache the values are float16, and each key has a float32 step; those (PAGE,) come last.

#include <float.h>

#include "kernels.h"

enum { SPAN_PAGES = 8, SPAN = SPAN_PAGES * PAGE };
enum { MOST_QUERIES = 48 };  // in a pass: a page that was fetched for one of them serves all

INLINE int64_t sheet_bytes(const Step *s) { return bytes_of(s->kind, s->D); }

// The values of KV head g on the p-th page of token n's row. Its keys are the next `sheet_bytes`.
INLINE char *page_of(const Step *s, int32_t layer, int64_t g, int64_t n, int64_t p) {
    int64_t bytes = 2 * sheet_bytes(s) + (s->kind == INT16) * PAGE * sizeof(float);
    return s->layers[layer] + ((int64_t)s->tables[s->table_at[n] + p] * s->KV + g) * bytes;
}

INLINE float *key_steps(const Step *s, const char *page) { return (float *)(page + 2 * sheet_bytes(s)); }

// ---------------------------------------------------------------------------------------------------------- writing

// RoPE, as `rotate` in model.py. The sines come with their signs.
static void rotate(float *head, int32_t n, const float *cos, const float *sin) {
    for (int32_t i = 0, j = n / 2; j < n; i += LANES, j += LANES) {
        vec a = load(head + i, n - j), b = load(head + j, n - j);
        store(head + i, fused(b, load(sin + i, n - j), a * load(cos + i, n - j)), n - j);
        store(head + j, fused(a, load(sin + j, n - j), b * load(cos + j, n - j)), n - j);
    }
}

static void write_slot(const Step *s, char *page, int64_t slot, const float *k, const float *v) {
    int64_t D = s->D;
    char *keys = page + sheet_bytes(s);
    for (int64_t d = 0; d < D; d++) {
        if (s->kind == FLOAT32) ((float *)page)[slot * D + d] = v[d], ((float *)keys)[d * PAGE + slot] = k[d];
        else ((uint16_t *)page)[slot * D + d] = to_half(v[d]);
        if (s->kind == FLOAT16) ((uint16_t *)keys)[d * PAGE + slot] = to_half(k[d]);
    }
    if (s->kind != INT16) return;
    Four pairs[PARTS(D, PANEL) * PANEL / 2];
    key_steps(s, page)[slot] = to_int16(k, D, (int16_t *)pairs);
    for (int64_t i = 0; i < D / 2; i++) ((Four *)keys)[i * PAGE + slot] = pairs[i];
}

// qkv (N, H + 2 KV, D): finish the queries and keys, and write the keys and values into their pages.
void write_cache(const Block *b, const Step *s, float *qkv, const Thread *me) {
    int64_t H = s->H, KV = s->KV, D = s->D;
    Range mine = my_part(me, s->N);
    for (int64_t n = mine.from; n < mine.to; n++) {
        float *heads = qkv + n * (H + 2 * KV) * D;
        int64_t angles = (int64_t)s->positions[n] * b->n_turned, slot = s->positions[n] % PAGE;
        for (int64_t h = 0; h < H + KV; h++) {
            const Norm *norm = h < H ? &b->q_norm : &b->k_norm;
            if (norm->kind) normalise(norm, heads + h * D, D, heads + h * D);
            if (b->n_turned) rotate(heads + h * D, b->n_turned, b->cos + angles, b->sin + angles);
        }
        for (int64_t g = 0; g < KV; g++) {
            const float *k = heads + (H + g) * D;
            write_slot(s, page_of(s, b->layer, g, n, s->positions[n] / PAGE), slot, k, k + KV * D);
        }
    }
    barrier(me);
}

// ---------------------------------------------------------------------------------------------------------- reading

typedef struct {
    int32_t token, head;
    int32_t first, last;  // the positions that it sees
    float best;  // its highest score so far
    Sum sum;  // of e^(score - best) so far
} Query;

// Neighbouring queries that see the same page: a KV head's group, a prompt's tokens, or rows behind one prefix.
typedef struct {
    const char *page;
    int32_t query, count;
    int32_t column, slots;  // where the page lies in the span, and how many of its slots these queries see
} Visit;

// All that the queries read in the span from `start` on. Returns how many visits that takes.
static int32_t plan_visits(const Step *s, int32_t layer, int32_t g, const Query *queries, int32_t n, int32_t start,
                           Visit *visits) {
    int32_t count = 0;
    for (int32_t at = start; at < start + SPAN; at += PAGE) {
        Visit *open = NULL;
        for (int32_t i = 0; i < n; i++) {
            if (queries[i].last < at || queries[i].first >= at + PAGE) {
                open = NULL;
                continue;
            }
            const char *page = page_of(s, layer, g, queries[i].token, at / PAGE);
            if (!open || open->page != page) {
                open = visits + count++;
                *open = (Visit){.page = page, .query = i, .column = at - start};
            }
            open->count++;
            open->slots = MAX(open->slots, MIN(PAGE, queries[i].last + 1 - at));
        }
    }
    return count;
}

// The keys that will be read first from position `start` on, to prefetch them. Some query must reach that far.
static const char *first_keys(const Step *s, int32_t layer, int32_t g, const Query *query, int32_t start) {
    while (query->last < start) query++;
    return page_of(s, layer, g, query->token, MAX(query->first, start) / PAGE) + sheet_bytes(s);
}

// scores (rows, PAGE) *= steps (PAGE,)
static void scale_columns(float *scores, int32_t rows, const float *steps) {
    for (int32_t j = 0; j < PAGE; j += LANES) {
        vec step = load(steps + j, LANES);
        for (float *at = scores + j; at < scores + rows * SPAN; at += SPAN) store(at, load(at, LANES) * step, LANES);
    }
}

// One query's scores in a span become e^(score - best), and 0 where it does not see. If the best score has risen, what
// was summed before, in query->sum and y (D,), is scaled down to match.
static void softmax_span(Query *query, int32_t start, float *scores, float *y, int64_t D) {
    int32_t first = MAX(query->first - start, 0), last = MIN(query->last - start, SPAN - 1);
    if (first > last) return;
    int32_t from = first / PAGE * PAGE, to = (last / PAGE + 1) * PAGE;
    for (int32_t j = from; j < first; j++) scores[j] = -INFINITY;
    for (int32_t j = last + 1; j < to; j++) scores[j] = -INFINITY;

    vec peak = all(query->best);
    EACH_PART(j, v, from, to) peak = larger(load(scores + j, LANES), peak);
    float best = largest(peak);
    Sum sum = query->sum;
    if (best > query->best) {
        vec shrink = exponential(all(query->best - best));
        UNROLLED for (int32_t v = 0; v < SUM_VECTORS; v++) sum.part[v] *= shrink;
        for (int64_t d = 0; d < D; d += LANES) store(y + d, load(y + d, LANES) * shrink, LANES);
    }
    EACH_PART(j, v, from, to) {
        vec weight = exponential(load(scores + j, LANES) - best);
        store(scores + j, weight, LANES);
        sum.part[v] += weight;
    }
    query->best = best;
    query->sum = sum;
}

// One pass, for n queries of KV head g, which G query heads share. Query i of that head is head i % G of token i / G.
static void attend_pass(const Block *b, const Step *s, const float *qkv, int32_t g, int64_t first_query, int32_t n,
                        float *mixed) {
    int64_t D = s->D, wide = PARTS(D, PANEL) * PANEL;
    int32_t G = s->H / s->KV, value_kind = s->kind == INT16 ? FLOAT16 : s->kind, first = INT32_MAX, last = 0;
    Query queries[MOST_QUERIES];
    Visit visits[MOST_QUERIES * SPAN_PAGES];
    vec q_space[n * wide / LANES], y_space[n * wide / LANES], score_space[MOST_QUERIES * SPAN / LANES];  // aligned
    float *q = (float *)q_space, *y = (float *)y_space, *scores = (float *)score_space;  // (n, wide) twice; (n, SPAN)
    float steps[n * wide / GROUP];  // of the queries, if they are codes

    float scale = b->q_scale / sqrtf(D);
    for (int32_t i = 0; i < n; i++) {
        Query *query = queries + i;
        *query = (Query){.token = (first_query + i) / G, .head = g * G + (first_query + i) % G, .best = -FLT_MAX};
        query->last = s->positions[query->token];
        query->first = b->window ? MAX(0, query->last - b->window + 1) : 0;
        first = MIN(first, query->first);
        last = MAX(last, query->last);
        const float *own = qkv + ((int64_t)query->token * (s->H + 2 * s->KV) + query->head) * D;
        if (s->kind == INT16) steps[i * wide / GROUP] = to_int16(own, D, (int16_t *)q + i * wide) * scale;
        else for (int64_t d = 0; d < D; d += LANES) store(q + i * wide + d, load(own + d, D - d) * scale, LANES);
    }
    memset(y, 0, sizeof y_space);

    for (int32_t start = first / SPAN * SPAN; start <= last; start += SPAN) {
        int32_t count = plan_visits(s, b->layer, g, queries, n, start, visits);
        // scores = q @ keys
        for (const Visit *visit = visits; visit < visits + count; visit++) {
            float *own = scores + visit->query * SPAN + visit->column;
            multiply_panel(&(Product){
                .kind = s->kind, .rows = visit->count, .K = D, .steps = steps + visit->query * wide / GROUP,
                .x = (char *)q + visit->query * wide * input_bytes(s->kind), .x_stride = wide,
                .w = visit->page + sheet_bytes(s), .w_stride = PAGE, .y = own, .y_stride = SPAN,
                .ahead = visit + 1 < visits + count ? visit[1].page + sheet_bytes(s) : visits[0].page,
            });
            if (s->kind == INT16) scale_columns(own, visit->count, key_steps(s, visit->page));
        }
        for (int32_t i = 0; i < n; i++) softmax_span(queries + i, start, scores + i * SPAN, y + i * wide, D);

        // y += scores @ values. Unwritten slots are left out, as they may hold NaN. Channels past D are never read.
        const char *next_keys = first_keys(s, b->layer, g, queries, MIN(start + SPAN, last));
        for (const Visit *visit = visits; visit < visits + count; visit++)
            for (int64_t d = 0; d < D; d += PANEL)
                multiply_panel(&(Product){
                    .kind = value_kind, .rows = visit->count, .K = visit->slots, .add_to_y = 1,
                    .x = scores + visit->query * SPAN + visit->column, .x_stride = SPAN,
                    .w = visit->page + d * (value_kind == FLOAT16 ? 2 : 4), .w_stride = D,
                    .y = y + visit->query * wide + d, .y_stride = wide,
                    .ahead = (visit + 1 < visits + count ? visit[1].page : next_keys) + bytes_of(value_kind, d),
                });
    }

    for (int32_t i = 0; i < n; i++) {
        float *out = mixed + ((int64_t)queries[i].token * s->H + queries[i].head) * D;
        float share = 1 / total(queries[i].sum);
        for (int64_t d = 0; d < D; d += LANES) store(out + d, load(y + i * wide + d, LANES) * share, D - d);
    }
}

// mixed (N, H, D) = what each query of the first N tokens finds in the pages of its row.
void attend(const Block *b, const Step *s, const float *qkv, int32_t N, float *mixed, const Thread *me) {
    int64_t G = s->H / s->KV, queries = N * G;  // of each KV head
    int64_t most = MIN(MOST_QUERIES, MAX(ROWS, 8192 / s->D));  // as q and y are on the stack
    // A pass takes whole tokens if it can, and few enough that each thread gets several passes.
    int64_t tokens = MAX(1, MIN(most / G, (int64_t)N * s->KV / (4 * me->n_shares)));
    int64_t size = MIN(most, tokens * G), passes = PARTS(queries, size);
    for (int64_t item; (item = next_item(me)) < s->KV * passes;) {
        int64_t first_query = item % passes * size;
        attend_pass(b, s, qkv, item / passes, first_query, MIN(size, queries - first_query), mixed);
    }
    barrier(me);
}
