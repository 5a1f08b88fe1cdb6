// The INT16 product on Intel's AMX, which multiplies tiles of 16 rows by 64 bytes. It knows only bytes, so with
// x = 256 xh + xl, where xh is signed and xl is not:
//
//     x . w  =  65536 xh . wh  +  256 (xh . wl + xl . wh)  +  xl . wl
//
// The parts may wrap around, but the whole fits 32 bits. So the sum is exact, and has the bits of tiles.c's.
// Panels are the same as on any CPU: a slice of one is split into bytes once for a whole band of rows.

#include "linear.h"

// The tests define HAS_AMX themselves, with plain C in place of these two functions and of the instructions.
#if defined(__AMX_INT8__) && defined(__AVX512BW__) && defined(__linux__) && !defined(HAS_AMX) && !defined(NO_AMX)
#define HAS_AMX
#include <sys/syscall.h>
#include <unistd.h>

// A process that uses the tiles without asking is killed. These are ARCH_REQ_XCOMP_PERM and XFEATURE_XTILEDATA.
INLINE int32_t linux_lends_tiles(void) { return syscall(SYS_arch_prctl, 0x1023, 18) == 0; }

// gcc 12's intrinsic for this declares that it reads only 8 of the bytes.
INLINE void configure_tiles(const uint8_t (*config)[64]) { __asm__ volatile("ldtilecfg %0" ::"m"(*config) : "memory"); }
#endif

int32_t uses_amx;  // set as the library is loaded

int32_t runs_on_amx(int32_t kind, int32_t N) { return uses_amx && kind == INT16 && N >= AMX_ROWS; }

#if defined(HAS_AMX)

enum { LINE = 64, COLUMNS = LINE / 4 };  // bytes in a row of a tile; outputs in a tile of weights or of sums
typedef uint32_t words __attribute__((vector_size(sizeof(ivec))));  // unsigned, so that they may wrap around
typedef struct { _Alignas(64) char high[AMX_ROWS][LINE], low[AMX_ROWS][LINE]; } Weights;  // 64 inputs by 16 outputs
#define FENCE __asm__ volatile("" ::: "memory")  // gcc 12 does not know what the tile instructions read and write

// From two lines of int16s to a line of their high bytes and one of their low bytes. It shuffles the inputs, which
// changes no sum, as it does so alike for x and w.
INLINE void split(const char *first, const char *second, char *high, char *low) {
    UNROLLED for (int32_t i = 0; i < LINE; i += sizeof(words)) {
        words a = (words)load_bits(first + i), b = (words)load_bits(second + i);
        store_bits(high + i, (ivec)((a >> 8 & 0x00ff00ff) | (b & 0xff00ff00)));
        store_bits(low + i, (ivec)((a & 0x00ff00ff) | (b << 8 & 0xff00ff00)));
    }
}

// A row's codes, in place.
void split_for_amx(int16_t *codes, int64_t K) {
    for (char *at = (char *)codes; at < (char *)(codes + K); at += 2 * LINE) split(at, at + LINE, at, at + LINE);
}

// In each thread and at each call, as PyTorch configures and releases the same tiles.
void start_amx(void) {
    _Alignas(64) uint8_t config[64] = {1};
    for (int32_t tile = 0; tile < 8; tile++) config[16 + 2 * tile] = LINE, config[48 + tile] = AMX_ROWS;
    configure_tiles(&config);
}

void stop_amx(void) { _tile_release(); }

// A tile's four parts wait here while the next tile is multiplied, so that AMX and the vector units work side by side.
typedef struct {
    _Alignas(64) char parts[4][AMX_ROWS][LINE];
    int64_t row, column, skipped;  // where the tile lies in y, and how many of its rows another tile has
} Waiting;

INLINE void add_rows(const Product *t, const Waiting *tile, Range rows) {
    for (int64_t r = MAX(rows.from, tile->skipped); r < rows.to; r++)
        UNROLLED for (int32_t i = 0; i < COLUMNS; i += LANES) {
            words part[4];
            UNROLLED for (int32_t p = 0; p < 4; p++) part[p] = (words)load_bits(tile->parts[p][r] + 4 * i);
            words sum = (((part[0] << 8) + part[1] + part[2]) << 8) + part[3];
            int64_t n = tile->row + r;
            add_group(t->y + n * PANEL + tile->column + i, (ivec)sum, t->steps[n * (t->x_stride / GROUP)], t->add_to_y);
        }
}

