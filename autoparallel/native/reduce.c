// Reductions in host memory. MPI's reductions lack bool and half precision, and treat NaN differently by rank.
#include "error.h"
#include "tensor.h"

#include <math.h>
#include <string.h>

static inline uint32_t to_bits(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static inline float from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

// Drops the low `dropped` bits, rounding to nearest with ties to even.
static inline uint32_t round_to_even(uint32_t bits, int dropped) {
    return (bits + (1U << (dropped - 1)) - 1 + ((bits >> dropped) & 1)) >> dropped;
}

static inline float from_bfloat16(uint16_t bits) { return from_bits((uint32_t)bits << 16); }
static inline uint16_t to_bfloat16(float value) {
    return isnan(value) ? 0x7fc0 : (uint16_t)round_to_even(to_bits(value), 16);
}

// A float16 has 13 fewer fraction bits than a float32, and an exponent bias that is lower by 112.
static inline float from_float16(uint16_t bits) {
    uint32_t magnitude = to_bits(from_bits((bits & 0x7fffU) << 13) * 0x1p112F);
    bool is_finite = (bits & 0x7c00) != 0x7c00;
    return from_bits((bits & 0x8000U) << 16 | magnitude | (is_finite ? 0 : to_bits(INFINITY)));
}

static inline uint16_t to_float16(float value) {
    float magnitude = fabsf(value);
    uint32_t normal = round_to_even(to_bits(magnitude) - (112U << 23), 13);
    uint32_t subnormal = to_bits(magnitude + 0.5F) - to_bits(0.5F); // one ULP of 0.5 is the smallest float16
    uint32_t finite = magnitude < 0x1p-14F ? subnormal : normal;
    uint32_t sign = (to_bits(value) >> 16) & 0x8000;
    return isnan(value) ? 0x7e00 : (uint16_t)(sign | (magnitude < 65520.0F ? finite : 0x7c00));
}

#define IDENTITY(value) (value)
#define CANONICAL_NAN(value) (isnan(value) ? NAN : (value))
#define NEVER_NAN(value) false

enum { BLOCK_SIZE = 512 }; // elements per block, so that the accumulator stays in the cache

#define FOR_EACH_ELEMENT(statement)                                                                                    \
    for (size_t i = 0; i < length; i++) {                                                                              \
        statement;                                                                                                     \
    }

#define DEFINE_COMBINE(name, Stored, Wide, widen, narrow, is_nan)                                                      \
    static void name(Reduction reduction, const char *const *terms, int count, char *total, size_t elements) {         \
        for (size_t start = 0; start < elements; start += BLOCK_SIZE) {                                                \
            size_t length = elements - start < BLOCK_SIZE ? elements - start : BLOCK_SIZE;                             \
            Wide accumulator[BLOCK_SIZE];                                                                              \
            const Stored *term = (const Stored *)terms[0] + start;                                                     \
            FOR_EACH_ELEMENT(accumulator[i] = widen(term[i]))                                                          \
            for (int member = 1; member < count; member++) {                                                           \
                term = (const Stored *)terms[member] + start;                                                          \
                if (reduction == SUM)                                                                                  \
                    FOR_EACH_ELEMENT(accumulator[i] += widen(term[i]))                                                 \
                else if (reduction == PROD)                                                                            \
                    FOR_EACH_ELEMENT(accumulator[i] *= widen(term[i]))                                                 \
                else if (reduction == MAX)                                                                             \
                    FOR_EACH_ELEMENT(Wide next = widen(term[i]);                                                       \
                                     if (next > accumulator[i] || is_nan(next)) accumulator[i] = next)                 \
                else                                                                                                   \
                    FOR_EACH_ELEMENT(Wide next = widen(term[i]);                                                       \
                                     if (next < accumulator[i] || is_nan(next)) accumulator[i] = next)                 \
            }                                                                                                          \
            FOR_EACH_ELEMENT(((Stored *)total)[start + i] = narrow(accumulator[i]))                                    \
        }                                                                                                              \
    }

#define DEFINE_FOR_INTEGERS(name, Integer) DEFINE_COMBINE(name, Integer, Integer, IDENTITY, IDENTITY, NEVER_NAN)

DEFINE_COMBINE(combine_float16, uint16_t, float, from_float16, to_float16, isnan)
DEFINE_COMBINE(combine_bfloat16, uint16_t, float, from_bfloat16, to_bfloat16, isnan)
DEFINE_COMBINE(combine_float32, float, float, IDENTITY, CANONICAL_NAN, isnan)
DEFINE_COMBINE(combine_float64, double, double, IDENTITY, CANONICAL_NAN, isnan)
DEFINE_FOR_INTEGERS(combine_int8, int8_t)
DEFINE_FOR_INTEGERS(combine_int16, int16_t)
DEFINE_FOR_INTEGERS(combine_int32, int32_t)
DEFINE_FOR_INTEGERS(combine_int64, int64_t)
DEFINE_FOR_INTEGERS(combine_uint8, uint8_t)
DEFINE_FOR_INTEGERS(combine_uint16, uint16_t)
DEFINE_FOR_INTEGERS(combine_uint32, uint32_t)
DEFINE_FOR_INTEGERS(combine_uint64, uint64_t)

static void combine_bool(Reduction reduction, const char *const *terms, int count, char *total, size_t elements) {
    bool is_any = reduction == SUM || reduction == MAX;
    combine_uint8(is_any ? MAX : MIN, terms, count, total, elements);
}

static void (*const COMBINERS[])(Reduction, const char *const *, int, char *, size_t) = {
    [FLOAT16] = combine_float16, [BFLOAT16] = combine_bfloat16, [FLOAT32] = combine_float32,
    [FLOAT64] = combine_float64, [INT8] = combine_int8,         [INT16] = combine_int16,
    [INT32] = combine_int32,     [INT64] = combine_int64,       [UINT8] = combine_uint8,
    [UINT16] = combine_uint16,   [UINT32] = combine_uint32,     [UINT64] = combine_uint64,
    [BOOL] = combine_bool,
};

bool is_reducible(ElementType type) { return (size_t)type < COUNT(COMBINERS) && COMBINERS[type]; }

void reduce_terms(Reduction reduction, ElementType type, const char *const *terms, int count, char *total,
                  size_t elements) {
    COMBINERS[type](reduction, terms, count, total, elements);
}
