// model.py's Block in C. build.py compiles this folder's C at first use, and blocks.py calls it.
//
// Read `run_block` beside Block.forward. It has three kinds of stage, with a barrier after each:
//
//     prepare    linear.c      a norm or an activation, on the way into a linear layer
//     multiply   linear.c      the linear layer, its bias and the residual
//     attend     attention.c   attention, straight from the pages of the KV cache
//
// experts.c has a mixture of experts, and delta.c a recurrent layer. tiles.c does the multiplying, in the vectors of
// vectors.h. Every sum runs in one fixed order, so a token's result is the same to the bit in any batch, on any number
// of threads and on any CPU.

#include "kernels.h"

// x += norm(linear(the prepared inputs)). Only some families have such a norm.
static void add_to_stream(const Linear *linear, const Norm *norm, int32_t N, float *x, const Linear *next,
                          const Work *work, const Thread *me) {
    if (norm->kind == NO_NORM) {
        multiply(linear, N, x, 1, next, work, me);
        return;
    }
    multiply(linear, N, work->mixed, 0, next, work, me);
    Range mine = my_part(me, N);
    for (int64_t n = mine.from, C = linear->outputs; n < mine.to; n++) {
        normalise(norm, work->mixed + n * C, C, work->mixed + n * C);
        for (int64_t i = n * C; i < (n + 1) * C; i++) x[i] += work->mixed[i];
    }
    barrier(me);
}

// Past the last block's keys and values, only the tokens that get logits matter. Move them to the front.
static void drop_unkept(Step *s, float *x, int64_t C, const Work *work, const Thread *me) {
    int64_t heads = (int64_t)(s->H + 2 * s->KV) * s->D;
    for (int64_t i = 0; i < s->n_kept && me->shares.from == 0; i++) {
        int64_t n = s->keep[i];
        memmove(x + i * C, x + n * C, C * sizeof *x);
        memmove(work->qkv + i * heads, work->qkv + n * heads, heads * sizeof *x);
        s->positions[i] = s->positions[n];
        s->table_at[i] = s->table_at[n];
    }
    barrier(me);
}

// Block.forward, in place on the residual stream x (N, C). Every thread runs this, and takes its part of each stage.
static void run_block(const Block *b, Step *s, float *x, int32_t is_last, const Linear *next, const Work *work,
                      const Routing *routing, const Thread *me) {
    int32_t N = s->N;
    prepare(&b->qkv, x, N, &b->attention_norm, work, me);
    multiply(&b->qkv, N, work->qkv, 0, b->parallel ? &b->up : &b->out, work, me);
    write_cache(b, s, work->qkv, me);
    if (is_last && s->n_kept < N) {
        drop_unkept(s, x, b->qkv.inputs, work, me);
        N = s->n_kept;
    }
    attend(b, s, work->qkv, N, work->mixed, me);

    if (b->parallel) {  // the MLP reads x before attention has added to it
        prepare(&b->up, x, N, &b->mlp_norm, work, me);
        multiply(&b->up, N, work->hidden, 0, &b->out, work, me);
    }
    prepare(&b->out, work->mixed, N, &(Norm){.kind = NO_NORM}, work, me);
    add_to_stream(&b->out, &b->post_attention_norm, N, x, b->parallel ? &b->down : &b->up, work, me);
    if (!b->parallel) {
        prepare(&b->up, x, N, &b->mlp_norm, work, me);
        multiply(&b->up, N, work->hidden, 0, b->experts.count ? next : &b->down, work, me);
    }
    if (b->experts.count) {
        add_experts(&b->experts, &b->mlp_norm, x, work->hidden, NULL, N, x, routing, me);
        return;
    }
    prepare_activated(&b->down, b->activation, b->gated, work->hidden, N, work, me);
    add_to_stream(&b->down, &b->post_mlp_norm, N, x, next, work, me);
}

// ------------------------------------------------------------------------------------------------ what Python calls

// Whether every index of the step is in range. Python asks before it makes one of the calls below.
int32_t is_sound(const Step *s) {
    for (int32_t i = 0; i < s->n_tables; i++)
        if (s->tables[i] < 0 || s->tables[i] >= s->n_pages) return 0;
    for (int32_t n = 0; n < s->N; n++) {
        if (s->positions[n] < 0 || s->positions[n] >= s->longest || s->positions[n] >= 1 << 30) return 0;
        if (s->table_at[n] < 0 || (int64_t)s->table_at[n] + s->positions[n] / PAGE >= s->n_tables) return 0;
    }
    for (int32_t i = 0; i < s->n_kept; i++)
        if (s->keep[i] >= s->N || s->keep[i] <= (i ? s->keep[i - 1] : -1)) return 0;
    return 1;
}

