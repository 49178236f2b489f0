// Multiplies integer codes by inputs that are rounded to int8, which takes less than half the time that floats do.
// A span is a run of inputs, within one group of weights, that share a scale. Its dot product is exact.
#pragma once
#include "quantized.h"

constexpr bool has_integer_codes(Format format) { return format >= UINT2 && format <= UINT8; }

#ifdef __AVX512VNNI__
constexpr bool HAS_VNNI = true;
#else
constexpr bool HAS_VNNI = false;
#endif

constexpr long LONG_SPAN = 32;  // groups that are smaller are spans themselves

// One block of a row of x, such that input = byte * scale.
struct __attribute__((may_alias)) RoundedRow {
    int32_t quads[DEPTH / 4];  // four bytes each, in the order in which `PackedQuads` finds their codes
    struct { float scale, sum; } spans[DEPTH / MIN_GROUP];  // the sum is of the span's bytes
};

// Returns the shuffle that `round_row` needs for 16 inputs.
// Shifting and masking a word of codes gives a quad: the same slot of each of its four bytes.
inline __m128i quad_order(Format format) {
    constexpr char PACKED_AT[16] = {0, 1, 2, 3, 8, 9, 10, 11, 4, 5, 6, 7, 12, 13, 14, 15};  // packing swaps the middle quads
    int slots = 8 / low_bits_of(format);
    char order[16];
    for (int quad = 0; quad < 4; quad++)
        for (int byte = 0; byte < 4; byte++) order[4 * quad + byte] = PACKED_AT[(quad / slots * 4 + byte) * slots + quad % slots];
    return read<__m128i>(order);
}

// Rounds `depth` inputs. A span with a NaN or an infinity gets a scale of NaN, so that its products are NaN.
template <long SPAN> INLINE void round_row(const float* x, long depth, __m128i order, RoundedRow& to) {
    constexpr float LEAST = 1e-30f;  // 127 over anything less might overflow
    for (long start = 0; start < depth; start += SPAN) {
        Floats magnitudes = all(LEAST), zeros = {}, sums = {};
        UNROLL for (long at = 0; at < SPAN; at += LANES) {
            Floats some = load(x + start + at);
            magnitudes = larger(magnitudes, (Floats)((Words)some & 0x7fffffff));
            zeros += some * 0.f;
        }
        float magnitude = largest(magnitudes) + total(zeros), factor = 127 / magnitude;
        int32_t whole[SPAN];
        UNROLL for (long at = 0; at < SPAN; at += LANES) {
            Words rounded = (Words)WIDE(cvtps_epi32)(load(x + start + at) * factor);
            sums += floats(rounded);
            write(whole + at, rounded);
        }
        UNROLL for (long at = 0; at < SPAN; at += 16) {
            __m256i shorts = _mm256_packs_epi32(read<__m256i>(whole + at), read<__m256i>(whole + at + 8));
            __m128i bytes = _mm_packs_epi16(_mm256_castsi256_si128(shorts), _mm256_extracti128_si256(shorts, 1));
            write(to.quads + (start + at) / 4, _mm_shuffle_epi8(bytes, order));
        }
        to.spans[start / SPAN] = {magnitude * (1.f / 127), total(sums)};
    }
}

// Reads a panel's packed codes as quads, which have a byte for each code.
// Without VNNI, products are summed in 16 bits, which two of 8-bit codes would overflow. Their nibbles are two planes.
template <Format FORMAT> struct PackedQuads {
    using Layout = CodeLayout<FORMAT>;
    static constexpr int LOW = Layout::LOW, HIGH = Layout::HIGH;
    static constexpr int PLANES = LOW == 8 && !HAS_VNNI ? 2 : 1, BITS = (LOW + HIGH) / PLANES;
    static constexpr uint32_t EACH_BYTE = 0x01010101;
    const uint32_t *high_codes, *codes;

    INLINE Words at(unsigned long quad, int plane, int half) const {
        unsigned long word = quad / Layout::SLOTS, slot = quad % Layout::SLOTS;
        Words low = read<Words>(codes + word * PANEL + half * LANES) >> (slot * LOW + plane * BITS);
        low &= ((1 << LOW / PLANES) - 1) * EACH_BYTE;
        if constexpr (HIGH == 0) return low;
        Words high = read<Words>(high_codes + word / Layout::WORDS_TO_A_HIGH_WORD * PANEL + half * LANES);
        return low | (moved(high, Layout::high_bit(word, slot), LOW) & (((1 << HIGH) - 1) << LOW) * EACH_BYTE);
    }
};

// Reads quads that were unpacked once for many rows.
template <Format FORMAT> struct UnpackedQuads {
    static constexpr int PLANES = PackedQuads<FORMAT>::PLANES, BITS = PackedQuads<FORMAT>::BITS;
    Words quads[DEPTH / 4][PLANES][2];

    INLINE UnpackedQuads(const PackedQuads<FORMAT>& packed, long depth) {
        for (unsigned long sixteen = 0; sixteen < (unsigned long)depth / 16; sixteen++)
            UNROLL for (int quad = 0; quad < 4; quad++)
                UNROLL for (int plane = 0; plane < PLANES; plane++)
                    UNROLL for (int half = 0; half < 2; half++)
                        quads[4 * sixteen + quad][plane][half] = packed.at(4 * sixteen + quad, plane, half);
    }
    INLINE Words at(unsigned long quad, int plane, int half) const { return quads[quad][plane][half]; }
};

