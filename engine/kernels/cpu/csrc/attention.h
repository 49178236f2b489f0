// Causal paged attention with an online softmax. For one KV head a page holds its keys as [head size][token] and its
// values as [token][head size], so tile.h reads both in place. With BFLOAT16_PAIRS, an element holds two neighbouring
// dimensions of a key, or one dimension of two neighbouring tokens' values. A page of latents (MLA) holds only keys.
#pragma once
#include <vector>

#include "tile.h"

constexpr long PAGE = 32;
constexpr long LARGEST_HEAD = 576;  // as in engine/attention/cpu.py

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
    const float* sinks;  // one logit for each head, or null
    long latent_size;  // a value is this many leading numbers of its key; 0 if `values` holds them

    long value_size() const { return latent_size ? latent_size : size; }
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

// Returns one dimension of the keys of LANES tokens, from `token` of a page on.
template <class Stored> INLINE Floats key_dimension(const Stored* page, long dimension, long token) {
    Floats loaded = load(page + dimension / INPUTS_IN<Stored> * PAGE + token);
    if constexpr (INPUTS_IN<Stored> == 1) return loaded;
    else return (Floats)(dimension % 2 ? (Words)loaded & 0xffff0000 : (Words)loaded << 16);
}

// Transposes a square of floats, by swapping ever smaller blocks across its diagonal.
template <int APART = LANES / 2> INLINE void transpose(Floats* rows) {
    Ints lanes = lane_numbers(), is_right = (lanes & APART) != 0;
    Ints for_upper = is_right ? lanes + (int)(LANES - APART) : lanes;
    UNROLL for (int row = 0; row < LANES; row++) {
        if (row & APART) continue;
        Floats upper = rows[row], lower = rows[row + APART];
        rows[row] = __builtin_shuffle(upper, lower, for_upper);
        rows[row + APART] = __builtin_shuffle(upper, lower, for_upper + APART);
    }
    if constexpr (APART > 1) transpose<APART / 2>(rows);
}

// Returns the values of a block of latents, as [panel][token][PANEL]. All the heads of a tile share this one copy.
template <class Stored> const float* latent_values(const Stored* const* pages, long tokens, long size) {
    static thread_local std::vector<float> scratch(LARGEST_HEAD * DEPTH);
    float* values = scratch.data();
    for (long token = 0; token < tokens; token += LANES) {
        for (long at = 0; at < ceiling(size, PANEL) * PANEL; at += LANES) {
            Floats square[LANES];
            UNROLL for (long row = 0; row < LANES; row++)
                square[row] = key_dimension(pages[token / PAGE], std::min(at + row, size - 1), token % PAGE);
            transpose(square);
            float* to = values + (at / PANEL * DEPTH + token) * PANEL + at % PANEL;
            UNROLL for (long row = 0; row < LANES; row++) write(to + row * PANEL, square[row]);
        }
    }
    return values;
}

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
        for (long at = 0, size = op.value_size(); at < size; at += LANES) write(sums + at, load(sums + at) * shrink);
        query.best = top, query.mass *= shrink[0];
    }
    query.mass += total(mass);
}

