#include "tensor.h"

#include <inttypes.h>
#include <stdio.h>

size_t get_element_size(ElementType type) {
    switch (type) {
    case FLOAT64:
    case INT64:
    case UINT64:
        return 8;
    case FLOAT32:
    case INT32:
    case UINT32:
        return 4;
    case FLOAT16:
    case BFLOAT16:
    case INT16:
    case UINT16:
        return 2;
    case BOOL:
    case INT8:
    case UINT8:
        return 1;
    default:
        return type >= FLOAT8_FIRST && type <= FLOAT8_LAST;
    }
}

size_t count_elements(const Shape *shape, int first_dim, int end_dim) {
    size_t elements = 1;
    for (int dim = first_dim; dim < end_dim; dim++)
        elements *= (size_t)shape->dims[dim];
    return elements;
}

size_t count_bytes(const Shape *shape) { return count_elements(shape, 0, shape->ndim) * get_element_size(shape->type); }

ShapeText format_shape(const Shape *shape) {
    ShapeText result = {"["};
    size_t used = 1;
    for (int dim = 0; dim < shape->ndim; dim++) {
        const char *comma = dim ? ", " : "";
        used += (size_t)snprintf(result.text + used, sizeof result.text - used, "%s%" PRId64, comma, shape->dims[dim]);
    }
    result.text[used] = ']';
    return result;
}