// A running dot product of quads in each lane. Without VNNI it has two 16-bit sums, which hold only so many quads.
struct QuadSum {
    Raw sums = {};

    static constexpr int capacity(int bits) { return HAS_VNNI ? DEPTH : 32767 / (2 * 127 * ((1 << bits) - 1)); }

    INLINE void add(Words codes, Raw inputs, bool is_first) {
#ifdef __AVX512VNNI__
        sums = _mm512_dpbusd_epi32(sums, (Raw)codes, inputs);
#else
        Raw products = WIDE(maddubs_epi16)((Raw)codes, inputs);
        sums = is_first ? products : WIDE(add_epi16)(sums, products);
#endif
        asm("" : "+v"(sums));  // or the compiler makes all the products first, and spills them
    }
    INLINE Ints whole() const { return HAS_VNNI ? (Ints)sums : (Ints)WIDE(madd_epi16)(sums, WIDE(set1_epi16)(1)); }
};

// Adds the dot products of one span of each row to `dots`, which is [row][half of the panel].
template <int ROWS, long SPAN, class Quads>
INLINE void add_span(const Quads& quads, const RoundedRow* x, unsigned long span, Ints (&dots)[ROWS][2]) {
    constexpr int QUADS = SPAN / 4, AT_ONCE = std::min(QuadSum::capacity(Quads::BITS), QUADS);
    UNROLL for (int plane = 0; plane < Quads::PLANES; plane++) {
        UNROLL for (int first = 0; first < QUADS; first += AT_ONCE) {
            QuadSum sums[ROWS][2];
            UNROLL for (int place = first; place < first + AT_ONCE; place++) {
                unsigned long quad = span * QUADS + place;
                Words codes[] = {quads.at(quad, plane, 0), quads.at(quad, plane, 1)};
                asm("" : "+v"(codes[0]), "+v"(codes[1]));  // or the compiler loads them again for each row
                UNROLL for (int row = 0; row < ROWS; row++) {
                    Raw inputs = WIDE(set1_epi32)(x[row].quads[quad]);
                    UNROLL for (int half = 0; half < 2; half++) sums[row][half].add(codes[half], inputs, place == first);
                }
            }
            UNROLL for (int row = 0; row < ROWS; row++)
                UNROLL for (int half = 0; half < 2; half++) dots[row][half] += sums[row][half].whole() << plane * Quads::BITS;
        }
    }
}

// The scales of one panel's block.
struct BlockScales {
    const GroupScales* groups;
    long depth, group;
};

// As `tile_of`, for rounded rows.
template <int ROWS, long SPAN, class Quads>
INLINE void integer_tile(const RoundedRow* x, const Quads& quads, const BlockScales& scales, const Sums& sums, Ahead& ahead) {
    Floats own[ROWS][2];
    UNROLL for (int row = 0; row < ROWS; row++)
        UNROLL for (int half = 0; half < 2; half++) own[row][half] = load(sums.from + row * sums.from_stride + half * LANES);
    int spans_to_groups = __builtin_ctzl(scales.group / SPAN);
    for (long span = 0; span < scales.depth / SPAN; span++) {
        for (long line = 0; line < ahead.step; line += LINE_BYTES) __builtin_prefetch(ahead.at + line, 0, 2);
        ahead.at += ahead.step;
        Ints dots[ROWS][2] = {};
        add_span<ROWS, SPAN>(quads, x, span, dots);
        const GroupScales& group = scales.groups[span >> spans_to_groups];
        UNROLL for (int row = 0; row < ROWS; row++) {
            auto [scale, sum] = x[row].spans[span];
            UNROLL for (int half = 0; half < 2; half++) {
                Floats product = fused(floats((Words)dots[row][half]), group.scales[half], group.offsets[half] * sum);
                own[row][half] = fused(product, all(scale), own[row][half]);
            }
        }
    }
    UNROLL for (int row = 0; row < ROWS; row++)
        UNROLL for (int half = 0; half < 2; half++) write(sums.to + row * sums.to_stride + half * LANES, own[row][half]);
}

// Multiplies the rows two at a time. Each tile prefetches its share of `bytes` at `next`.
template <long SPAN, class Quads>
__attribute__((noinline)) void integer_tiles(const RoundedRow* x, long rows, const Quads& quads, const BlockScales& scales, Sums sums,
                                             const char* next, long bytes) {
    Ahead ahead{next, (uint32_t)bytes / (uint32_t)(ceiling(rows, 2) * (scales.depth / SPAN)) + 1};
    for (; rows >= 2; rows -= 2, x += 2, sums.from += 2 * sums.from_stride, sums.to += 2 * sums.to_stride) {
        UNROLL for (long row = 2; row < 4; row++)  // the next tile's sums
            UNROLL for (long half = 0; half < 2; half++) __builtin_prefetch(sums.to + row * sums.to_stride + half * LANES, 1, 3);
        integer_tile<2, SPAN>(x, quads, scales, sums, ahead);
    }
    if (rows) integer_tile<1, SPAN>(x, quads, scales, sums, ahead);
}
