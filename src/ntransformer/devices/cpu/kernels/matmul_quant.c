// products[t][r] = sum_k W[r, k] * x[t, k] for one tile of a quantized matrix.
// Layout: W in GGUF blocks at any address, a row to a lane; x as Slabs.
// Split:  for one token, each block is multiplied as it is decoded. For more, SLAB columns are
//         unpacked to two Panels, which stay in L1 while all tokens pass, four at a time.
// Needs:  columns a multiple of the block size.
// Limit:  memory bandwidth for one token, the integer multipliers for many.
#include "decode_iq.h"
#include "decode_k.h"
#include "decode_small.h"
#include "types.h"

typedef void Decoder(Sink *sink);
typedef void Unpacker(const uint8_t *const rows[LANES], const uint8_t *const ahead[LANES],
                      size_t step, int slab, int columns, Panel *panel);

enum { TOKENS_AT_ONCE = 4 };

INLINE int blocks_in(Format format, int slab, int columns) {
    return is_small(format) ? MIN(SLAB, columns - slab * SLAB) / format.size : 1;
}

INLINE Sink sink_for(Format format, const uint8_t *const *rows, const uint8_t *const *ahead,
                     size_t step, int slab, int block, Panel *panel) {
    size_t at = ((size_t)slab * (SLAB / format.size) + block) * format.bytes;
    return (Sink){format, rows, at, block, ahead, slab * step, .panel = panel};
}

INLINE void unpack(Format format, Decoder *decode, const uint8_t *const *rows,
                   const uint8_t *const *ahead, size_t step, int slab, int columns,
                   Panel *restrict panel) {
    for (int block = 0; block < blocks_in(format, slab, columns); block++) {
        Sink sink = sink_for(format, rows, ahead, step, slab, block, panel);
        decode(&sink);
    }
}

INLINE vf multiply_one(Format format, Decoder *decode, const Tile *tile, int half) {
    const uint8_t *const *rows = tile->rows + half * LANES;
    const uint8_t *const *ahead = tile->ahead.starts + half * LANES;
    vf sum = {0};
    for (int slab = 0; slab * SLAB < tile->columns; slab++) {
        for (int block = 0; block < blocks_in(format, slab, tile->columns); block++) {
            Panel scales;
            Sink sink = sink_for(format, rows, ahead, tile->ahead.step, slab, block, &scales);
            sink.multiplies = true;
            sink.x = tile->slabs + slab * tile->slab_stride;
            decode(&sink);
            sum = add_block(format, &scales, block, sink.x, sink.dot, sum);
        }
    }
    return sum;
}

// Sixteen registers hold the runs and little more. Unless told, the compiler would rather keep the
// dots there, and whatever of the panels it can load early, and spill the runs.
INLINE void leave_in_memory(void *dots) {
    if (LANES < 16) __asm__ volatile("" : : "r"(dots) : "memory");
}

// Adds one group of weights to the dots of `tokens` tokens.
INLINE void multiply_group(Format format, const Panel panels[2], size_t group, const Slab *x,
                           int tokens, vi dots[][2]) {
    int words = format.group / 4, length = run_length(format);
    vu runs[TOKENS_AT_ONCE][2] = {0};
    UNROLL for (int word = 0; word < words; word++) {
        size_t at = group * words + word;
        vu codes[2] = {held(panels[0].codes[at]), held(panels[1].codes[at])};
        UNROLL for (int t = 0; t < tokens; t++) {
            UNROLL for (int half = 0; half < 2; half++)
                runs[t][half] = extend_run(format, runs[t][half], codes[half], x + t, group, word);
            if ((word + 1) % length) continue;
            UNROLL for (int half = 0; half < 2; half++)
                dots[t][half] = add_run(format, &panels[half], group, runs[t][half], dots[t][half]);
        }
        if (format.size > 32 && length > 1 && (word + 1) % length == 0) leave_in_memory(dots);
    }
}

// One group's share of the prefetches that `look_ahead` leaves out. Without them, memory would
// stand idle while a few tokens are multiplied, and the two times would add up.
INLINE void prefetch_odd_rows(Format format, const Tile *tile, int slab, unsigned group) {
    int groups = SLAB / format.group, each = CEIL_DIV(LANES, groups), every = groups * each / LANES;
    size_t bytes = SLAB / format.size * format.bytes, at = slab * tile->ahead.step;
    if (group % every) return;
    UNROLL for (int i = 0; i < each; i++)
        prefetch(tile->ahead.starts[2 * (group / every * each + i) + 1] + at, bytes);
}

INLINE void multiply_panels(Format format, const Panel panels[2], const Tile *tile, int slab,
                            int first, int tokens, vf products[][2]) {
    const Slab *x = tile->slabs + slab * tile->slab_stride + first;
    int groups = format.size / format.group, blocks = blocks_in(format, slab, tile->columns);
    products += first;
    ROLLED for (int block = 0; block < blocks; block++) {
        vi dots[TOKENS_AT_ONCE][2];
        UNROLL for (int t = 0; t < tokens; t++) dots[t][0] = dots[t][1] = (vi){0};
        ROLLED for (int group = block * groups; group < (block + 1) * groups; group++) {
            if (tokens > 1 && !first) prefetch_odd_rows(format, tile, slab, group);
            multiply_group(format, panels, group, x, tokens, dots);
        }
        UNROLL for (int t = 0; t < tokens; t++) {
            UNROLL for (int half = 0; half < 2; half++)
                products[t][half] = add_block(format, &panels[half], block, x + t, dots[t][half],
                                              products[t][half]);
        }
    }
}

INLINE void multiply_many(Format format, Unpacker *unpack_slab, const Tile *tile,
                          vf products[][2]) {
    memset(products, 0, tile->tokens * sizeof *products);
    for (int slab = 0; slab * SLAB < tile->columns; slab++) {
        Panel panels[2];
        for (int half = 0; half < 2; half++)
            unpack_slab(tile->rows + half * LANES, tile->ahead.starts + half * LANES,
                        tile->ahead.step, slab, tile->columns, &panels[half]);
        int t = 0;
        for (; t + TOKENS_AT_ONCE <= tile->tokens; t += TOKENS_AT_ONCE)
            multiply_panels(format, panels, tile, slab, t, TOKENS_AT_ONCE, products);
        UNROLL for (int left = 1; left < TOKENS_AT_ONCE; left++)
            if (t + left == tile->tokens)
                multiply_panels(format, panels, tile, slab, t, left, products);
    }
}

#define DEFINE_TYPE(name, code, ...)                                                           \
    static __attribute__((noinline)) void unpack_##name(                                       \
        const uint8_t *const rows[LANES], const uint8_t *const ahead[LANES], size_t step,      \
        int slab, int columns, Panel *panel) {                                                 \
        unpack((Format){__VA_ARGS__}, decode_##name, rows, ahead, step, slab, columns, panel); \
    }                                                                                          \
    static vf multiply_one_##name(const Tile *tile, int half) {                                \
        return multiply_one((Format){__VA_ARGS__}, decode_##name, tile, half);                 \
    }                                                                                          \
    static void multiply_many_##name(const Tile *tile, vf products[][2]) {                     \
        multiply_many((Format){__VA_ARGS__}, unpack_##name, tile, products);                   \
    }
QUANT_TYPES(DEFINE_TYPE)

#define LIST_TYPE(name, code, ...) \
    [code] = {{__VA_ARGS__}, unpack_##name, multiply_one_##name, multiply_many_##name},
const Type ISA(quant_types)[TYPE_CODES] = {QUANT_TYPES(LIST_TYPE)};
