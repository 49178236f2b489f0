// Repetition, frequency and presence penalties. engine/sampling/penalties.py is the reference.
#pragma once
#include "lanes.h"

struct Penalize {
    float* logits;
    const int32_t* counts;  // cells, as engine/sampling/token_counts.py lays them out
    const int32_t* places;  // the penalized rows, and then their slots
    const struct { float divisor, per_count, presence; }* amounts;
    long rows, size;
};

inline void run(const Penalize& op) {
    constexpr int32_t IN_COMPLETION = 2, COUNT_SHIFT = 2;
    for (auto [index, end] = own_part(op.rows); index < end; index++) {
        float* row = op.logits + op.places[index] * op.size;
        const int32_t* counts = op.counts + op.places[op.rows + index] * op.size;
        auto [divisor, per_count, presence] = op.amounts[index];
        for (long at = 0; at < op.size; at += LANES) {
            Ints cells = (Ints)load_some((const float*)(counts + at), op.size - at);
            Floats some = load_some(row + at, op.size - at);
            Floats subtracted = floats((Words)(cells >> COUNT_SHIFT)) * per_count + ((cells & IN_COMPLETION) != 0 ? all(presence) : all(0));
            Floats penalized = (some < 0 ? some * divisor : some / divisor) - subtracted;
            write_some(row + at, cells != 0 ? penalized : some, op.size - at);
        }
    }
}
