// out = x @ weight.T + bias. Weights lie as [block of inputs][panel][input][output], so a thread reads in sequence.
#pragma once
#include "integer.h"

struct Linear {
    const float* x;
    long rows, inputs;
    float* out;
    long out_stride;
    const char* weights;
    Format format;
    long outputs, columns;
    const float* bias;     // padded to whole panels
    const int32_t* order;  // each column's input, or -1 for padding
    Encoding encoding;     // of a quantized format
    long squares;          // multiply one row of ones by the weights' squares instead
};

constexpr long ROWS_AT_ONCE = 288;  // their block of x stays in the L2 cache
constexpr long OWN_ROWS = 96;  // from this many rows a thread, threads divide the rows and each reads all weights
constexpr int ROWS_READ_PACKED = 4;  // for more rows, a block is dequantized once and used by all
constexpr long NEAR_BYTES = 8192;  // how far ahead to prefetch weights that are read only once
// Blocks of bfloat16 pairs are deeper. They are multiplied so fast that moving the sums between blocks would show,
// and the processors that support them have larger caches.
constexpr long PAIRED_DEPTH = 1024, PAIRED_STRIDE = PAIRED_DEPTH / 2 + 16;

// Returns the bytes that this many columns of one panel take.
inline long bytes_of(const Linear& op, long columns) {
    if (op.format < UINT2) return columns * PANEL * (op.format == FLOAT32 ? 4 : 2);
    return sections_of(op.format, op.encoding, columns).end;
}

// Copies one block of a row of x, in the order and the format that the weights need.
inline void gather(const Linear& op, const float* from, long start, long depth, float* to) {
    if (op.order) {
        for (long at = 0; at < depth; at++) to[at] = op.order[start + at] < 0 ? 0 : from[op.order[start + at]];
    } else if (op.format == BFLOAT16_PAIRS) {
        for (long at = 0; at < depth; at += LANES) put<Pair>(to, at, load_some(from + start + at, depth - at));
    } else {
        for (long at = 0; at < depth; at += LANES) write(to + at, load_some(from + start + at, depth - at));
    }
}

inline bool rounds_inputs(const Linear& op) { return op.encoding.rounds_inputs && has_integer_codes(op.format) && !op.squares; }

// As `gather`, and rounds the inputs for `integer_tile`.
inline void gather_rounded(const Linear& op, const float* from, long start, long depth, __m128i order, RoundedRow& to) {
    alignas(64) float ordered[DEPTH];
    if (op.order) gather(op, from, start, depth, ordered);
    const float* inputs = op.order ? ordered : from + start;
    if (op.encoding.group < LONG_SPAN) round_row<MIN_GROUP>(inputs, depth, order, to);
    else round_row<LONG_SPAN>(inputs, depth, order, to);
}

// Multiplies all rows by one panel's weights for one block of inputs.
struct Block {
    const Linear& op;
    const float* x;  // or a `RoundedRow` for each row, if the inputs are rounded
    long rows, start, depth, panel;
    const char* weights;
    long bytes;
    Sums sums;

    template <class Reader> void add_squares(Reader reader) const {
        Floats low = load(sums.from), high = load(sums.from + LANES);
        reader.each([&](long input, Floats first, Floats second) INLINED {
            if (!x[input]) return;  // padding
            low = accumulate<Reader>(first, first, low);
            high = accumulate<Reader>(second, second, high);
        });
        write(sums.to, low);
        write(sums.to + LANES, high);
    }

    // The next block is prefetched meanwhile, a share of it by each tile.
    template <class Reader> INLINE void multiply(Reader reader) const {
        if (op.squares) return add_squares(reader);
        constexpr long APART = INPUTS_IN<typename Reader::Element> == 2 ? PAIRED_STRIDE : STRIDE;
        long tiles = ceiling(rows, TILE_ROWS), share = bytes / tiles;
        long step = ceiling(share, reader.depth), least = rows / tiles, longer = rows % tiles;
        for (long index = 0, row = 0; index < tiles; index++) {
            long count = least + (index < longer);
            reader.ahead = {weights + (tiles == 1 ? NEAR_BYTES : bytes + index * share), step};
            Sums own{sums.from + row * sums.from_stride, sums.from_stride, sums.to + row * sums.to_stride, sums.to_stride};
            // The sums that the next tile starts from. After the last rows come the first of the next panel.
            const float* next = index + 1 < tiles ? own.to + count * own.to_stride : sums.to + PANEL;
            for (long at = 0; at < count * own.to_stride; at += own.to_stride)
                UNROLL for (long line = 0; line < PANEL * 4; line += LINE_BYTES) __builtin_prefetch((const char*)(next + at) + line, 1, 2);
            tile<TILE_ROWS, APART>(count, x + row * APART, reader, own);
            row += count;
        }
    }

