// Temperature, min-p, top-k and top-p, a row at a time and with no sorting. Positive floats are ordered as their bits
// are, so the smallest weight to keep is found a bit at a time, each by one pass over a row that lies in the cache.
#pragma once
#include "lanes.h"

struct Filter {
    float* logits;  // they become unnormalized probabilities: 1 for the best, and 0 for those that are filtered out
    const struct { float temperature, min_p, top_k, top_p; }* settings;
    long rows, size;
};

// Returns the count of the weights that are at least `least`, or with MASS their sum.
template <bool MASS> float at_least(const float* row, long size, float least) {
    Floats sums[4] = {};
    long at = 0;
    for (; at + 4 * LANES <= size; at += 4 * LANES) {
        UNROLL for (int part = 0; part < 4; part++) {
            Floats some = load(row + at + part * LANES);
            sums[part] = some >= least ? sums[part] + (MASS ? some : all(1)) : sums[part];
        }
    }
    float sum = total(sums[0] + sums[1] + sums[2] + sums[3]);
    for (; at < size; at++) sum += row[at] < least ? 0 : MASS ? row[at] : 1;
    return sum;
}

// Returns the highest cutoff that keeps the `wanted` count or mass, and at least one token.
template <bool MASS> float highest(const float* row, long size, float wanted) {
    uint32_t found = 0;
    for (uint32_t bit = 1 << 29; bit; bit >>= 1) {  // a weight is below 2
        uint32_t tried = found | bit;
        float kept = at_least<MASS>(row, size, read<float>(&tried));
        if (kept > 0 && kept >= wanted) found = tried;
    }
    return read<float>(&found);
}

inline void run(const Filter& op) {
    for (auto [index, end] = own_part(op.rows); index < end; index++) {
        float* row = op.logits + index * op.size;
        auto [temperature, least, top_k, top_p] = op.settings[index];
        auto change = [&](auto changed) INLINED {
            for (long at = 0; at < op.size; at += LANES) write_some(row + at, changed(load_some(row + at, op.size - at)), op.size - at);
        };
        Floats bests = all(-INFINITY);
        for (long at = 0; at + LANES <= op.size; at += LANES) bests = larger(bests, load(row + at));
        float best = std::max(largest(bests), *std::max_element(row + std::max(op.size - LANES, 0L), row + op.size));
        change([best, sharpness = 1 / temperature](Floats some) INLINED { return exponential((some - best) * sharpness); });
        if (top_k) least = std::max(least, highest<false>(row, op.size, top_k));
        if (top_p < 1) least = std::max(least, highest<true>(row, op.size, top_p * at_least<true>(row, op.size, least)));
        if (least) change([least = least](Floats some) INLINED { return some >= least ? some : all(0); });
    }
}
