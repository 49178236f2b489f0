// Reads one panel's block of a quantized matrix. engine/quantization/weight.py defines the form.
// The block has four sections, each laid out as [item][output]: scales, offsets, words of high bits, words of low bits.
#pragma once
#include "tile.h"

// As engine/quantization/scales.py orders them.
enum class ScaleKind : long { FLOAT32, FLOAT16, BFLOAT16, INT8, E4M3, E8M0, NIBBLES };

constexpr long MIN_GROUP = 16;

struct Encoding {
    long group;
    const float* table;  // the levels of the codes from 0 to 15
    long zero;
    ScaleKind scale_kind;
    long has_offsets;
    const char* super_scales;  // [super-block][panel][scale, offset][output], or null
    long super_bytes, super_groups, skipped_groups;
    const int32_t* codebook;
    long index_bits;
    long rounds_inputs;  // to int8, if the codes are integers
};

constexpr int low_bits_of(Format format) {
    return format == UINT2 || format == UINT3 || format == CODEBOOK2 ? 2 : format == UINT8 || format == FP8 ? 8 : 4;
}
constexpr int high_bits_of(Format format) {
    return format == UINT6 ? 2 : format == UINT3 || format == UINT5 || format == CODEBOOK2 || format == CODEBOOK4;
}
template <Format FORMAT> constexpr bool HAS_CODEBOOK = FORMAT == CODEBOOK2 || FORMAT == CODEBOOK4;

// Where a format's codes lie in their words. A code's high bits are in the same byte of their word as its low bits are
// of theirs, so that one shift lines up four codes.
template <Format FORMAT> struct CodeLayout {
    static constexpr int LOW = low_bits_of(FORMAT), HIGH = high_bits_of(FORMAT);
    static constexpr int SLOTS = 8 / LOW;  // the codes in a byte
    static constexpr int WORDS_TO_A_HIGH_WORD = HIGH ? LOW / HIGH : 1;

    // Returns where, in their byte, the high bits of this slot of this word of low bits begin.
    static constexpr int high_bit(unsigned long word, int slot) { return (word % WORDS_TO_A_HIGH_WORD * SLOTS + slot) * HIGH; }
};

// Shifts each lane so that its bit `from` lands at `to`.
INLINE Words moved(Words bits, int from, int to) { return from >= to ? bits >> (from - to) : bits << (to - from); }

constexpr long bytes_of(ScaleKind kind) {
    return kind == ScaleKind::FLOAT32 ? 4 : kind == ScaleKind::FLOAT16 || kind == ScaleKind::BFLOAT16 ? 2 : 1;
}

// Groups are powers of two, and a division would show beside the work on one block.
INLINE long groups_in(const Encoding& encoding, long columns) { return columns >> __builtin_ctzl(encoding.group); }

// Where the sections of codes start in a block of this many columns, and where it ends, in bytes.
struct Sections { long high_codes, codes, end; };

INLINE Sections sections_of(Format format, const Encoding& encoding, long columns) {
    long fields = encoding.has_offsets && encoding.scale_kind != ScaleKind::NIBBLES ? 2 : 1;
    long high_codes = PANEL * groups_in(encoding, columns) * fields * bytes_of(encoding.scale_kind);
    long codes = high_codes + PANEL * 4 * ceiling(columns * high_bits_of(format), 32);
    long low_bits = columns * low_bits_of(format);
    if (encoding.codebook) low_bits = low_bits / 16 * encoding.index_bits;
    return {high_codes, codes, codes + PANEL * 4 * ceiling(low_bits, 32)};
}

// Converts the low byte of each lane from FP8.
INLINE Floats from_e4m3(Words code) {
    Floats normal = (Floats)(((code & 127) << 20) + (120 << 23));
    return (Floats)((Words)WIDE(min_ps)(normal, fused(normal, all(2), all(-1.f / 64))) | (code & 128) << 24);
}

// Loads a byte into each lane, with its sign.
INLINE Words load_bytes(const char* from) {
    if constexpr (LANES == 16) return (Words)WIDE(cvtepi8_epi32)(_mm_loadu_si128((const __m128i*)from));
    else return (Words)WIDE(cvtepi8_epi32)(_mm_loadl_epi64((const __m128i*)from));
}

