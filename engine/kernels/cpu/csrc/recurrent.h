// The recurrent layers' operators. engine/layers/recurrent.py says what each computes, and what a run and a slot are.
#pragma once
#include <vector>

#include "tile.h"

constexpr int32_t NO_SLOT = 0;

struct Runs {
    float* states;
    long slot_stride;
    const int32_t *starts, *sources, *targets;
    long count;
};

// Activations with a stride between their tokens.
struct Rows {
    const float* first;
    long stride;
    INLINE const float* operator[](long token) const { return first + token * stride; }
};

struct CausalConv {
    Runs runs;
    Rows x;
    const float *weight, *bias;
    float* out;
    long channels, width, silu;
};

inline void convolve(const CausalConv& op, long run, Range channels) {
    static const float NO_INPUTS[DEPTH] = {};
    long first = op.runs.starts[run], kept = op.width - 1, size = channels.end - channels.start;
    int32_t source = op.runs.sources[run];
    auto input = [&](long token) {  // those before the run are in its state
        if (token >= first) return op.x[token] + channels.start;
        if (source == NO_SLOT) return NO_INPUTS;
        return (const float*)op.runs.states + source * op.runs.slot_stride + (token - first + kept) * op.channels + channels.start;
    };
    for (long token = first; token < op.runs.starts[run + 1]; token++) {
        for (long at = 0; at < size; at += LANES) {
            long channel = channels.start + at, left = size - at;
            Floats sum = op.bias ? load_some(op.bias + channel, left) : all(0);
            for (long tap = 0; tap < op.width; tap++)
                sum = fused(load_some(input(token - kept + tap) + at, left), load_some(op.weight + tap * op.channels + channel, left), sum);
            write_some(op.out + token * op.channels + channel, op.silu ? sum / (1.f + exponential(-sum)) : sum, left);
        }
        if (op.runs.targets[token] == NO_SLOT) continue;
        float* state = op.runs.states + op.runs.targets[token] * op.runs.slot_stride + channels.start;
        for (long row = 0; row < kept; row++) memmove(state + row * op.channels, input(token + 1 - kept + row), size * sizeof(float));
    }
}

inline void run(const CausalConv& op) {
    long pieces = ceiling(op.channels, DEPTH);
    for (auto [unit, end] = own_part(pieces * op.runs.count); unit < end; unit++) {
        long start = unit / op.runs.count * DEPTH;
        convolve(op, unit % op.runs.count, {start, std::min(start + DEPTH, op.channels)});
    }
}

// Both scans keep a matrix S of [key size][value size] for each head. For each token they decay S, add
// outer(key, strength * value), and give S^T query. The delta rule first takes S^T key from the value.
struct Scan {
    Runs runs;
    Rows queries, keys, values;
    const float *log_decay, *strength;  // [token][head][decays] and [token][head]
    float* out;
    long heads, key_heads, key_size, value_size, decays, is_delta_rule;
};

// One token's step, for one head.
struct ScanStep {
    const float *from, *query, *key, *decay, *value;
    float *to, *out;
    float strength;
};

// Steps VECTORS vectors of the state's columns, from column `first` on. Only a single vector may be cut short.
template <int VECTORS> INLINE void step_columns(const Scan& op, const ScanStep& step, long first) {
    long left = VECTORS > 1 ? LANES : op.value_size - first, rows = op.key_size, stride = op.value_size;
    Floats added[VECTORS] = {}, out[VECTORS] = {};
    for (long row = 0; op.is_delta_rule && row < rows; row++) {
        Floats key = all(step.key[row] * step.decay[row]);
        UNROLL for (int each = 0; each < VECTORS; each++)
            added[each] = fused(key, load_some(step.from + row * stride + first + each * LANES, left), added[each]);
    }
    UNROLL for (int each = 0; each < VECTORS; each++)
        added[each] = (load_some(step.value + first + each * LANES, left) - added[each]) * step.strength;
    for (long row = 0; row < rows; row++) {
        Floats key = all(step.key[row]), decay = all(step.decay[row]), query = all(step.query[row]);
        UNROLL for (int each = 0; each < VECTORS; each++) {
            long at = row * stride + first + each * LANES;
            Floats state = fused(key, added[each], load_some(step.from + at, left) * decay);
            write_some(step.to + at, state, left);
            out[each] = fused(query, state, out[each]);
        }
    }
    UNROLL for (int each = 0; each < VECTORS; each++) write_some(step.out + first + each * LANES, out[each], left);
}

// Copies a head, scaled to this length.
inline const float* normalized(const float* head, long size, float length, float* to) {
    Floats squares = {};
    for (long at = 0; at < size; at += LANES) {
        Floats x = load_some(head + at, size - at);
        squares = fused(x, x, squares);
    }
    float factor = length / std::sqrt(total(squares) + 1e-6f);
    for (long at = 0; at < size; at += LANES) write_some(to + at, load_some(head + at, size - at) * factor, size - at);
    return to;
}

inline void scan(const Scan& op, long run, long head, float* scratch) {
    long size = op.key_size, matrix = size * op.value_size, key_at = head / (op.heads / op.key_heads) * size;
    float *unsaved = scratch, *query = unsaved + matrix, *key = query + size, *decay = key + size;
    auto state_in = [&](int32_t slot) { return slot == NO_SLOT ? unsaved : op.runs.states + slot * op.runs.slot_stride + head * matrix; };
    float* state = state_in(op.runs.sources[run]);
    if (state == unsaved) memset(unsaved, 0, matrix * sizeof(float));
    for (long token = op.runs.starts[run]; token < op.runs.starts[run + 1]; token++) {
        long index = token * op.heads + head;
        ScanStep step{state, op.queries[token] + key_at, op.keys[token] + key_at, decay, op.values[token] + head * op.value_size,
                      state_in(op.runs.targets[token]), op.out + index * op.value_size, op.strength[index]};
        if (op.is_delta_rule) {
            step.query = normalized(step.query, size, 1 / std::sqrt((float)size), query);
            step.key = normalized(step.key, size, 1, key);
        }
        if (op.decays == 1) std::fill_n(decay, size, exponential(all(op.log_decay[index]))[0]);
        for (long at = 0; op.decays > 1 && at < size; at += LANES)
            write_some(decay + at, exponential(load_some(op.log_decay + index * size + at, size - at)), size - at);
        long first = 0;
        for (; first + 4 * LANES <= op.value_size; first += 4 * LANES) step_columns<4>(op, step, first);
        for (; first < op.value_size; first += LANES) step_columns<1>(op, step, first);
        state = step.to;
    }
}

inline void run(const Scan& op) {
    static thread_local std::vector<float> scratch;
    scratch.resize(op.key_size * (op.value_size + 3));
    for (auto [unit, end] = own_part(op.heads * op.runs.count); unit < end; unit++)
        scan(op, unit % op.runs.count, unit / op.runs.count, scratch.data());
}