typedef struct {  // a call's arguments, on their way to each thread
    const Block *blocks;
    const Norm *norm;
    const Linear *linear;
    Step *step;
    int32_t count, end_the_model, writes, kind, width;
    float *x, *y;
    const Work *work;
    const Routing *routing;
} Call;

static void blocks_job(const void *arguments, const Thread *me) {
    const Call *c = arguments;
    for (int32_t i = 0; i < c->count; i++) {
        const Linear *next = &c->blocks[(i + 1) % c->count].qkv;
        run_block(c->blocks + i, c->step, c->x, c->end_the_model && i == c->count - 1, next, c->work, c->routing, me);
    }
}

// If these blocks end the model, x comes back with only the kept tokens, at its front.
void run_blocks(const Block *blocks, int32_t count, int32_t end_the_model, Step *s, float *x, const Work *work,
                const Routing *routing) {
    Call call = {.blocks = blocks, .count = count, .end_the_model = end_the_model, .step = s, .x = x, .work = work,
                 .routing = routing};
    in_parallel(blocks_job, &call, work->threads);
}

static void linear_job(const void *arguments, const Thread *me) {
    const Call *c = arguments;
    prepare(c->linear, c->x, c->count, c->norm, c->work, me);
    multiply(c->linear, c->count, c->y, 0, c->linear, c->work, me);
}

// y = linear(norm(x)): the head, or a packed layer of a block that runs in Python.
void run_linear(const Norm *norm, const Linear *linear, int32_t N, float *x, float *y, const Work *work) {
    Call call = {.norm = norm, .linear = linear, .count = N, .x = x, .y = y, .work = work};
    in_parallel(linear_job, &call, work->threads);
}

static void mlp_job(const void *arguments, const Thread *me) {
    const Call *c = arguments;
    const Block *b = c->blocks;
    prepare(&b->up, c->x, c->count, &b->mlp_norm, c->work, me);
    multiply(&b->up, c->count, c->work->hidden, 0, &b->down, c->work, me);
    prepare_activated(&b->down, b->activation, b->gated, c->work->hidden, c->count, c->work, me);
    multiply(&b->down, c->count, c->y, 0, &b->down, c->work, me);
}

// MLP.forward, for a block of which C has only that part.
void run_mlp(const Block *b, int32_t N, float *x, float *y, const Work *work) {
    in_parallel(mlp_job, &(Call){.blocks = b, .count = N, .x = x, .y = y, .work = work}, work->threads);
}

static void attention_job(const void *arguments, const Thread *me) {
    const Call *c = arguments;
    if (c->writes) write_cache(c->blocks, c->step, c->x, me);
    attend(c->blocks, c->step, c->x, c->step->N, c->y, me);
}

// The `attend` of a block that runs in Python.
void run_attention(int32_t layer, int32_t window, int32_t writes, Step *s, float *qkv, float *mixed,
                   int32_t threads) {
    Block b = {.layer = layer, .window = window, .q_scale = 1};
    in_parallel(attention_job, &(Call){.blocks = &b, .writes = writes, .step = s, .x = qkv, .y = mixed}, threads);
}

static void rows_job(const void *arguments, const Thread *me) {
    const Call *c = arguments;
    Range mine = my_part(me, c->count);
    for (int64_t n = mine.from, width = c->width; n < mine.to; n++) {
        const float *x = c->x + n * width;
        float *y = c->y + n * width;
        if (c->norm->kind) normalise(c->norm, x, width, y);
        for (int64_t i = 0; i < width && c->kind; i += LANES) {
            vec v = load(x + i, width - i);
            v = c->kind == SIGMOID ? sigmoid(v) : c->kind == TANH ? 2 * sigmoid(2 * v) - 1 : activated(c->kind, v);
            store(y + i, v, width - i);
        }
    }
}

// y (N, width) = a norm of x, or else an activation of this kind: for a block that runs in Python.
void run_rows(const Norm *norm, int32_t kind, int32_t N, int32_t width, float *x, float *y, int32_t threads) {
    Call call = {.norm = norm, .kind = kind, .count = N, .width = width, .x = x, .y = y};
    in_parallel(rows_job, &call, (int64_t)N * width < 1 << 14 ? 1 : threads);  // waking the threads would take longer
}