template <ScaleKind KIND> INLINE Floats load_scales(const char* from) {
    if constexpr (KIND == ScaleKind::FLOAT32) return load((const float*)from);
    if constexpr (KIND == ScaleKind::FLOAT16) return load((const Half*)from);
    if constexpr (KIND == ScaleKind::BFLOAT16) return load((const Brain*)from);
    if constexpr (KIND == ScaleKind::INT8) return floats(load_bytes(from));
    if constexpr (KIND == ScaleKind::E4M3) return from_e4m3(load_bytes(from));
    if constexpr (KIND == ScaleKind::NIBBLES) return floats(load_bytes(from) & 15);
    Words power = (load_bytes(from) & 255) << 23;
    return (Floats)(power == 0 ? Words{} + (1 << 22) : power);  // the least of them is subnormal
}

// One group's numbers for both halves of a panel, such that weight = level * scale + offset.
struct GroupScales { Floats scales[2], offsets[2]; };

// One panel's block, and where it lies in its matrix.
struct PanelBlock {
    const char* bytes;
    long start, depth, panel, panels;
};

// Returns a super-block's scale and offset.
INLINE GroupScales load_super_scales(const Encoding& encoding, const PanelBlock& block, long super_block) {
    long first = (super_block * block.panels + block.panel) * (encoding.has_offsets ? 2 : 1) * PANEL;
    auto at = [&](long index) INLINED {
        const char* from = encoding.super_scales + (first + index) * encoding.super_bytes;
        return encoding.super_bytes == 2 ? load((const Half*)from) : load((const float*)from);
    };
    if (!encoding.has_offsets) return {{at(0), at(LANES)}, {}};
    return {{at(0), at(LANES)}, {at(PANEL), at(PANEL + LANES)}};
}

template <ScaleKind KIND> void decode_scales_of(const Encoding& encoding, const PanelBlock& block, GroupScales* to) {
    constexpr long HALF_BYTES = LANES * bytes_of(KIND);
    long groups = groups_in(encoding, block.depth), super_block = 0, next_super_block_at = groups;
    GroupScales factors{{all(1), all(1)}, {all(1), all(1)}};
    if (encoding.super_scales) {
        uint32_t first = groups_in(encoding, block.start) + encoding.skipped_groups, size = encoding.super_groups;
        super_block = first / size;
        next_super_block_at = size - first % size;
        factors = load_super_scales(encoding, block, super_block);
    }
    Floats minus_zero = all(-encoding.zero);
    bool has_offsets = encoding.has_offsets;
    for (long group = 0; group < groups; group++) {
        if (group == next_super_block_at) {
            factors = load_super_scales(encoding, block, ++super_block);
            next_super_block_at += encoding.super_groups;
        }
        UNROLL for (int half = 0; half < 2; half++) {
            const char* at = block.bytes + (2 * group + half) * HALF_BYTES;
            Floats scale = load_scales<KIND>(at) * factors.scales[half], offset = scale * minus_zero;
            if constexpr (KIND == ScaleKind::NIBBLES) offset = fused(floats(load_bytes(at) >> 4 & 15), factors.offsets[half], offset);
            else if (has_offsets) offset = fused(load_scales<KIND>(at + 2 * groups * HALF_BYTES), factors.offsets[half], offset);
            to[group].scales[half] = scale;
            to[group].offsets[half] = offset;
        }
    }
}

// Works out the scales of all of a block's groups, so that the loop over its codes is the same for any kind of scale.
inline void decode_scales(const Encoding& encoding, const PanelBlock& block, GroupScales* to) {
    switch (encoding.scale_kind) {
        case ScaleKind::FLOAT32: return decode_scales_of<ScaleKind::FLOAT32>(encoding, block, to);
        case ScaleKind::FLOAT16: return decode_scales_of<ScaleKind::FLOAT16>(encoding, block, to);
        case ScaleKind::BFLOAT16: return decode_scales_of<ScaleKind::BFLOAT16>(encoding, block, to);
        case ScaleKind::INT8: return decode_scales_of<ScaleKind::INT8>(encoding, block, to);
        case ScaleKind::E4M3: return decode_scales_of<ScaleKind::E4M3>(encoding, block, to);
        case ScaleKind::E8M0: return decode_scales_of<ScaleKind::E8M0>(encoding, block, to);
        case ScaleKind::NIBBLES: return decode_scales_of<ScaleKind::NIBBLES>(encoding, block, to);
    }
}

