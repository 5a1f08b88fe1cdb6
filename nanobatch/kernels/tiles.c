// All the multiplying: some rows x (rows, K) times one panel of weights (K, PANEL). A page of keys is such a panel, and
// so is a page of values.
//
// A tile is a few rows by a few vectors of outputs, whose sums stay in registers while k runs through the inputs. Each
// output has a lane to itself, so its sum runs in the order of k, whatever the batch, the thread or the CPU.

#include "linear.h"

// In what follows, `rows`, `width` and `kind` are constants by the time the code is inlined, so that loops unroll and
// `sum` lives in registers. A tile is `width` vectors wide.
#define EACH_ROW UNROLLED for (int32_t r = 0; r < rows; r++)
#define EACH_VECTOR UNROLLED for (int32_t v = 0; v < width; v++)
#define EACH_TWO_VECTORS UNROLLED for (int32_t v = 0; v < width; v += 2)
enum { WIDEST = PANEL / LANES };

// The same pointer, but the compiler cannot tell. Otherwise it works out every address of a loop in advance, and runs
// out of registers.
INLINE const char *opaque(const char *p) {
    __asm__ volatile("" : "+r"(p));
    return p;
}

// Memory is slow, so each tile prefetches its share of what comes next: `pace` bytes for every 64 of the panel.
// Twins are faster if that is left to the CPU.
typedef struct { const char *at; int64_t pace; } Ahead;

INLINE void prefetch(Ahead *ahead, int64_t panel_bytes) {
    const char *line = ahead->at;
    ahead->at = opaque(line + panel_bytes / 64 * ahead->pace);
    do __builtin_prefetch(line, 0, 2);
    while ((line = opaque(line + 64)) < ahead->at);
}

// Pointers into the rows of x.
typedef struct { const char *at[ROWS / ROWS_PER_POINTER]; int64_t stride; } Rows;
#define EACH_POINTER UNROLLED for (int32_t i = 0; i < PARTS(rows, ROWS_PER_POINTER); i++)

INLINE Rows rows_of(const char *x, int32_t rows, int64_t stride) {
    Rows all_rows = {.stride = stride};
    EACH_POINTER all_rows.at[i] = x + i * ROWS_PER_POINTER * stride;
    return all_rows;
}

INLINE void advance(Rows *x, int32_t rows, int64_t bytes) {
    EACH_POINTER x->at[i] = opaque(x->at[i] + bytes);
    if (ROWS_PER_POINTER > 1) __asm__ volatile("" : "+r"(x->stride));
}

INLINE const int8_t *row(const Rows *x, int32_t r) {
    return (const int8_t *)x->at[r / ROWS_PER_POINTER] + r % ROWS_PER_POINTER * x->stride;
}

// The next n inputs of a float tile.
INLINE void float_steps(int32_t rows, int32_t width, int32_t kind, int32_t n, vec sum[ROWS][WIDEST], Rows *x,
                        Product *t) {
    int64_t size = kind == FLOAT16 ? 2 : 4;
    UNROLLED for (int32_t k = 0; k < n; k++, t->w = opaque(t->w + t->w_stride * size)) {
        vec w[WIDEST];
        EACH_ROW {
            const char *at = t->w + r * t->twin;
            if (r == 0 || t->twin)
                EACH_VECTOR w[v] = kind == FLOAT16 ? widen(at + v * LANES * 2) : (vec)load_bits(at + v * LANES * 4);
            float input = ((const float *)row(x, r))[k];
            EACH_VECTOR sum[r][v] = add_product(sum[r][v], w[v], input);
        }
    }
    advance(x, rows, n * sizeof(float));
}

// The panel is (K, PANEL) in float32 or float16.
INLINE void float_tile(int32_t rows, int32_t width, int32_t kind, int64_t column, Product t, Ahead *ahead) {
    enum { RUN = 8 };  // prefetching and moving the pointers take time too, so do both once for several inputs
    int64_t size = kind == FLOAT16 ? 2 : 4;
    Rows x = rows_of(t.x, rows, t.x_stride * sizeof(float));
    vec sum[ROWS][WIDEST];
    EACH_ROW EACH_VECTOR sum[r][v] = all(0);
    if (t.add_to_y) EACH_ROW EACH_VECTOR sum[r][v] = load(t.y + r * t.y_stride + v * LANES, LANES);
    for (t.w += column * size; t.K >= RUN; t.K -= RUN) {
        if (!t.twin) prefetch(ahead, RUN * PANEL * size);
        float_steps(rows, width, kind, RUN, sum, &x, &t);
    }
#pragma GCC unroll 1
    for (; t.K > 0; t.K--) float_steps(rows, width, kind, 1, sum, &x, &t);
    EACH_ROW EACH_VECTOR store(t.y + r * t.y_stride + v * LANES, sum[r][v], LANES);
}

