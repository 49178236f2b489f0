// Causal paged attention with an online softmax. For one KV head a page holds its keys as [head size][token] and its
// values as [token][head size], so tile.h reads both in place. With BFLOAT16_PAIRS, an element holds two neighbouring
// dimensions of a key, or one dimension of two neighbouring tokens' values.
#pragma once
#include "tile.h"

constexpr long PAGE = 32;

struct Attention {
    const float* q;
    long q_stride;
    float* out;
    const void *keys, *values;
    Format format;
    const int32_t* table;
    long table_stride;
    const int32_t* runs;  // for each sequence's chunk: [first token, tokens, row of the page table]
    long run_count;
    const int32_t* lengths;  // each token's context length, counting itself
    long heads, kv_heads, size, window;
    double scale, cap;
};

constexpr long PAGES_AT_ONCE = DEPTH / PAGE;
constexpr long QUERIES_AT_ONCE = 96;

// Reads values across pages. A panel may reach past the head's size: those sums are never used, and the pool has
// slack at its end.
template <class Stored> struct Values {
    using Element = Stored;
    static constexpr long ROWS = PAGE / INPUTS_IN<Stored>;
    const Stored* const* pages;
    const Stored* const* next_keys;
    long offset, size, depth;

    template <class Use> INLINE void each(Use use) {
        for (long page = 0; page * ROWS < depth; page++) {
            Ahead ahead{(const char*)(next_keys[page] + offset), size * (long)sizeof(Stored)};
            Dense<Stored>{pages[page] + offset, std::min(ROWS, depth - page * ROWS), size, ahead}.each(
                [&](long token, Floats first, Floats second) INLINED { use(page * ROWS + token, first, second); });
        }
    }
};

// One query's online softmax: `best` is its highest score so far, and `mass` its sum of exponentials.
struct Query {
    long from, until;  // the positions that it attends to
    float best, mass;
    float* out;
};

// Turns the scores of positions from `start` on into weights, and scales the sums so far to match.
template <class Stored> void weigh(const Attention& op, Query& query, float* scores, long start, long count, float* sums) {
    Floats best = all(query.best), mass = {};
    for (long at = 0; at < count; at += LANES) {
        Floats score = load(scores + at);
        if (op.cap) score = hyperbolic_tangent(score / (float)op.cap) * (float)op.cap;
        if (start + at < query.from || start + at + LANES > query.until) {
            Ints position = lane_numbers() + (int)(start + at);
            score = (position >= (int)query.from) & (position < (int)query.until) ? score : all(-INFINITY);
        }
        write(scores + at, score);
        best = larger(score, best);
    }
    float top = largest(best);
    for (long at = 0; at < count; at += LANES) {
        Floats weight = exponential(load(scores + at) - top);
        put<Stored>(scores, at, weight);
        mass += weight;
    }
    if (top != query.best) {
        Floats shrink = exponential(all(query.best - top));
        for (long at = 0; at < op.size; at += LANES) write(sums + at, load(sums + at) * shrink);
        query.best = top, query.mass *= shrink[0];
    }
    query.mass += total(mass);
}

// Computes attention for some of a chunk's queries that share a KV head. They are numbered by token, then by head.
template <class Stored> void attend(const Attention& op, const int32_t* run, long kv_head, Range numbers) {
    alignas(64) float q[QUERIES_AT_ONCE * STRIDE], sums[QUERIES_AT_ONCE * STRIDE], scores[TILE_ROWS * STRIDE];
    Query queries[QUERIES_AT_ONCE];
    long sharers = op.heads / op.kv_heads, count = numbers.end - numbers.start, size = op.size;
    for (long row = 0; row < count; row++) {
        long token = run[0] + (numbers.start + row) / sharers, head = kv_head * sharers + (numbers.start + row) % sharers;
        long length = op.lengths[token], from = op.window ? std::max(length - op.window, 0L) : 0;
        queries[row] = {from, length, -1e30f, 0, op.out + (token * op.heads + head) * size};
        for (long at = 0; at < size; at += LANES)
            put<Stored>(q + row * STRIDE, at, load_some(op.q + token * op.q_stride + head * size + at, size - at) * (float)op.scale);
        memset(sums + row * STRIDE, 0, ceiling(size, PANEL) * PANEL * sizeof(float));
    }
    const int32_t* table = op.table + run[2] * op.table_stride;
    long until = queries[count - 1].until, last_page = (until - 1) / PAGE, tiles = ceiling(count, TILE_ROWS);
    for (long start = queries[0].from / DEPTH * DEPTH; start < until; start += DEPTH) {
        const Stored *keys[2 * PAGES_AT_ONCE], *values[2 * PAGES_AT_ONCE];
        for (long index = 0; index < 2 * PAGES_AT_ONCE; index++) {
            long at = (table[std::min(start / PAGE + index, last_page)] * op.kv_heads + kv_head) * PAGE * size / INPUTS_IN<Stored>;
            keys[index] = (const Stored*)op.keys + at, values[index] = (const Stored*)op.values + at;
        }
        for (long index = 0; index < tiles; index++) {
            auto [first, end] = part_of(count, index, tiles);
            long depth = std::min(DEPTH, queries[end - 1].until - start);
            for (long at = 0; at < depth; at += PANEL) {
                Ahead ahead{(const char*)(values[at / PAGE] + at % PAGE), PAGE * sizeof(Stored)};
                Dense<Stored> reader{keys[at / PAGE] + at % PAGE, size / INPUTS_IN<Stored>, PAGE, ahead};
                tile(end - first, q + first * STRIDE, reader, {ZEROS, 0, scores + at, STRIDE});
            }
            for (long row = first; row < end; row++)
                weigh<Stored>(op, queries[row], scores + (row - first) * STRIDE, start, depth, sums + row * STRIDE);
            for (long at = 0; at < size; at += PANEL) {
                float* own = sums + first * STRIDE + at;
                Values<Stored> reader{values, keys + PAGES_AT_ONCE, at, size, ceiling(depth, INPUTS_IN<Stored>)};
                tile(end - first, scores, reader, {own, STRIDE, own, STRIDE});
            }
        }
    }
    for (long row = 0; row < count; row++)
        for (long at = 0; at < size; at += LANES)
            write_some(queries[row].out + at, load(sums + row * STRIDE + at) / queries[row].mass, size - at);
}

inline void run(const Attention& op) {
    // One KV head at a time, so that pages which several sequences share are still in the cache for the next.
#pragma omp for schedule(dynamic) nowait
    for (long unit = 0; unit < op.kv_heads * op.run_count; unit++) {
        const int32_t* run = op.runs + 3 * (op.run_count - 1 - unit % op.run_count);  // the longest tend to be last
        long queries = run[1] * op.heads / op.kv_heads, parts = ceiling(queries, QUERIES_AT_ONCE);
        for (long part = 0; part < parts; part++)
            with_type(op.format, [&](auto* type) {
                attend<std::remove_pointer_t<decltype(type)>>(op, run, unit / op.run_count, part_of(queries, part, parts));
            });
    }
}