INLINE Words look_up(const int32_t* table, Words indices) {
#ifdef __AVX512F__
    return (Words)_mm512_i32gather_epi32((Raw)indices, table, 4);
#else
    return (Words)_mm256_i32gather_epi32(table, (Raw)indices, 4);
#endif
}

// Dequantizes a panel as it is read. Each lane of a word holds one output's next codes.
template <Format FORMAT> struct Quantized {
    using Element = float;
    using Layout = CodeLayout<FORMAT>;
    static constexpr int LOW = Layout::LOW, HIGH = Layout::HIGH, IN_A_WORD = 32 / LOW;
    const Encoding& encoding;
    const GroupScales* scales;
    const uint32_t *high_codes, *codes;
    long depth;
    Ahead ahead;

    // Returns one of a word's codes. Without high bits, those of the later codes are left above it.
    static INLINE Words code_at(int place, Words low, Words high) {
        if constexpr (HIGH == 0) return low >> place * LOW;
        constexpr int TOP = HAS_CODEBOOK<FORMAT> ? 3 : LOW;
        int high_bit = place / Layout::SLOTS * 8 + Layout::high_bit(0, place % Layout::SLOTS);
        return (low >> place * LOW & ((1 << LOW) - 1)) | (moved(high, high_bit, TOP) & ((1 << HIGH) - 1) << TOP);
    }

    static INLINE Floats level(Words code, Floats lower, Floats upper) {
        if constexpr (FORMAT == FP8) return from_e4m3(code);
        // A shuffle reads only the low four bits.
        if constexpr (LANES == 16 && (FORMAT == UINT4 || FORMAT == TABLE4 || HAS_CODEBOOK<FORMAT>)) return __builtin_shuffle(lower, code);
        if constexpr (FORMAT == TABLE4 || HAS_CODEBOOK<FORMAT>) return __builtin_shuffle(lower, upper, code);
        return floats(HIGH ? code : code & ((1 << LOW) - 1));
    }

    // Returns a word of low bits. With a codebook, each half of it is an entry.
    INLINE Words low_word(unsigned long word, long lane) const {
        if constexpr (!HAS_CODEBOOK<FORMAT>) return read<Words>(codes + word * PANEL + lane);
        uint32_t bits = encoding.index_bits, first_bit = word * 2 * bits, shift = first_bit % 32, mask = (1 << bits) - 1;
        const uint32_t* at = codes + first_bit / 32 * PANEL + lane;
        Words indices = read<Words>(at) >> shift;
        if (shift + 2 * bits > 32) indices |= read<Words>(at + PANEL) << (32 - shift);
        return look_up(encoding.codebook, indices & mask) | look_up(encoding.codebook, indices >> bits & mask) << 16;
    }

    // Returns the high bits of the same codes, in the low end of each byte.
    INLINE Words high_word(unsigned long word, long lane) const {
        if constexpr (HIGH == 0) return Words{};
        return read<Words>(high_codes + word / Layout::WORDS_TO_A_HIGH_WORD * PANEL + lane) >> Layout::high_bit(word, 0);
    }

    template <class Use> INLINE void each(Use use) {
        Floats lower = load(encoding.table), upper = load(encoding.table + 16 - LANES);
        const GroupScales* group = scales;
        for (long input = 0, word = 0, size = encoding.group; input < depth; group++) {
            Floats scale[] = {group->scales[0], group->scales[1]}, offset[] = {group->offsets[0], group->offsets[1]};
            for (long end = input + size; input < end; input += IN_A_WORD, word++) {
                Words low[] = {low_word(word, 0), low_word(word, LANES)}, high[] = {high_word(word, 0), high_word(word, LANES)};
                ahead.advance(), ahead.advance();
                UNROLL for (int place = 0; place < IN_A_WORD; place++) {
                    use(input + place, fused(level(code_at(place, low[0], high[0]), lower, upper), scale[0], offset[0]),
                        fused(level(code_at(place, low[1], high[1]), lower, upper), scale[1], offset[1]));
                }
            }
        }
    }
};