    template <long SPAN, Format FORMAT> INLINE void multiply_integers(PackedQuads<FORMAT> packed, const GroupScales* groups) const {
        const RoundedRow* rounded = (const RoundedRow*)x;
        BlockScales scales{groups, depth, op.encoding.group};
        if (rows <= ROWS_READ_PACKED) integer_tiles<SPAN>(rounded, rows, packed, scales, sums, weights + NEAR_BYTES, bytes);
        else integer_tiles<SPAN>(rounded, rows, UnpackedQuads<FORMAT>(packed, depth), scales, sums, weights + bytes, bytes);
    }

    template <Format FORMAT> INLINE void multiply_quantized() const {
        const Encoding& encoding = op.encoding;
        Sections sections = sections_of(FORMAT, encoding, depth);
        GroupScales scales[DEPTH / MIN_GROUP];
        decode_scales(encoding, {weights, start, depth, panel, ceiling(op.outputs, PANEL)}, scales);

        const char* codes = weights + sections.codes;
        const uint32_t* high_codes = (const uint32_t*)(weights + sections.high_codes);
        if constexpr (has_integer_codes(FORMAT)) {
            if (rounds_inputs(op)) {
                PackedQuads<FORMAT> packed{high_codes, (const uint32_t*)codes};
                if (encoding.group < LONG_SPAN) return multiply_integers<MIN_GROUP>(packed, scales);
                return multiply_integers<LONG_SPAN>(packed, scales);
            }
        }
        for (long at = 0; at < sections.codes; at += LINE_BYTES) __builtin_prefetch(weights + NEAR_BYTES + at, 0, 2);
        long step = HAS_CODEBOOK<FORMAT> ? PANEL * encoding.index_bits / 8 : PANEL * 2;  // half of a row of words
        Quantized<FORMAT> reader{encoding, scales, high_codes, (const uint32_t*)codes, depth, {codes + NEAR_BYTES, step}};
        if (rows <= ROWS_READ_PACKED && !op.squares) return tile<ROWS_READ_PACKED>(rows, x, reader, sums);
        alignas(64) float wide[DEPTH * PANEL];
        reader.each([&](long input, Floats first, Floats second) INLINED {
            write(wide + input * PANEL, first);
            write(wide + input * PANEL + LANES, second);
        });
        multiply(Dense<float>{wide, depth, PANEL});
    }

    void run() const {
        switch (op.format) {
            case FLOAT32: return multiply(Dense<float>{(const float*)weights, depth, PANEL});
            case FLOAT16: return multiply(Dense<Half>{(const Half*)weights, depth, PANEL});
            case BFLOAT16: return multiply(Dense<Brain>{(const Brain*)weights, depth, PANEL});
            case BFLOAT16_PAIRS: return multiply(Dense<Pair>{(const Pair*)weights, depth / 2, PANEL});
            case UINT2: return multiply_quantized<UINT2>();
            case UINT3: return multiply_quantized<UINT3>();
            case UINT4: return multiply_quantized<UINT4>();
            case UINT5: return multiply_quantized<UINT5>();
            case UINT6: return multiply_quantized<UINT6>();
            case UINT8: return multiply_quantized<UINT8>();
            case TABLE4: return multiply_quantized<TABLE4>();
            case FP8: return multiply_quantized<FP8>();
            case CODEBOOK2: return multiply_quantized<CODEBOOK2>();
            case CODEBOOK4: return multiply_quantized<CODEBOOK4>();
        }
    }
};