// As multiply_panel, for at least AMX_ROWS rows that split_for_amx has split.
void multiply_panel_on_amx(const Product *product) {
    const Product t = *product;
    int64_t runs = t.K / AMX_INPUTS, stride = 2 * t.x_stride;
    Weights w[PANEL / COLUMNS][INT16_GROUP / AMX_INPUTS];
    for (int64_t run = 0; run < runs; run++)
        for (int64_t r = 0; r < AMX_ROWS; r++)
            UNROLLED for (int32_t half = 0; half < PANEL / COLUMNS; half++) {
                const char *pairs = t.w + bytes_of(INT16, run * AMX_INPUTS + 2 * r) + half * LINE;
                split(pairs, pairs + bytes_of(INT16, AMX_INPUTS / 2), w[half][run].high[r], w[half][run].low[r]);
            }
    FENCE;

    const char *ahead = t.ahead;
    int64_t lines = PARTS(bytes_of(INT16, AMX_INPUTS) / LINE, PARTS(t.rows, AMX_ROWS) * PANEL / COLUMNS);
    int64_t rows_a_run = PARTS(AMX_ROWS, runs);
    Waiting waiting;
    waiting.row = waiting.column = 0, waiting.skipped = AMX_ROWS;
    for (int64_t n = 0; n < t.rows; n += AMX_ROWS)
        for (int32_t half = 0; half < PANEL / COLUMNS; half++) {
            int64_t row = MIN(n, t.rows - AMX_ROWS);  // the last tile overlaps the one before, and so stays within x
            const char *x = (const char *)t.x + row * stride;
            _tile_zero(0); _tile_zero(1); _tile_zero(2); _tile_zero(3);
            for (int64_t run = 0; run < runs; run++, x += 2 * LINE) {
                _tile_loadd(4, x, stride);
                _tile_loadd(6, w[half][run].high, LINE);
                _tile_dpbssd(0, 4, 6);
                _tile_loadd(7, w[half][run].low, LINE);
                _tile_dpbsud(1, 4, 7);
                _tile_loadd(5, x + LINE, stride);
                _tile_dpbusd(2, 5, 6);
                _tile_dpbuud(3, 5, 7);
                for (int64_t i = 0; i < lines; i++, ahead += LINE) __builtin_prefetch(ahead, 0, 2);
                add_rows(&t, &waiting, (Range){run * rows_a_run, MIN((run + 1) * rows_a_run, AMX_ROWS)});
            }
            FENCE;
            _tile_stored(0, waiting.parts[0], LINE); _tile_stored(1, waiting.parts[1], LINE);
            _tile_stored(2, waiting.parts[2], LINE); _tile_stored(3, waiting.parts[3], LINE);
            FENCE;
            waiting.row = row, waiting.column = half * COLUMNS, waiting.skipped = n - row;
        }
    add_rows(&t, &waiting, (Range){0, AMX_ROWS});
}

// AMX is used only if it gives the bits of the vector tile for one small product.
__attribute__((constructor)) static void try_amx(void) {
    enum { N = AMX_ROWS + 3, K = 2 * AMX_INPUTS };
    int16_t x[N * K], w[K * PANEL];
    float steps[N * K / GROUP], expected[N * PANEL], found[N * PANEL];
    for (int32_t i = 0; i < N * K; i++) x[i] = i * i % 8191 - 4095, steps[i / GROUP] = i;
    for (int32_t i = 0; i < K * PANEL; i++) w[i] = i * i % 8179 - 4089;
    Product product = {.kind = INT16, .rows = N, .K = K, .x = x, .w = (char *)w, .y = expected, .steps = steps,
                       .x_stride = K, .w_stride = PANEL, .y_stride = PANEL, .ahead = (char *)w};
    if (!linux_lends_tiles()) return;
    multiply_panel(&product);
    product.y = found;
    split_for_amx(x, N * K);
    start_amx();
    multiply_panel_on_amx(&product);
    stop_amx();
    uses_amx = memcmp(found, expected, sizeof found) == 0;
}

#else  // runs_on_amx says no, so none of these is called
void split_for_amx(int16_t *codes, int64_t K) { (void)codes, (void)K; }
void start_amx(void) {}
void multiply_panel_on_amx(const Product *product) { (void)product; }
void stop_amx(void) {}
#endif