// Computes attention for some of a chunk's queries that share a KV head. They are numbered by token, then by head.
// A query and its sums are rows that lie APART floats apart.
template <class Stored, long APART, bool LATENT>
__attribute__((noinline)) void attend(const Attention& op, const int32_t* run, long kv_head, Range numbers) {
    using Value = std::conditional_t<LATENT, float, Stored>;
    alignas(64) float q[QUERIES_AT_ONCE * APART], sums[QUERIES_AT_ONCE * APART], scores[TILE_ROWS * STRIDE];
    Query queries[QUERIES_AT_ONCE];
    long sharers = op.heads / op.kv_heads, count = numbers.end - numbers.start, size = op.size, value_size = op.value_size();
    for (long row = 0; row < count; row++) {
        long token = run[0] + (numbers.start + row) / sharers, head = kv_head * sharers + (numbers.start + row) % sharers;
        long length = op.lengths[token], from = op.window ? std::max(length - op.window, 0L) : 0;
        queries[row] = {from, length, -1e30f, 0, op.out + (token * op.heads + head) * value_size};
        if (op.sinks) queries[row].best = std::max(op.sinks[head], -1e30f), queries[row].mass = 1;  // a first score, with no value
        for (long at = 0; at < size; at += LANES)
            put<Stored>(q + row * APART, at, load_some(op.q + token * op.q_stride + head * size + at, size - at) * (float)op.scale);
        memset(sums + row * APART, 0, ceiling(value_size, PANEL) * PANEL * sizeof(float));
    }
    const int32_t* table = op.table + run[2] * op.table_stride;
    long until = queries[count - 1].until, last_page = (until - 1) / PAGE, tiles = ceiling(count, TILE_ROWS);
    // Pages before the window may belong to others by now. Blocks still end at multiples of DEPTH, so that a query's
    // sums are the same in any batch.
    for (long start = queries[0].from / PAGE * PAGE, stop; start < until; start = stop) {
        stop = (start / DEPTH + 1) * DEPTH;
        const Stored *keys[2 * PAGES_AT_ONCE], *values[2 * PAGES_AT_ONCE];
        for (long index = 0; index < 2 * PAGES_AT_ONCE; index++) {
            long at = (table[std::min(start / PAGE + index, last_page)] * op.kv_heads + kv_head) * PAGE * size / INPUTS_IN<Stored>;
            keys[index] = (const Stored*)op.keys + at, values[index] = (const Stored*)(LATENT ? op.keys : op.values) + at;
        }
        const float* latents = LATENT ? latent_values(keys, std::min(stop, until) - start, value_size) : nullptr;
        for (long index = 0; index < tiles; index++) {
            auto [first, end] = part_of(count, index, tiles);
            long depth = std::min(stop, queries[end - 1].until) - start;
            for (long at = 0; at < depth; at += PANEL) {
                Ahead ahead{(const char*)(values[at / PAGE] + at % PAGE), PAGE * sizeof(Stored)};
                Dense<Stored> reader{keys[at / PAGE] + at % PAGE, size / INPUTS_IN<Stored>, PAGE, ahead};
                tile<TILE_ROWS, APART>(end - first, q + first * APART, reader, {ZEROS, 0, scores + at, STRIDE});
            }
            for (long row = first; row < end; row++)
                weigh<Value>(op, queries[row], scores + (row - first) * STRIDE, start, depth, sums + row * APART);
            for (long at = 0; at < value_size; at += PANEL) {
                float* own = sums + first * APART + at;
                if constexpr (LATENT) {
                    const float* panel = latents + at * DEPTH;
                    Dense<float> reader{panel, depth, PANEL, {(const char*)(panel + PANEL * DEPTH), PANEL * sizeof(float)}};
                    tile(end - first, scores, reader, {own, APART, own, APART});
                } else {
                    Values<Stored> reader{values, keys + (stop - start) / PAGE, at, size, ceiling(depth, INPUTS_IN<Stored>)};
                    tile(end - first, scores, reader, {own, APART, own, APART});
                }
            }
        }
    }
    for (long row = 0; row < count; row++)
        for (long at = 0; at < value_size; at += LANES)
            write_some(queries[row].out + at, load(sums + row * APART + at) / queries[row].mass, value_size - at);
}

template <class Stored> INLINE void attend_in(const Attention& op, const int32_t* run, long kv_head, Range numbers, Stored*) {
    constexpr long WIDE_STRIDE = LARGEST_HEAD + 16;
    if (op.latent_size) attend<Stored, WIDE_STRIDE, true>(op, run, kv_head, numbers);
    else if (op.size > DEPTH) attend<Stored, WIDE_STRIDE, false>(op, run, kv_head, numbers);
    else attend<Stored, STRIDE, false>(op, run, kv_head, numbers);
}

constexpr long LEAST_SHARED_HEADS = 16;  // with fewer, a thread would spend its time reading the context

inline void run(const Attention& op) {
    long sharers = op.heads / op.kv_heads, groups = op.kv_heads * op.run_count;
    // Where a small batch would leave threads idle, they share the heads of one KV head.
    long shares = std::max(std::min(omp_get_num_threads() / groups, sharers / LEAST_SHARED_HEADS), 1L);
    // One KV head at a time, so that pages which several sequences share are still in the cache for the next.
#pragma omp for schedule(dynamic) nowait
    for (long unit = 0; unit < groups * shares; unit++) {
        long group = unit / shares;
        const int32_t* run = op.runs + 3 * (op.run_count - 1 - group % op.run_count);  // the longest tend to be last
        long queries = run[1] * sharers, parts = ceiling(queries, shares * QUERIES_AT_ONCE);
        for (long part = unit % shares * parts; part < (unit % shares + 1) * parts; part++)
            with_type(op.format, [&](auto* type) { attend_in(op, run, group / op.run_count, part_of(queries, part, shares * parts), type); });
    }
}
