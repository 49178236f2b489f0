// A checksum for each of some slots of the KV cache, over all layers. attention.h gives the layout of a page.
#pragma once
#include "attention.h"

struct CacheLayer {
    const void *keys, *values;  // latents have no values
    long kv_heads, size;
    Format format;
};

struct Checksum {
    const CacheLayer* layers;
    long layer_count;
    const int32_t* slots;
    long tokens;
    uint64_t* out;  // zeros, one for each slot
};

// Takes a word into each lane's hash. The step can be undone, so no change to a single word goes unseen.
INLINE Words stir(Words hash, Words word) {
    hash = (hash ^ word) * 0x9e3779b1u;
    return hash << 13 | hash >> 19;
}

template <class Stored> INLINE Words widened(const Stored* from) {
    if constexpr (sizeof(Stored) == 4) return read<Words>(from);
    else return (Words)WIDE(cvtepu16_epi32)(read<RawShorts>(from));
}

// Hashes the keys of all of a page's tokens at once, each in a lane: they share their cache lines anyway.
template <class Stored> INLINE void hash_keys(const CacheLayer& layer, long page, uint32_t* hashes) {
    long rows = layer.kv_heads * layer.size / INPUTS_IN<Stored>;
    const Stored* row = (const Stored*)layer.keys + page * rows * PAGE;
    Words lanes[PAGE / LANES] = {};
    for (const Stored* end = row + rows * PAGE; row < end; row += PAGE)
        UNROLL for (long part = 0; part < PAGE / LANES; part++) lanes[part] = stir(lanes[part] + 1, widened(row + part * LANES));
    memcpy(hashes, lanes, sizeof lanes);
}

template <class Stored> INLINE uint32_t hash_values(const CacheLayer& layer, long page, long place) {
    constexpr long EACH = INPUTS_IN<Stored>;
    long bytes = layer.size * sizeof(Stored);
    // Of a pair, only one half is this token's.
    uint32_t own = EACH == 1 ? 0xffffffff : place % 2 ? 0xffff0000 : 0xffff;
    Words lanes = (Words)lane_numbers();
    for (long head = 0; head < layer.kv_heads; head++) {
        const char* row = (const char*)layer.values + ((page * layer.kv_heads + head) * PAGE + place) / EACH * bytes;
        long at = 0;
        for (; at + LANES * 4 <= bytes; at += LANES * 4) lanes = stir(lanes, read<Words>(row + at) & own);
        if (at < bytes) {
            Words rest = {};
            memcpy(&rest, row + at, bytes - at);
            lanes = stir(lanes, rest & own);
        }
    }
    lanes = stir(lanes, Words{});
    uint32_t sum = 0;
    UNROLL for (int lane = 0; lane < LANES; lane++) sum += lanes[lane];
    return sum;
}

template <class Stored> INLINE void add_layer(const Checksum& op, long index, Stored*) {
    uint32_t keys[PAGE];
    for (long token = 0, hashed_page = -1; token < op.tokens; token++) {
        long page = op.slots[token] / PAGE, place = op.slots[token] % PAGE;
        if (page != hashed_page) hash_keys<Stored>(op.layers[index], hashed_page = page, keys);
        uint64_t both = (uint64_t)keys[place] << 32;
        if (op.layers[index].values) both |= hash_values<Stored>(op.layers[index], page, place);
        both = (both + index) * 0x9e3779b97f4a7c15;
        both = (both ^ both >> 32) * 0xd6e8feb86659fd93;
        __atomic_fetch_add(op.out + token, both >> 27, __ATOMIC_RELAXED);  // which leaves room for 1,024 layers
    }
}

inline void run(const Checksum& op) {
    for (auto [index, end] = own_part(op.layer_count); index < end; index++) {
        long layer = index;  // a lambda cannot capture a structured binding
        with_type(op.layers[layer].format, [&](auto* type) INLINED { add_layer(op, layer, type); });
    }
}