// The panel is (K / 2, PANEL, 2) int16s, and K is one group, or one head.
INLINE void int16_tile(int32_t rows, int32_t width, int64_t column, Product t, Ahead *ahead) {
    enum { RUN = 8 };
    Rows x = rows_of(t.x, rows, t.x_stride * 2);
    ivec sum[ROWS][WIDEST], w[WIDEST];
    EACH_ROW EACH_VECTOR sum[r][v] = all_ints(0);
    for (const char *at = t.w + column * 4; t.K; t.K -= RUN, advance(&x, rows, RUN * 2)) {
        if (!t.twin) prefetch(ahead, RUN * PANEL * 2);
        UNROLLED for (int32_t k = 0; k < RUN; k += 2, at += PANEL * 4) {
            EACH_ROW {
                if (r == 0 || t.twin) EACH_TWO_VECTORS load_pairs(w + v, at + r * t.twin + v * LANES * 4);
                Four inputs = load_four(row(&x, r) + k * 2);
                EACH_TWO_VECTORS dot_pairs(sum[r] + v, w + v, inputs);
            }
        }
    }
    EACH_ROW EACH_VECTOR
        add_group(t.y + r * t.y_stride + v * LANES, sum[r][v], t.steps[r * (t.x_stride / GROUP)], t.add_to_y);
}

// The panel is (K / 4, PANEL, 4) bytes, each a weight plus 64.
INLINE void int8_tile(int32_t rows, int32_t width, int64_t column, Product t, Ahead *ahead) {
    Rows x = rows_of(t.x, rows, t.x_stride);
    ivec sum[ROWS][WIDEST], w[WIDEST];
    EACH_ROW EACH_VECTOR sum[r][v] = all_ints(0);
    if (t.add_to_y) EACH_ROW EACH_VECTOR sum[r][v] = load_bits(t.y + r * PANEL + v * LANES);
    for (const char *at = t.w + column * 4; t.K; t.K -= GROUP, advance(&x, rows, GROUP)) {
        if (!t.twin) prefetch(ahead, GROUP * PANEL);
        UNROLLED for (int32_t k = 0; k < GROUP; k += 4, at += PANEL * 4) {
            EACH_ROW {
                if (r == 0 || t.twin) EACH_VECTOR w[v] = load_bits(at + r * t.twin + v * LANES * 4);
                Four inputs = load_four(row(&x, r) + k);
                EACH_VECTOR sum[r][v] = dot_bytes(sum[r][v], w[v], inputs);
            }
        }
    }
    EACH_ROW EACH_VECTOR store_bits(t.y + r * PANEL + v * LANES, sum[r][v]);
}

// For each group the panel has PANEL float16 scales, then (4, PANEL, 4) bytes: inputs 0-15 in their low halves, and
// 16-31 in their high ones. A code picks one of sixteen levels, which are weights within +-32, plus 64.
INLINE ivec int4_weights(const char *group, int64_t k, int64_t column, ivec levels) {
    ivec pairs = load_bits(group + PANEL * (2 + k % 16) + column * 4);
    return look_up(levels, (k < 16 ? pairs : pairs >> 4) & 0x0f0f0f0f);
}

// Where many tiles read a panel, its levels are looked up once. Each group's scales are then followed by
// (8, PANEL, 4) bytes.
static void unpack_int4(const Product *t, char *to) {
    ivec levels = byte_table(t->levels);
    for (int64_t from = 0; from < t->K; from += GROUP, to += PANEL * (2 + GROUP)) {
        const char *at = t->w + bytes_of(INT4, from);
        memcpy(to, at, PANEL * 2);
        UNROLLED for (int32_t k = 0; k < GROUP; k += 4)
            UNROLLED for (int32_t column = 0; column < PANEL; column += LANES)
                store_bits(to + PANEL * (2 + k) + column * 4, int4_weights(at, k, column, levels));
    }
}

