// A mixture of experts. A choice is one of a token's top k; the choices are sorted by expert, and each gets a row.
#pragma once
#include "linear.h"

// Sorts the choices by expert. Those of other ranks' experts get the last rows, which nothing computes.
struct Route {
    const int64_t* expert_ids;  // [tokens, top k]
    long tokens, top_k, first_expert, experts;
    int32_t* starts;   // [experts + 1]: each expert's first row, and then the end of the last one's
    int32_t* sources;  // each row's token
    int32_t* rows;     // each choice's row
};

inline void run(const Route& op) {
    if (omp_get_thread_num()) return;
    long choices = op.tokens * op.top_k;
    auto expert_of = [&](long choice) { return std::min<unsigned long>(op.expert_ids[choice] - op.first_expert, op.experts); };
    std::fill_n(op.starts, op.experts + 1, 0);
    for (long choice = 0; choice < choices; choice++) op.starts[expert_of(choice)]++;
    for (long expert = 0; expert < op.experts; expert++) op.starts[expert + 1] += op.starts[expert];
    // Each number is now the end of an expert's rows. Filling them from the back brings it to their start.
    for (long choice = choices - 1; choice >= 0; choice--) {
        long row = --op.starts[expert_of(choice)];
        op.rows[choice] = row;
        op.sources[row] = choice / op.top_k;
    }
}

// Multiplies each expert's rows by its own matrix. The matrices have one form, and lie one after another.
struct GroupedLinear {
    const int32_t *starts, *sources;  // without sources, x is sorted already
    const int32_t* experts;           // of each matrix
    long matrices, weight_bytes, super_scale_bytes;
    Linear first;
};

constexpr long READING_COST = 4;  // reading a panel from memory takes about as long as multiplying this many rows by it

inline Linear matrix_of(const GroupedLinear& op, long index) {
    Linear own = op.first;
    own.weights += index * op.weight_bytes;
    if (own.bias) own.bias += index * ceiling(own.outputs, PANEL) * PANEL;
    if (own.order) own.order += index * own.columns;
    if (own.encoding.super_scales) own.encoding.super_scales += index * op.super_scale_bytes;
    return own;
}

// The panels of the chosen experts are lined up, and each thread takes a stretch of equal cost. So a thread reads
// whole experts where there are many, and a few experts still keep all threads busy.
inline void run(const GroupedLinear& op) {
    auto rows_of = [&](long index) { return Range{op.starts[op.experts[index]], op.starts[op.experts[index] + 1]}; };
    auto cost_of = [](Range rows) { return rows.start < rows.end ? rows.end - rows.start + READING_COST : 0; };
    long panels = ceiling(op.first.outputs, PANEL), total = 0;
    for (long index = 0; index < op.matrices; index++) total += panels * cost_of(rows_of(index));
    Range own = own_part(total);
    for (long index = 0, before = 0; index < op.matrices && before < own.end; index++) {
        Range rows = rows_of(index);
        long cost = cost_of(rows);
        if (!cost) continue;
        auto panel_at = [&](long spent) { return std::clamp((spent - before) / cost, 0L, panels); };
        Range own_panels{panel_at(own.start), panel_at(own.end)};
        if (own_panels.start < own_panels.end) multiply(matrix_of(op, index), rows, own_panels, op.sources);
        before += panels * cost;
    }
}

// Sums each token's rows, weighted, in the order in which it chose them.
struct Combine {
    const float* x;  // [computed rows, size]
    const int32_t* rows;
    const float* weights;  // [tokens, top k]
    float* out;
    long tokens, top_k, computed_rows, size;
};

inline void run(const Combine& op) {
    for (auto [token, end] = own_part(op.tokens); token < end; token++) {
        float* out = op.out + token * op.size;
        std::fill_n(out, op.size, 0.f);
        for (long choice = token * op.top_k; choice < (token + 1) * op.top_k; choice++) {
            if (op.rows[choice] >= op.computed_rows) continue;
            const float* row = op.x + op.rows[choice] * op.size;
            Floats weight = all(op.weights[choice]);
            for (long at = 0, left = op.size; left > 0; at += LANES, left -= LANES)
                write_some(out + at, fused(load_some(row + at, left), weight, load_some(out + at, left)), left);
        }
    }
}
