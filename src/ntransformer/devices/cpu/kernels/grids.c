// Derives grids.h's tables from the format's own.
#include "grids.h"

#include <stdbool.h>

#define TABLE static const
#include "../../codebooks.h"

Grids grids;

// Returns how many distinct values the table holds, and lists them in `levels` by rank.
static int pack(Grid *grid, const void *table, int bytes, int width, int levels[8]) {
    const int8_t *values = table;
    bool used[256] = {false};
    uint32_t ranks[256];
    int count = 0;
    for (int i = 0; i < bytes; i++) used[values[i] + 128] = true;
    for (int i = 0; i < 256; i++) {
        ranks[i] = (uint32_t)count;
        if (used[i]) levels[count++] = i - 128;
    }
    for (int i = 0; i < bytes; i++) {
        int j = i % width;
        grid->entries[i / width] |= 2 * ranks[values[i] + 128] << (j % 4 * 8 + j / 4 * 4);
    }
    return count;
}

static void pack_signed(Grid *grid, const void *table, int bytes, int width, int offset) {
    int levels[8], count = pack(grid, table, bytes, width, levels);
    for (int i = 0; i < 2 * count; i++)
        grid->codes[i] = (uint8_t)(offset + (i % 2 ? -levels[i / 2] : levels[i / 2]));
}

// IQ1's sign is that of an eighth added to the value, so its codes count in eighths.
static void pack_shifted(Grid *grid, const void *table, int bytes) {
    int levels[8], count = pack(grid, table, bytes, 8, levels);
    for (int i = 0; i < 2 * count; i++)
        grid->codes[i] = (uint8_t)(IQ1_OFFSET + 8 * levels[i / 2] + (i % 2 ? -1 : 1));
}

static void add_offset(uint8_t codes[16], const uint32_t words[4], int offset) {
    for (int i = 0; i < 16; i++) codes[i] = (uint8_t)((words[i / 4] >> i % 4 * 8) + offset);
}

__attribute__((constructor)) static void fill_grids(void) {
    pack_shifted(&grids.iq1, iq1_grid, sizeof iq1_grid);
    pack_signed(&grids.iq2_xxs, iq2_xxs_grid, sizeof iq2_xxs_grid, 8, IQ2_OFFSET);
    pack_signed(&grids.iq2_xs, iq2_xs_grid, sizeof iq2_xs_grid, 8, IQ2_OFFSET);
    pack_signed(&grids.iq2_s, iq2_s_grid, sizeof iq2_s_grid, 8, IQ2_OFFSET);
    pack_signed(&grids.iq3_xxs, iq3_xxs_grid, sizeof iq3_xxs_grid, 4, IQ3_XXS_OFFSET);
    pack_signed(&grids.iq3_s, iq3_s_grid, sizeof iq3_s_grid, 4, IQ3_S_OFFSET);
    const uint32_t iq4[] = {IQ4_VALUES_0, IQ4_VALUES_1, IQ4_VALUES_2, IQ4_VALUES_3};
    const uint32_t mxfp4[] = {MXFP4_VALUES_0, MXFP4_VALUES_1, MXFP4_VALUES_2, MXFP4_VALUES_3};
    add_offset(grids.iq4, iq4, 128);
    add_offset(grids.mxfp4, mxfp4, MXFP4_OFFSET);
}