// Multiplies ROWS rows by one block of `count` panels, of which `first` is the first, in STREAMS streams.
// Returns how many of the panels that took. The others are too few for each stream to have one.
template <int ROWS, int STREAMS> long multiply_streams(const Block& first, long count) {
    long each = count / STREAMS;
    with_type(first.op.format, [&](auto* type) INLINED {
        using Stored = std::remove_pointer_t<decltype(type)>;
        constexpr long APART = INPUTS_IN<Stored> == 2 ? PAIRED_STRIDE : STRIDE;
        long depth = first.depth / INPUTS_IN<Stored>, from_step = first.sums.from == ZEROS ? 0 : PANEL;
        Spacing spacing{each * depth * PANEL, each * from_step, each * PANEL};
        Sums sums = first.sums;
        for (long panel = 0; panel < each; panel++, sums.from += from_step, sums.to += PANEL)
            streamed_tile<ROWS, STREAMS, APART>(first.x, (const Stored*)first.weights + panel * depth * PANEL, depth, sums, spacing);
    });
    return each * STREAMS;
}

// The same, with as many streams as the registers hold sums for. It takes no panel where they would gain nothing.
inline long multiply_streams(const Block& first, long count) {
    if (first.op.format >= UINT2 || first.op.squares) return 0;
    switch (first.rows) {
        case 1: return multiply_streams<1, 4>(first, count);
        case 2: return multiply_streams<2, 3>(first, count);
        case 3: return multiply_streams<3, 2>(first, count);
        default: return 0;
    }
}

// Multiplies a range of rows by a range of panels. With `sources`, row i of `out` is made from row sources[i] of x.
inline void multiply(const Linear& op, Range rows, Range own, const int32_t* sources = nullptr) {
    alignas(64) float x[ROWS_AT_ONCE * PAIRED_STRIDE];
    alignas(64) float edge[ROWS_AT_ONCE * PANEL];  // the sums of a last panel that `out` has no room for
    long panels = ceiling(op.outputs, PANEL), batches = ceiling(rows.end - rows.start, ROWS_AT_ONCE), ragged = op.outputs % PANEL;
    long whole_panels = op.outputs / PANEL;
    bool paired = op.format == BFLOAT16_PAIRS;
    long most = paired ? PAIRED_DEPTH : DEPTH, apart = paired ? PAIRED_STRIDE : STRIDE;
    bool rounded = rounds_inputs(op);
    __m128i order = rounded ? quad_order(op.format) : __m128i{};
    for (long batch = 0; batch < batches && own.start < own.end; batch++) {
        Range some = part_of(rows.end - rows.start, batch, batches);
        long first = rows.start + some.start, end = rows.start + some.end;
        for (long start = 0; start < op.columns; start += most) {
            long depth = std::min(most, op.columns - start), bytes = bytes_of(op, depth);
            const char* weights = op.weights + panels * bytes_of(op, start);
            for (long row = first; row < end; row++) {
                const float* from = op.x + (sources ? sources[row] : row) * op.inputs;
                if (rounded) gather_rounded(op, from, start, depth, order, ((RoundedRow*)x)[row - first]);
                else gather(op, from, start, depth, x + (row - first) * apart);
            }
            auto block_of = [&](long panel) INLINED {
                bool whole = panel < whole_panels;
                float* to = whole ? op.out + first * op.out_stride + panel * PANEL : edge;
                long stride = whole ? op.out_stride : PANEL;
                Sums sums = start ? Sums{to, stride, to, stride} : Sums{op.bias ? op.bias + panel * PANEL : ZEROS, 0, to, stride};
                return Block{op, x, end - first, start, depth, panel, weights + panel * bytes, bytes, sums};
            };
            long streamed = multiply_streams(block_of(own.start), std::min(own.end, whole_panels) - own.start);
            for (long panel = own.start + streamed; panel < own.end; panel++) block_of(panel).run();
        }
        for (long row = first; ragged && own.end == panels && row < end; row++)
            memcpy(op.out + row * op.out_stride + op.outputs - ragged, edge + (row - first) * PANEL, ragged * sizeof(float));
    }
}

inline void run(const Linear& op) {
    long panels = ceiling(op.outputs, PANEL);
    // Given enough rows, a thread takes the same ones as in the operators around it, and so finds them in its cache.
    if (op.rows >= OWN_ROWS * omp_get_num_threads()) multiply(op, own_part(op.rows), {0, panels});
    else multiply(op, {0, op.rows}, own_part(panels));
}
