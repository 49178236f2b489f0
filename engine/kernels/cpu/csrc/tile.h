// The GEMM micro-kernel: a few rows of x times a panel (two vectors) of outputs, summed in registers in input order.
// A reader hands it the panel's weights, one input at a time. Matrix products and attention differ only in that.
#pragma once
#include "lanes.h"

constexpr long PANEL = 2 * LANES;
constexpr long TILE_ROWS = LANES == 16 ? 12 : 6;  // their sums fill three quarters of the registers
constexpr long DEPTH = 256;  // the inputs in a block
constexpr long LINE_BYTES = 64;
constexpr long STRIDE = DEPTH + 16;  // between rows of x; a power of two would put them all in one set of the cache

// Prefetches a little of the next weights with each input, so that reading and arithmetic overlap.
struct Ahead {
    const char* at;
    long step;
    INLINE void advance(long bytes = LINE_BYTES) {
        UNROLL for (long line = 0; line < bytes; line += LINE_BYTES) __builtin_prefetch(at + line, 0, 2);
        at += step;
    }
};

// Reads a panel of unquantized weights.
template <class Stored> struct Dense {
    using Element = Stored;
    const Stored* weights;
    long depth, stride;
    Ahead ahead;

    template <class Use> INLINE void each(Use use) {
        const Stored* at = weights;
        _Pragma("GCC unroll 2") for (long input = 0; input < depth; input++, at += stride) {
            ahead.advance(PANEL * sizeof(Stored));
            use(input, load(at), load(at + LANES));
        }
    }
};

template <class Reader> INLINE Floats accumulate(Floats x, Floats weights, Floats sum) {
    if constexpr (INPUTS_IN<typename Reader::Element> == 2) {
#ifdef __AVX512BF16__
        return _mm512_dpbf16_ps(sum, (__m512bh)x, (__m512bh)weights);
#else
        sum = fused((Floats)((Words)x & 0xffff0000), (Floats)((Words)weights & 0xffff0000), sum);
        return fused((Floats)((Words)x << 16), (Floats)((Words)weights << 16), sum);
#endif
    } else {
        return fused(x, weights, sum);
    }
}

// Where a tile's sums start from and go to. A stride of 0 starts every row from the same numbers.
struct Sums {
    const float* from;
    long from_stride;
    float* to;
    long to_stride;
};

alignas(64) static const float ZEROS[PANEL] = {};

template <int ROWS, long APART, class Reader> __attribute__((noinline)) void tile_of(const float* x, const Reader& given, const Sums& sums) {
    Reader reader = given;  // passed by value, it would be copied in wide pieces, which wait for the last tile's stores
    Floats low[ROWS], high[ROWS];
    UNROLL for (int row = 0; row < ROWS; row++) {
        low[row] = load(sums.from + row * sums.from_stride);
        high[row] = load(sums.from + row * sums.from_stride + LANES);
    }
    reader.each([&](long input, Floats first, Floats second) INLINED {
        UNROLL for (int row = 0; row < ROWS; row++) {
            Floats value = all(x[row * APART + input]);
            low[row] = accumulate<Reader>(value, first, low[row]);
            high[row] = accumulate<Reader>(value, second, high[row]);
        }
    });
    float* to = sums.to;
    long stride = sums.to_stride;
    UNROLL for (int row = 0; row < ROWS; row++) {
        write(to + row * stride, low[row]);
        write(to + row * stride + LANES, high[row]);
    }
}

template <int MOST = TILE_ROWS, long APART = STRIDE, class Reader>
INLINE void tile(long rows, const float* x, const Reader& reader, const Sums& sums) {
    if (rows == MOST) tile_of<MOST, APART>(x, reader, sums);
    else if constexpr (MOST > 1) tile<MOST - 1, APART>(rows, x, reader, sums);
}

// How many elements lie between the weights, and between the sums, of one stream and the next.
struct Spacing { long weights, from, to; };

// As `tile_of`, for STREAMS panels of unquantized weights at once. Few rows only wait for memory, and a core reads
// several distant places a third faster than one.
template <int ROWS, int STREAMS, long APART, class Stored>
__attribute__((noinline)) void streamed_tile(const float* x, const Stored* weights, long depth, const Sums& sums, Spacing spacing) {
    constexpr long AHEAD_BYTES = 1024;
    Floats own[STREAMS][ROWS][2];
    UNROLL for (int stream = 0; stream < STREAMS; stream++)
        UNROLL for (int row = 0; row < ROWS; row++)
            UNROLL for (int half = 0; half < 2; half++)
                own[stream][row][half] = load(sums.from + stream * spacing.from + row * sums.from_stride + half * LANES);
    for (long input = 0; input < depth; input++, weights += PANEL) {
        UNROLL for (int stream = 0; stream < STREAMS; stream++) {
            const Stored* at = weights + stream * spacing.weights;
            Ahead{(const char*)at + AHEAD_BYTES}.advance(PANEL * sizeof(Stored));
            UNROLL for (int half = 0; half < 2; half++) {
                Floats loaded = load(at + half * LANES);
                UNROLL for (int row = 0; row < ROWS; row++)
                    own[stream][row][half] = accumulate<Dense<Stored>>(all(x[row * APART + input]), loaded, own[stream][row][half]);
            }
        }
    }
    float* to = sums.to;
    long stride = sums.to_stride;
    UNROLL for (int stream = 0; stream < STREAMS; stream++)
        UNROLL for (int row = 0; row < ROWS; row++)
            UNROLL for (int half = 0; half < 2; half++) write(to + stream * spacing.to + row * stride + half * LANES, own[stream][row][half]);
}
