// Blocks: what blocks.py hands over, and the stages that kernels.c calls. Start reading at kernels.c.

#pragma once
#include "linear.h"

enum { SIGMOID = GELU_TANH + 1, TANH };  // for run_rows alone

typedef struct {
    int32_t count, k, normalize, activation, gated;  // a token visits k of them
    const Linear *up, *down;  // (count,)
} Experts;

typedef struct {  // buffers for the N k visits to the experts
    const Work *works;  // one for each thread
    int32_t *chosen, *places;  // (N, k): each visit's expert, and its place once they are sorted by expert
    int32_t *starts, *busy;  // (count + 1,): each expert's first place; how many have any, and then which
    float *shares;  // (N, k)
    float *rows, *hidden;  // (N k, ...), by place
} Routing;

typedef struct {
    Norm attention_norm, q_norm, k_norm, post_attention_norm, mlp_norm, post_mlp_norm;
    Linear qkv, out, up, down;
    Experts experts;  // if there are any, `up` is their router
    int32_t layer, window, activation, gated, parallel;
    float q_scale;
    int32_t n_turned;  // RoPE: how many channels of a head turn...
    const float *cos, *sin;  // ...and (positions, n_turned) by how much
} Block;

typedef struct {  // a flat run of N tokens, and the KV cache that they see
    int32_t N, H, KV, D, kind, n_pages, n_tables, n_kept, longest;
    char **layers;  // each (pages, KV, ...), in numbers of that kind: attention.c has the layout
    int32_t *tables;  // the page tables of all rows, end to end
    int32_t *positions, *table_at;  // (N,): each token's place in its text, and where its row's table starts
    int32_t *keep;  // the tokens that get logits
} Step;

INLINE vec sigmoid(vec x) { return 1 / (1 + exponential(-x)); }

#pragma GCC visibility push(hidden)

// attention.c
void write_cache(const Block *b, const Step *s, float *qkv, const Thread *me);
void attend(const Block *b, const Step *s, const float *qkv, int32_t N, float *mixed, const Thread *me);

// experts.c
void add_experts(const Experts *e, const Norm *norm, const float *x, const float *scores, const float *scales,
                 int32_t N, float *y, const Routing *r, const Thread *me);

#pragma GCC visibility pop
