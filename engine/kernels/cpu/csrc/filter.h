// Temperature, min-p, top-k, top-p and typical-p, a row at a time and with no sorting. engine/sampling/filters.py is
// the reference. A cutoff is found a bit at a time, each by one pass over a row that lies in the cache.
#pragma once
#include "lanes.h"

struct Filter {
    float* logits;  // they become unnormalized probabilities: 1 for the best, and 0 for those that are filtered out
    const struct { float temperature, min_p, top_k, top_p, typical_p; }* settings;
    long rows, size;
};

// The two keys by which tokens are ranked, each from 0 to 1.
constexpr auto by_weight = [](Floats weights) INLINED { return weights; };
struct ByCloseness {
    float typical;
    INLINE Floats operator()(Floats weights) const { return WIDE(min_ps)(weights, all(typical)) / larger(weights, all(typical)); }
};

// Returns the count of the weights whose key is at least `least`, or with MASS their sum.
template <bool MASS, class Key> float at_least(const float* row, long size, Key key, float least) {
    Floats sums[4] = {};
    long at = 0;
    for (; at + 4 * LANES <= size; at += 4 * LANES) {
        UNROLL for (int part = 0; part < 4; part++) {
            Floats some = load(row + at + part * LANES);
            sums[part] = key(some) >= least ? sums[part] + (MASS ? some : all(1)) : sums[part];
        }
    }
    float sum = total(sums[0] + sums[1] + sums[2] + sums[3]);
    for (; at < size; at++) sum += key(all(row[at]))[0] < least ? 0 : MASS ? row[at] : 1;
    return sum;
}

// Returns the highest cutoff that keeps the `wanted` count or mass, and at least one token.
template <bool MASS, class Key> float highest(const float* row, long size, Key key, float wanted) {
    uint32_t found = 0;
    for (uint32_t bit = 1 << 29; bit; bit >>= 1) {  // a key is below 2
        uint32_t tried = found | bit;
        float kept = at_least<MASS>(row, size, key, read<float>(&tried));
        if (kept > 0 && kept >= wanted) found = tried;
    }
    return read<float>(&found);
}

// Returns the weight of a token whose surprise is the entropy.
inline float typical_weight(const float* row, long size) {
    double mass = 0, weighted_logs = 0;
    for (long at = 0; at < size; at++) {
        mass += row[at];
        if (row[at] > 0) weighted_logs += row[at] * std::log(row[at]);
    }
    return std::exp(weighted_logs / mass);
}

inline void run(const Filter& op) {
    for (auto [index, end] = own_part(op.rows); index < end; index++) {
        float* row = op.logits + index * op.size;
        auto [temperature, least, top_k, top_p, typical_p] = op.settings[index];
        auto change = [&](auto changed) INLINED {
            for (long at = 0; at < op.size; at += LANES) write_some(row + at, changed(load_some(row + at, op.size - at)), op.size - at);
        };
        Floats bests = all(-INFINITY);
        for (long at = 0; at + LANES <= op.size; at += LANES) bests = larger(bests, load(row + at));
        float best = std::max(largest(bests), *std::max_element(row + std::max(op.size - LANES, 0L), row + op.size));
        change([best, sharpness = 1 / temperature](Floats some) INLINED { return exponential((some - best) * sharpness); });
        auto mass_from = [&](float cutoff) { return at_least<true>(row, op.size, by_weight, cutoff); };
        auto keep = [&](auto key, float cutoff) INLINED { change([=](Floats some) INLINED { return key(some) >= cutoff ? some : all(0); }); };
        if (top_k) least = std::max(least, highest<false>(row, op.size, by_weight, top_k));
        if (top_p < 1) least = std::max(least, highest<true>(row, op.size, by_weight, top_p * mass_from(least)));
        if (least) keep(by_weight, least);
        if (typical_p < 1) {
            ByCloseness closeness{typical_weight(row, op.size)};
            keep(closeness, highest<true>(row, op.size, closeness, typical_p * mass_from(0)));
        }
    }
}
