// Element types and shapes, and the arithmetic of reductions.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// The values are those of ONNX's TensorProto.DataType.
typedef enum {
    FLOAT32 = 1,
    UINT8,
    INT8,
    UINT16,
    INT16,
    INT32,
    INT64,
    BOOL = 9,
    FLOAT16,
    FLOAT64,
    UINT32,
    UINT64,
    BFLOAT16 = 16,
    FLOAT8_FIRST,
    FLOAT8_LAST = 20,
} ElementType;

typedef enum { SUM, MAX, MIN, PROD } Reduction;

enum { MAX_DIMS = 16 };

// Unused dims are 0, so that equal shapes have equal bytes.
typedef struct {
    ElementType type;
    int ndim;
    int64_t dims[MAX_DIMS];
} Shape;

typedef struct {
    char text[MAX_DIMS * 22 + 16];
} ShapeText;

// Returns 0 for an unsupported type.
size_t get_element_size(ElementType type);
size_t count_elements(const Shape *shape, int first_dim, int end_dim);
size_t count_bytes(const Shape *shape);
ShapeText format_shape(const Shape *shape);

bool is_reducible(ElementType type);
// Reduces `terms` in order into `total`, which may be one of them. Half precision is accumulated in float32. NaNs are
// canonicalized, so members that reduce the same terms get the same bits.
void reduce_terms(Reduction reduction, ElementType type, const char *const *terms, int count, char *total,
                  size_t elements);
