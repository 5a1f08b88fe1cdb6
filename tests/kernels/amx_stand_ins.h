// AMX's instructions in plain C, after the pseudocode of Intel's manual, so that any CPU can run amx.c.
// As on the real one, to use a tile that this thread has not configured kills the process.
// TILES_REFUSED stands for a Linux that does not lend the tiles, and TILES_WRONG for a CPU that miscounts.

#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#if defined(__x86_64__)
#include <immintrin.h>
#endif

#define HAS_AMX
#ifndef TILES_REFUSED
#define TILES_REFUSED 0
#endif
#ifndef TILES_WRONG
#define TILES_WRONG 0
#endif

typedef union { uint8_t bytes[16][64]; uint32_t sums[16][16]; } Tile;
static _Thread_local Tile tile_registers[8];
static _Thread_local uint8_t tile_config[64];

static inline int32_t linux_lends_tiles(void) { return !TILES_REFUSED; }
static inline void configure_tiles(const uint8_t (*config)[64]) { memcpy(tile_config, config, 64); }

static inline Tile *tile_register(int t) {
    int is_whole = tile_config[0] == 1 && tile_config[16 + 2 * t] == 64 && tile_config[48 + t] == 16;
    if (TILES_REFUSED || !is_whole) abort();
    return &tile_registers[t];
}

static inline void tile_load(int t, const void *from, int64_t stride) {
    for (int r = 0; r < 16; r++) memcpy(tile_register(t)->bytes[r], (const char *)from + r * stride, 64);
}

static inline void tile_store(int t, void *to, int64_t stride) {
    for (int r = 0; r < 16; r++) memcpy((char *)to + r * stride, tile_register(t)->bytes[r], 64);
}

static inline void tile_dot(int to, int first, int second, int first_is_signed, int second_is_signed) {
    Tile *c = tile_register(to), *a = tile_register(first), *b = tile_register(second);
    for (int m = 0; m < 16; m++)
        for (int n = 0; n < 16; n++)
            for (int k = 0; k < 64 - TILES_WRONG; k++) {
                uint8_t x = a->bytes[m][k], w = b->bytes[k / 4][4 * n + k % 4];
                c->sums[m][n] += (first_is_signed ? (int8_t)x : x) * (second_is_signed ? (int8_t)w : w);
            }
}

#undef _tile_zero
#undef _tile_loadd
#undef _tile_stored
#undef _tile_dpbssd
#undef _tile_dpbsud
#undef _tile_dpbusd
#undef _tile_dpbuud
#define _tile_release() memset(tile_config, 0, 64)
#define _tile_zero(t) memset(tile_register(t), 0, sizeof(Tile))
#define _tile_loadd tile_load
#define _tile_stored tile_store
#define _tile_dpbssd(c, a, b) tile_dot(c, a, b, 1, 1)
#define _tile_dpbsud(c, a, b) tile_dot(c, a, b, 1, 0)
#define _tile_dpbusd(c, a, b) tile_dot(c, a, b, 0, 1)
#define _tile_dpbuud(c, a, b) tile_dot(c, a, b, 0, 0)