INLINE void int4_tile(int32_t rows, int32_t width, int32_t kind, int64_t column, Product t, Ahead *ahead) {
    Rows x = rows_of(t.x, rows, t.x_stride);
    ivec levels = byte_table(t.levels);
    if (!t.add_to_y) EACH_ROW EACH_VECTOR store(t.y + r * PANEL + v * LANES, all(0), LANES);
    int64_t offsets_stride = t.x_stride / SMALL_RUN;
    for (const char *at = t.w; t.K; t.K -= GROUP, at += PANEL * (2 + (kind == INT4 ? HALF_GROUP : GROUP))) {
        ivec sum[ROWS][WIDEST], earlier[ROWS][WIDEST], w[WIDEST];
        vec scales[WIDEST];
        prefetch(ahead, PANEL * (2 + HALF_GROUP));
        UNROLLED for (int32_t from = 0; from < GROUP; from += SMALL_RUN, t.offsets++) {
            EACH_ROW EACH_VECTOR sum[r][v] = all_ints(t.offsets[r * offsets_stride]);
            UNROLLED for (int32_t k = from; k < from + SMALL_RUN; k += 4) {
                at = opaque(at);
                EACH_VECTOR w[v] = kind == INT4 ? int4_weights(at, k, column + v * LANES, levels)
                                                : load_bits(at + PANEL * (2 + k) + (column + v * LANES) * 4);
                EACH_ROW {
                    Four inputs = load_four(row(&x, r) + k);
                    EACH_VECTOR sum[r][v] = dot_small(sum[r][v], w[v], inputs);
                }
            }
            EACH_VECTOR scales[v] = widen(at + (column + v * LANES) * 2);
            EACH_ROW EACH_VECTOR {
                ivec whole = from ? earlier[r][v] + small_total(sum[r][v]) : small_total(sum[r][v]);
                float *y = t.y + r * PANEL + v * LANES;
                if (from + SMALL_RUN < GROUP) earlier[r][v] = whole;
                else store(y, fused(as_floats(whole), scales[v], load(y, LANES)), LANES);
            }
        }
        advance(&x, rows, GROUP);
    }
}

// The tiles of a few rows, side by side. The fewer the rows, the wider a tile can be.
INLINE void tiles_of(int32_t rows, int32_t kind, Product t, int64_t twin, Ahead ahead) {
    t.twin = twin;  // so that the compiler sees where it is 0
    int32_t spare = kind == INT4 ? 5 : 2;  // registers, beside one for each sum and each vector of weights
    int32_t fits = (REGISTERS - spare) / (rows + 1);
    int32_t width = MIN(WIDEST, fits >= 8 && kind < INT4 ? 8 : fits >= 4 ? 4 : 2);
    ahead.pace = PARTS(ahead.pace * width, WIDEST);
#pragma GCC unroll 1
    for (int64_t column = 0; column < PANEL; column += width * LANES, t.y += width * LANES)
        if (kind >= INT4) int4_tile(rows, width, kind, column, t, &ahead);
        else if (kind == INT8) int8_tile(rows, width, column, t, &ahead);
        else if (kind == INT16) int16_tile(rows, width, column, t, &ahead);
        else float_tile(rows, width, kind, column, t, &ahead);
}

// A function for each kind of weight, with a case for each number of rows.
#define CASE(n, kind) else if (n <= ROWS && t->rows == n) tiles_of(MIN(n, ROWS), kind, *t, 0, ahead);
#define TILES(name, kind)                                                                      \
    static __attribute__((noinline)) void name(const Product *t, Ahead ahead) {                \
        if (kind < INT4 && t->twin) tiles_of(2, kind, *t, t->twin, ahead);                     \
        CASE(1, kind) CASE(2, kind) CASE(3, kind) CASE(4, kind) CASE(5, kind) CASE(6, kind)    \
        CASE(7, kind) CASE(8, kind) CASE(9, kind) CASE(10, kind) CASE(11, kind) CASE(12, kind) \
    }
TILES(float32_tiles, FLOAT32)
TILES(float16_tiles, FLOAT16)
TILES(int16_tiles, INT16)
TILES(int8_tiles, INT8)
TILES(int4_tiles, INT4)
TILES(unpacked_tiles, UNPACKED)

void multiply_panel(const Product *product) {
    Product t = *product;
    uint32_t tiles = PARTS(product->rows, ROWS);
    Ahead ahead = {t.ahead, PARTS(64, tiles)};
    _Alignas(64) char unpacked[t.kind == INT4 ? t.K / GROUP * PANEL * (2 + GROUP) : 1];
    if (t.kind == INT4 && tiles > 2) unpack_int4(product, unpacked), t.w = unpacked;
    for (uint32_t left = product->rows; left; left -= t.rows, tiles--) {
        t.rows = PARTS(left, tiles);  // equal shares, as a tile of few rows is slow
        if (t.kind == FLOAT32) float32_tiles(&t, ahead);
        else if (t.kind == FLOAT16) float16_tiles(&t, ahead);
        else if (t.kind == INT16) int16_tiles(&t, ahead);
        else if (t.kind == INT8) int8_tiles(&t, ahead);
        else if (t.w == unpacked) unpacked_tiles(&t, ahead);
        else int4_tiles(&t, ahead);
        t.x = (const char *)t.x + t.rows * t.x_stride * input_bytes(t.kind);
        t.y += t.rows * t.y_stride;
        if (t.kind == INT16) t.steps += t.rows * t.x_stride / GROUP;
        if (t.kind == INT4) t.offsets += t.rows * t.x_stride / SMALL_RUN;
        ahead.at += bytes_of(t.kind, t.K) * ahead.pace / 64;
    }
}
