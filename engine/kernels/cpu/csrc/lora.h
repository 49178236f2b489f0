// Adds each row's own LoRA adapter to a linear layer's result. engine/kernels/lora.py describes the tables.
// A decode uses each of an adapter's weights once, so both matrices are read in sequence and prefetched.
#pragma once
#include "tile.h"

constexpr long LORA_ROWS = 12;
constexpr long SHRUNK_RANKS = 4, EXPANDED_RANKS = 8;  // those that are multiplied together
constexpr long RANK_BLOCK = 64;
constexpr long WIDTH_MULTIPLE = 16;
constexpr long LORA_AHEAD_BYTES = 24 << 10;
constexpr long LORA_READING_COST = 6;  // reading a delta from memory takes about as long as multiplying this many rows by it

struct Delta {
    const void *a, *b;
    const float *scales, *offsets;
    long rank, first, outputs;
};

struct LoraTile { int32_t slot, count, rows[LORA_ROWS]; };

struct Lora {
    const float* x;
    long inputs;
    float* out;
    long out_stride;
    const Delta* deltas;  // [parts, slots]
    long parts, slots;
    Format format;
    const LoraTile* tiles;
    long tile_count;
};

typedef float Shrunk[RANK_BLOCK];  // one row's x @ a.T

// Multiplies a few rows of x by a few rows of `a`.
template <int ROWS, class Stored>
__attribute__((noinline)) void shrink(const float* const* x, long inputs, const Stored* a, long stride, Shrunk* to, long rank) {
    constexpr long BYTES = SHRUNK_RANKS * LANES * sizeof(Stored);
    Ahead ahead{(const char*)a + LORA_AHEAD_BYTES, BYTES};
    Floats sums[ROWS][SHRUNK_RANKS] = {};
    auto add = [&](long at, long count) INLINED {
        ahead.advance(BYTES);
        Floats values[ROWS];
        UNROLL for (int row = 0; row < ROWS; row++) values[row] = load_some(x[row] + at, count);
        UNROLL for (int each = 0; each < SHRUNK_RANKS; each++) {
            Floats weights = load(a + each * stride + at);
            UNROLL for (int row = 0; row < ROWS; row++) sums[row][each] = fused(values[row], weights, sums[row][each]);
        }
    };
    long at = 0;
    for (; at + LANES <= inputs; at += LANES) add(at, LANES);
    if (at < inputs) add(at, inputs - at);
    UNROLL for (int row = 0; row < ROWS; row++)
        UNROLL for (int each = 0; each < SHRUNK_RANKS; each++) to[row][rank + each] = total(sums[row][each]);
}

// Adds a few rows of `b`, weighted, to each row of `out`.
template <class Stored>
__attribute__((noinline)) void expand(const Shrunk* from, long rank, const Stored* b, long stride, float* const* out, long rows, long outputs) {
    constexpr long BYTES = EXPANDED_RANKS * LANES * sizeof(Stored);
    Ahead ahead{(const char*)b + LORA_AHEAD_BYTES, BYTES};
    auto add = [&](long at, long count) INLINED {
        ahead.advance(BYTES);
        Floats weights[EXPANDED_RANKS];
        UNROLL for (int each = 0; each < EXPANDED_RANKS; each++) weights[each] = load(b + each * stride + at);
        for (long row = 0; row < rows; row++) {
            Floats sum = load_some(out[row] + at, count);
            UNROLL for (int each = 0; each < EXPANDED_RANKS; each++) sum = fused(all(from[row][rank + each]), weights[each], sum);
            write_some(out[row] + at, sum, count);
        }
    };
    long at = 0;
    for (; at + LANES <= outputs; at += LANES) add(at, LANES);
    if (at < outputs) add(at, outputs - at);
}

template <class Stored> void add_delta(const Lora& op, const LoraTile& tile, const Delta& delta) {
    const float* x[LORA_ROWS];
    float* out[LORA_ROWS];
    for (long row = 0; row < tile.count; row++) {
        x[row] = op.x + tile.rows[row] * op.inputs;
        out[row] = op.out + tile.rows[row] * op.out_stride + delta.first;
    }
    long a_stride = ceiling(op.inputs, WIDTH_MULTIPLE) * WIDTH_MULTIPLE;
    long b_stride = ceiling(delta.outputs, WIDTH_MULTIPLE) * WIDTH_MULTIPLE;
    Shrunk shrunk[LORA_ROWS];
    for (long first = 0; first < delta.rank; first += RANK_BLOCK) {
        long ranks = std::min(RANK_BLOCK, delta.rank - first);
        for (long row = 0; row < tile.count; row += 3) {
            long left = tile.count - row;
            auto shrink_rows = left == 1 ? shrink<1, Stored> : left == 2 ? shrink<2, Stored> : shrink<3, Stored>;
            for (long rank = 0; rank < ranks; rank += SHRUNK_RANKS)
                shrink_rows(x + row, op.inputs, (const Stored*)delta.a + (first + rank) * a_stride, a_stride, shrunk + row, rank);
        }
        for (long rank = 0; rank < ranks; rank += EXPANDED_RANKS)
            expand(shrunk, rank, (const Stored*)delta.b + (first + rank) * b_stride, b_stride, out, tile.count, delta.outputs);
    }
    for (long row = 0; delta.scales && row < tile.count; row++)
        for (long at = 0, left = delta.outputs; left > 0; at += LANES, left -= LANES) {
            Floats scaled = fused(load_some(out[row] + at, left), load_some(delta.scales + at, left), load_some(delta.offsets + at, left));
            write_some(out[row] + at, scaled, left);
        }
}

// Each tile's deltas are lined up, and each thread takes a stretch of equal cost.
inline void run(const Lora& op) {
    auto each_delta = [&](auto use) {
        for (const LoraTile* tile = op.tiles; tile < op.tiles + op.tile_count && tile->count; tile++)
            for (long part = 0; part < op.parts; part++) {
                const Delta& delta = op.deltas[part * op.slots + tile->slot];
                if (delta.rank) use(*tile, delta, (tile->count + LORA_READING_COST) * delta.rank * (op.inputs + delta.outputs));
            }
    };
    long all_costs = 0, before = 0;
    each_delta([&](const LoraTile&, const Delta&, long cost) { all_costs += cost; });
    Range own = own_part(all_costs);
    each_delta([&](const LoraTile& tile, const Delta& delta, long cost) {
        long middle = before + cost / 2;
        before += cost;
        if (middle < own.start || middle >= own.end) return;
        if (op.format == FLOAT32) add_delta<float>(op, tile, delta);
        else if (op.format == FLOAT16) add_delta<Half>(op, tile, delta);
        else add_delta<Brain>(op, tile, delta);
    });
}
