// The binding to ONNX Runtime. Every op has the same operands, so that all share one OrtCustomOp description:
//
//     token, [scratch, scratch,] results... = Op(token, split_sizes, concat_sizes, device_anchor, tensors...)
//
// The token is an empty tensor that each op passes to the next, which orders them. Unused sizes are empty too. Only
// device ops have scratch outputs, which are temporary buffers that ONNX Runtime frees in stream order. The device
// anchor is never read: it stops ONNX Runtime from moving a device op to the CPU because all its inputs are small.
#pragma once

#include "onnxruntime.h"
#include "tasks.h"

enum { TOKEN, SPLIT_SIZES, CONCAT_SIZES, DEVICE_ANCHOR, FIRST_TENSOR };

typedef struct Op Op;

// The state of one node. A missing attribute is 0 or empty, except that a missing `ticket` is NO_TICKET.
typedef struct {
    const Op *op;
    bool is_on_device;
    char *label;
    Ints group, groups;
    int64_t reduction, root, split_axis, concat_axis, ticket, rank, size;
    Group *members; // looked up on the first run
    bool has_joined;
} Kernel;

// One invocation of a kernel.
typedef struct {
    Caller caller; // must be first, so that a Caller pointer can be cast to a Call pointer
    Kernel *kernel;
    OrtKernelContext *context;
    size_t tensor_count, result_count, scratch_count;
} Call;

struct Op {
    const char *name;
    Error (*run)(Call *call);
    Kind kind;
    bool has_device_kernel;
};

enum { OP_COUNT = 13 };
extern const Op OPS[OP_COUNT];

Error read_input(const Call *call, size_t index, Shape *shape, const char **data);
Error read_sizes(const Call *call, size_t index, Ints *sizes);
// Allocates result `index`, which must have the element type of the call's tensors.
Error write_result(const Call *call, size_t index, const Shape *shape, char **data);
