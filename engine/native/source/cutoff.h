// Top-k and then top-p, with no sorting. Positive floats are ordered as their bits are, so the least probability to
// keep is found a bit at a time, each by one pass over a row that lies in the cache.
#pragma once
#include "lanes.h"

struct Cutoff {
    float* probabilities;  // those that are filtered out become 0
    const int64_t* top_k;
    const float* top_p;
    long rows, size;
};

// The count, or the mass, of those that are at least `least`.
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

// The highest cutoff that keeps some, and at least as much as is wanted.
template <bool MASS> float highest(const float* row, long size, float wanted) {
    uint32_t found = 0;
    for (uint32_t bit = 1 << 29; bit; bit >>= 1) {  // a probability is below 2
        uint32_t tried = found | bit;
        float kept = at_least<MASS>(row, size, read<float>(&tried));
        if (kept > 0 && kept >= wanted) found = tried;
    }
    return read<float>(&found);
}

inline void run(const Cutoff& op) {
    for (auto [index, end] = own_part(op.rows); index < end; index++) {
        float* row = op.probabilities + index * op.size;
        float least = op.top_k[index] < op.size ? highest<false>(row, op.size, op.top_k[index]) : 0;
        if (op.top_p[index] < 1)
            least = std::max(least, highest<true>(row, op.size, op.top_p[index] * at_least<true>(row, op.size, least)));
        for (long at = 0; at < op.size; at += LANES) {
            Floats some = load_some(row + at, op.size - at);
            write_some(row + at, some >= least ? some : all(0), op.size - at);
        }
    }
}
