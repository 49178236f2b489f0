// SIMD vectors, AVX-512 or AVX2 as the build allows, and the number formats that are loaded into them.
#pragma once
#include <immintrin.h>
#include <omp.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>

#define INLINE inline __attribute__((always_inline))
#define INLINED __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

#ifdef __AVX512F__
#define WIDE(name) _mm512_##name
constexpr long LANES = 16;
#else
#define WIDE(name) _mm256_##name
constexpr long LANES = 8;
#endif

typedef float Floats __attribute__((vector_size(LANES * 4)));
typedef int32_t Ints __attribute__((vector_size(LANES * 4)));
typedef uint32_t Words __attribute__((vector_size(LANES * 4)));
typedef uint16_t Shorts __attribute__((vector_size(LANES * 2)));
typedef long long Raw __attribute__((vector_size(LANES * 4)));
typedef long long RawShorts __attribute__((vector_size(LANES * 2)));

struct Half { uint16_t bits; };
struct Brain { uint16_t bits; };  // bfloat16
struct Pair { Brain first, second; };  // two neighbouring inputs, for the bfloat16 dot-product instruction

template <class Stored> constexpr long INPUTS_IN = std::is_same_v<Stored, Pair> ? 2 : 1;

// As engine/kernels/cpu/library.py numbers them.
enum Format : long {
    FLOAT32, FLOAT16, BFLOAT16, BFLOAT16_PAIRS,
    UINT2, UINT3, UINT4, UINT5, UINT6, UINT8, TABLE4, FP8, CODEBOOK2, CODEBOOK4
};

template <class Vector> INLINE Vector read(const void* from) {
    Vector vector;
    memcpy(&vector, from, sizeof vector);
    return vector;
}
template <class Vector> INLINE void write(void* to, Vector vector) { memcpy(to, &vector, sizeof vector); }

INLINE Floats all(float value) { return WIDE(set1_ps)(value); }
INLINE Floats fused(Floats a, Floats b, Floats c) { return WIDE(fmadd_ps)(a, b, c); }
INLINE Floats larger(Floats a, Floats b) { return WIDE(max_ps)(a, b); }
INLINE Floats floats(Words whole) { return __builtin_convertvector((Ints)whole, Floats); }

INLINE Floats load(const float* from) { return read<Floats>(from); }
INLINE Floats load(const Pair* from) { return read<Floats>(from); }
INLINE Floats load(const Half* from) { return WIDE(cvtph_ps)(read<RawShorts>(from)); }
INLINE Floats load(const Brain* from) { return (Floats)((Words)WIDE(cvtepu16_epi32)(read<RawShorts>(from)) << 16); }

INLINE void narrow(float& to, float value) { to = value; }
INLINE void narrow(Half& to, float value) { to.bits = _cvtss_sh(value, _MM_FROUND_TO_NEAREST_INT); }
INLINE void narrow(Brain& to, float value) {
    uint32_t bits = read<uint32_t>(&value);
    to.bits = value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// Writes x at index `at` of a row, in the form that multiplies `Stored`: floats, or pairs that take half the room.
template <class Stored> INLINE void put(float* row, long at, Floats x) {
    if constexpr (INPUTS_IN<Stored> == 1) return write(row + at, x);
#ifdef __AVX512BF16__
    write(row + at / 2, _mm512_cvtneps_pbh(x));
#else
    Words rounded = x == x ? ((Words)x + 0x7fff + ((Words)x >> 16 & 1)) >> 16 : Words{} + 0x7fc0;
    write(row + at / 2, __builtin_convertvector(rounded, Shorts));
#endif
}

// Loads the first `count` floats, and zeros after them.
INLINE Floats load_some(const float* from, long count) {
    if (count >= LANES) return load(from);
    float some[LANES] = {};
    memcpy(some, from, count * sizeof(float));
    return load(some);
}
INLINE void write_some(float* to, Floats vector, long count) {
    if (count >= LANES) return write(to, vector);
    float some[LANES];
    write(some, vector);
    memcpy(to, some, count * sizeof(float));
}

INLINE Ints lane_numbers() {
    Ints numbers = {};
    UNROLL for (int lane = 0; lane < LANES; lane++) numbers[lane] = lane;
    return numbers;
}

template <class Join> INLINE float fold(Floats vector, Join join) {
    UNROLL for (int apart = LANES / 2; apart; apart /= 2) vector = join(vector, __builtin_shuffle(vector, lane_numbers() ^ apart));
    return vector[0];
}
INLINE float total(Floats vector) { return fold(vector, [](Floats a, Floats b) INLINED { return a + b; }); }
INLINE float largest(Floats vector) { return fold(vector, [](Floats a, Floats b) INLINED { return larger(a, b); }); }

// Returns exp(x) within an ulp or two, as 2^n times a Taylor series in the remainder. NaN stays NaN.
INLINE Floats exponential(Floats x) {
    constexpr float ROUNDER = 12582912.f;  // adding 1.5 * 2^23 leaves the nearest whole number in the low bits
    x = WIDE(min_ps)(all(88.f), x);
    Floats shifted = fused(x, all(1.44269504f), all(ROUNDER)), n = shifted - ROUNDER;
    Floats rest = fused(n, all(2.12194440e-4f), fused(n, all(-0.693359375f), x)), series = all(1.f / 5040);
    UNROLL for (float term : {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f}) series = fused(series, rest, all(term));
    // Results near the smallest float become 0, since arithmetic on subnormal numbers is a hundred times slower.
    return x < -60.f ? all(0) : series * (Floats)(((Words)shifted + 127) << 23);
}

INLINE Floats hyperbolic_tangent(Floats x) {
    Floats square = x * x;  // near 0 the quotient would lose its digits
    Floats series = x * (1.f + square * (-1.f / 3 + square * (2.f / 15 + square * (-17.f / 315 + square * (62.f / 2835)))));
    return square < 0.0625f ? series : 1.f - 2.f / (exponential(x + x) + 1.f);
}

// Calls `use` with a null pointer of the type that a pool or a dense matrix is stored in.
template <class Use> INLINE void with_type(Format format, Use use) {
    if (format == FLOAT32) use((float*)nullptr);
    else if (format == FLOAT16) use((Half*)nullptr);
    else if (format == BFLOAT16) use((Brain*)nullptr);
    else use((Pair*)nullptr);
}

struct Range { long start, end; };

INLINE Range part_of(long count, long part, long parts) { return {count * part / parts, count * (part + 1) / parts}; }
// Returns the calling thread's share of `count` items.
INLINE Range own_part(long count) { return part_of(count, omp_get_thread_num(), omp_get_num_threads()); }
INLINE long ceiling(long count, long unit) { return (count + unit - 1) / unit; }
