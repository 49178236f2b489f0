// The work between matrix products. engine/layers/ops.py says what each computes.
#pragma once
#include "attention.h"

// Returns RMSNorm's factor: the reciprocal of the row's root mean square.
inline float unit(const float* row, long size, double eps) {
    Floats squares = {};
    for (long at = 0; at < size; at += LANES) {
        Floats x = load_some(row + at, size - at);
        squares = fused(x, x, squares);
    }
    return 1 / std::sqrt(total(squares) / size + (float)eps);
}

inline void norm(const float* row, const float* weight, long size, double eps, float* to) {
    float factor = unit(row, size, eps);
    for (long at = 0; at < size; at += LANES)
        write_some(to + at, load_some(row + at, size - at) * factor * load_some(weight + at, size - at), size - at);
}

struct AddNorm {
    float* residual;
    const float *delta, *weight, *delta_weight;
    float* out;
    long rows, size;
    double eps;
};

inline void run(const AddNorm& op) {
    for (auto [row, end] = own_part(op.rows); row < end; row++) {
        float *residual = op.residual + row * op.size, *out = op.out + row * op.size;
        const float* delta = op.delta + row * op.size;
        if (op.delta_weight) norm(delta, op.delta_weight, op.size, op.eps, out), delta = out;
        for (long at = 0, left = op.size; left > 0; at += LANES, left -= LANES)
            write_some(residual + at, load_some(residual + at, left) + load_some(delta + at, left), left);
        norm(residual, op.weight, op.size, op.eps, out);
    }
}

struct Gated {
    const float* gate_up;
    float* out;
    long rows, size, gelu;
};

inline void run(const Gated& op) {
    long pieces = ceiling(op.size, DEPTH);
    for (auto [unit, end] = own_part(op.rows * pieces); unit < end; unit++) {
        long row = unit / pieces, start = unit % pieces * DEPTH;
        const float* gates = op.gate_up + 2 * row * op.size;
        for (long at = start; at < std::min(start + DEPTH, op.size); at += LANES) {
            Floats gate = load_some(gates + at, op.size - at), up = load_some(gates + op.size + at, op.size - at);
            // (1 + tanh(x)) / 2 is the sigmoid of 2x.
            Floats opening = op.gelu ? 1.59576912f * (gate + 0.044715f * gate * gate * gate) : gate;
            write_some(op.out + row * op.size + at, gate / (1.f + exponential(-opening)) * up, op.size - at);
        }
    }
}

struct RotateStore {
    float* qkv;  // queries are rotated in place
    const float *cos, *sin, *norms;
    void *keys, *values;  // latents have no values, here or in qkv
    Format format;
    const int32_t* slots;
    long tokens, heads, kv_heads, size, rotated;
    double eps;
};

inline void rotate(const RotateStore& op, long token, float* head, const float* weight) {
    if (op.norms) norm(head, weight, op.size, op.eps, head);
    long half = op.rotated / 2;
    for (long at = 0, left = half; left > 0; at += LANES, left -= LANES) {
        Floats cos = load_some(op.cos + token * op.rotated + at, left), sin = load_some(op.sin + token * op.rotated + half + at, left);
        Floats low = load_some(head + at, left), high = load_some(head + half + at, left);
        write_some(head + at, low * cos - high * sin, left);
        write_some(head + half + at, high * cos + low * sin, left);
    }
}

// Returns where one KV head's part of a slot's page begins.
template <class Stored> INLINE Stored* page_of(const RotateStore& op, void* pool, long slot, long kv_head) {
    return (Stored*)pool + (slot / PAGE * op.kv_heads + kv_head) * PAGE * op.size / INPUTS_IN<Stored>;
}

template <class Stored> INLINE void store_key(const RotateStore& op, long token, long kv_head, const float* key, Stored*) {
    long size = op.size, slot = op.slots[token];
    Stored* keys = page_of<Stored>(op, op.keys, slot, kv_head) + slot % PAGE;
    if constexpr (INPUTS_IN<Stored> == 1) {
        for (long at = 0; at < size; at++) narrow(keys[at * PAGE], key[at]);
    } else {
        alignas(64) float narrowed[LARGEST_HEAD / 2];
        for (long at = 0; at < size; at += LANES) put<Pair>(narrowed, at, load_some(key + at, size - at));
        for (long at = 0; at < size / 2; at++) keys[at * PAGE] = read<Pair>(narrowed + at);
    }
}

template <class Stored> INLINE void store_value(const RotateStore& op, long token, long kv_head, const float* value, Stored*) {
    long size = op.size, slot = op.slots[token], place = slot % PAGE;
    Stored* values = page_of<Stored>(op, op.values, slot, kv_head) + place / INPUTS_IN<Stored> * size;
    if constexpr (INPUTS_IN<Stored> == 1) {
        for (long at = 0; at < size; at++) narrow(values[at], value[at]);
    } else {
        alignas(64) float narrowed[LARGEST_HEAD / 2];
        for (long at = 0; at < size; at += LANES) put<Pair>(narrowed, at, load_some(value + at, size - at));
        // The unused half of a last token's pair is multiplied too, by 0, so it must not be left as a NaN.
        bool last = place % 2 == 0 && (token + 1 == op.tokens || op.slots[token + 1] != slot + 1);
        for (long at = 0; at < size; at++) {
            (place % 2 ? values[at].second : values[at].first) = read<Brain>((const char*)narrowed + 2 * at);
            if (last) values[at].second = {};
        }
    }
}

inline void run(const RotateStore& op) {
    long sharers = op.heads / op.kv_heads, size = op.size;
    // Threads should seldom share a cache line of a page's keys. With many tokens, each can also keep to its own rows.
    bool by_token = op.tokens >= PAGE * omp_get_num_threads();
    for (auto [unit, end] = own_part(op.kv_heads * op.tokens); unit < end; unit++) {
        long kv_head = by_token ? unit % op.kv_heads : unit / op.tokens, token = by_token ? unit / op.kv_heads : unit % op.tokens;
        float* queries = op.qkv + token * (op.heads + (op.values ? 2 : 1) * op.kv_heads) * size;
        float *key = queries + (op.heads + kv_head) * size, *value = key + op.kv_heads * size;
        for (long head = kv_head * sharers; head < (kv_head + 1) * sharers; head++) rotate(op, token, queries + head * size, op.norms);
        rotate(op, token, key, op.norms + size);
        with_type(op.format, [&](auto* type) INLINED {
            store_key(op, token, kv_head, key, type);
            if (op.values) store_value(op, token, kv_head, value, type);
        });
    }
}
