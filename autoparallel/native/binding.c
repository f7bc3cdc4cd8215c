#define _GNU_SOURCE
#include "binding.h"

#include <stdlib.h>
#include <string.h>
#include <time.h>

// Tests register the device's ops for the CPU, against a mock of NCCL.
#ifndef DEVICE_PROVIDER
#define DEVICE_PROVIDER "CUDAExecutionProvider"
#endif

EXPORTED const char *const autoparallel_device_provider = DEVICE_PROVIDER;

enum { DEVICE_SCRATCHES = 2 };

static Api api;

typedef struct {
    OrtCustomOp description; // must be first, so that an OrtCustomOp pointer can be cast to this type
    const Op *op;
    bool is_on_device;
} Registration;

static Error check_status(OrtStatus *status) {
    if (!status)
        return NULL;
    Error error = format_error("%s", api.GetErrorMessage(status));
    api.ReleaseStatus(status);
    return error;
}

/* The code distinguishes a failed collective from a kernel that rejects its inputs. */
static OrtStatus *create_ort_status(Error error) { return error ? api.CreateStatus(STATUS_ENGINE_ERROR, error) : NULL; }

static size_t get_first_result_index(bool is_on_device) { return is_on_device ? 1 + DEVICE_SCRATCHES : 1; }

// Tensors

static Error read_shape(const OrtTensorTypeAndShapeInfo *info, Shape *shape) {
    ONNXTensorElementDataType type = 0;
    size_t ndim = 0;
    TRY(check_status(api.GetTensorElementType(info, &type)));
    TRY(check_status(api.GetDimensionsCount(info, &ndim)));
    if (!get_element_size((ElementType)type))
        return format_error("the op library does not support ONNX type %u", type);
    if (ndim > MAX_DIMS)
        return format_error("the op library supports at most %d dims, got %zu", MAX_DIMS, ndim);
    *shape = (Shape){.type = (ElementType)type, .ndim = (int)ndim};
    return check_status(api.GetDimensions(info, shape->dims, ndim));
}

static Error read_tensor(const OrtValue *value, Shape *shape, char **data) {
    OrtTensorTypeAndShapeInfo *info = NULL;
    if (!value)
        return format_error("an input or output of the node is omitted");
    TRY(check_status(api.GetTensorTypeAndShape(value, &info)));
    Error error = read_shape(info, shape);
    api.ReleaseTensorTypeAndShapeInfo(info);
    return error ? error : check_status(api.GetTensorMutableData((OrtValue *)value, (void **)data));
}

Error read_input(const Call *call, size_t index, Shape *shape, const char **data) {
    const OrtValue *value = NULL;
    TRY(check_status(api.KernelContext_GetInput(call->context, index, &value)));
    return read_tensor(value, shape, (char **)data);
}

Error read_sizes(const Call *call, size_t index, Ints *sizes) {
    Shape shape = {0};
    const char *data = NULL;
    TRY(read_input(call, index, &shape, &data));
    *sizes = (Ints){(const int64_t *)data, count_elements(&shape, 0, shape.ndim)};
    return shape.type == INT64 ? NULL : format_error("the sizes input must be int64");
}

static Error write_output(const Call *call, size_t index, const Shape *shape, char **data) {
    OrtValue *value = NULL;
    Shape created = {0};
    TRY(check_status(api.KernelContext_GetOutput(call->context, index, shape->dims, (size_t)shape->ndim, &value)));
    TRY(read_tensor(value, &created, data));
    return created.type == shape->type ? NULL
                                       : format_error("the declared type of a result differs from its actual type");
}

Error write_result(const Call *call, size_t index, const Shape *shape, char **data) {
    if (index >= call->result_count)
        return format_error("the node has too few outputs");
    return write_output(call, get_first_result_index(call->kernel->is_on_device) + index, shape, data);
}

static Error make_single_result(Caller *caller, const Shape *shape, char **data) {
    return write_result((Call *)caller, 0, shape, data);
}

static Error make_device_scratch(Caller *caller, size_t bytes, char **data) {
    Call *call = (Call *)caller;
    if (call->scratch_count == DEVICE_SCRATCHES)
        return format_error("the node has no unused scratch output");
    return write_output(call, 1 + call->scratch_count++, &(Shape){UINT8, 1, {(int64_t)bytes}}, data);
}

// Kernels

static int64_t get_time_ns(void) {
    struct timespec time;
    clock_gettime(CLOCK_REALTIME, &time);
    return time.tv_sec * 1000000000LL + time.tv_nsec;
}

static Error run_kernel(Kernel *kernel, OrtKernelContext *context) {
    Call call = {{make_single_result, make_device_scratch, NULL}, kernel, context, 0, 0, 0};
    size_t input_count = 0;
    size_t output_count = 0;
    TRY(check_status(api.KernelContext_GetInputCount(context, &input_count)));
    TRY(check_status(api.KernelContext_GetOutputCount(context, &output_count)));
    if (input_count < FIRST_TENSOR || output_count < get_first_result_index(kernel->is_on_device))
        return format_error("the node has too few inputs or outputs");
    call.tensor_count = input_count - FIRST_TENSOR;
    call.result_count = output_count - get_first_result_index(kernel->is_on_device);
    if (kernel->is_on_device)
        TRY(check_status(api.KernelContext_GetGPUComputeStream(context, &call.caller.stream)));
    TRY(kernel->op->run(&call));
    char *unused = NULL;
    while (kernel->is_on_device && call.scratch_count < DEVICE_SCRATCHES)
        TRY(make_device_scratch(&call.caller, 0, &unused));
    OrtValue *token = NULL;
    return check_status(api.KernelContext_GetOutput(context, TOKEN, (const int64_t[]){0}, 1, &token));
}

static OrtStatus *compute_kernel(void *pointer, OrtKernelContext *context) {
    Kernel *kernel = pointer;
    Status *status = &autoparallel_status;
    lock_tasks();
    bool is_traced = status->event_count < status->event_capacity;
    int64_t start = is_traced ? get_time_ns() : 0;
    Error error = run_kernel(kernel, context);
    if (is_traced)
        status->events[status->event_count++] = (Event){kernel->label, start, get_time_ns()};
    unlock_tasks();
    return create_ort_status(error);
}

static int64_t get_int_attribute(const OrtKernelInfo *info, const char *name, int64_t default_value) {
    int64_t value = 0;
    return check_status(api.KernelInfoGetAttribute_int64(info, name, &value)) ? default_value : value;
}

static Error read_ints_attribute(const OrtKernelInfo *info, const char *name, Ints *ints) {
    size_t count = 0;
    if (check_status(api.KernelInfoGetAttributeArray_int64(info, name, NULL, &count)) || !count)
        return NULL;
    int64_t *items = calloc(count, sizeof *items);
    if (!items)
        return format_error("out of memory");
    *ints = (Ints){items, count};
    return check_status(api.KernelInfoGetAttributeArray_int64(info, name, items, &count));
}

static Error read_node(const OrtKernelInfo *info, Kernel *kernel) {
    kernel->reduction = get_int_attribute(info, "reduction", SUM);
    kernel->root = get_int_attribute(info, "root", 0);
    kernel->split_axis = get_int_attribute(info, "split_axis", 0);
    kernel->concat_axis = get_int_attribute(info, "concat_axis", 0);
    kernel->ticket = get_int_attribute(info, "ticket", NO_TICKET);
    kernel->rank = get_int_attribute(info, "rank", 0);
    kernel->size = get_int_attribute(info, "size", 0);
    TRY(read_ints_attribute(info, "group", &kernel->group));
    TRY(read_ints_attribute(info, "groups", &kernel->groups));
    size_t bytes = 0;
    TRY(check_status(api.KernelInfo_GetNodeName(info, NULL, &bytes)));
    kernel->label = calloc(bytes + 1, 1);
    return kernel->label ? check_status(api.KernelInfo_GetNodeName(info, kernel->label, &bytes))
                         : format_error("out of memory");
}

static void destroy_kernel(void *pointer) {
    Kernel *kernel = pointer;
    free((void *)kernel->group.items);
    free((void *)kernel->groups.items);
    free(kernel->label);
    free(kernel);
}

static OrtStatus *create_kernel(const OrtCustomOp *op, const OrtApi *unused, const OrtKernelInfo *info,
                                void **created) {
    (void)unused;
    const Registration *registration = (const Registration *)op;
    Kernel *kernel = calloc(1, sizeof *kernel);
    if (!kernel)
        return create_ort_status("out of memory");
    kernel->op = registration->op;
    kernel->is_on_device = registration->is_on_device;
    Error error = read_node(info, kernel);
    if (error)
        destroy_kernel(kernel);
    else
        *created = kernel;
    return create_ort_status(error);
}

// The description of the ops

static bool is_on_device(const OrtCustomOp *op) { return ((const Registration *)op)->is_on_device; }
static const char *get_name(const OrtCustomOp *op) { return ((const Registration *)op)->op->name; }
static const char *get_provider(const OrtCustomOp *op) { return is_on_device(op) ? DEVICE_PROVIDER : NULL; }
static size_t get_output_count(const OrtCustomOp *op) { return get_first_result_index(is_on_device(op)) + 1; }

static ONNXTensorElementDataType get_output_type(const OrtCustomOp *op, size_t index) {
    if (index == TOKEN)
        return INT64;
    return index < get_first_result_index(is_on_device(op)) ? UINT8 : ANY_TYPE;
}

static OrtCustomOpInputOutputCharacteristic get_output_kind(const OrtCustomOp *op, size_t index) {
    return index < get_first_result_index(is_on_device(op)) ? REQUIRED : VARIADIC;
}

#define UNUSED __attribute__((unused))
static size_t get_input_count(UNUSED const OrtCustomOp *op) { return FIRST_TENSOR + 1; }
static int get_min_arity(UNUSED const OrtCustomOp *op) { return 0; }
static int is_homogeneous(UNUSED const OrtCustomOp *op) { return true; }

static ONNXTensorElementDataType get_input_type(UNUSED const OrtCustomOp *op, size_t index) {
    return index < FIRST_TENSOR ? INT64 : ANY_TYPE;
}

static OrtCustomOpInputOutputCharacteristic get_input_kind(UNUSED const OrtCustomOp *op, size_t index) {
    return index < FIRST_TENSOR ? REQUIRED : VARIADIC;
}

static OrtMemType get_input_memory_type(const OrtCustomOp *op, size_t index) {
    bool is_sizes = index == SPLIT_SIZES || index == CONCAT_SIZES;
    return is_sizes && is_on_device(op) ? CPU_INPUT_MEMORY : DEFAULT_MEMORY;
}

static const OrtCustomOp DESCRIPTION = {
    .version = API_VERSION,
    .GetName = get_name,
    .GetExecutionProviderType = get_provider,
    .GetInputTypeCount = get_input_count,
    .GetInputType = get_input_type,
    .GetInputCharacteristic = get_input_kind,
    .GetInputMemoryType = get_input_memory_type,
    .GetVariadicInputMinArity = get_min_arity,
    .GetVariadicInputHomogeneity = is_homogeneous,
    .GetOutputTypeCount = get_output_count,
    .GetOutputType = get_output_type,
    .GetOutputCharacteristic = get_output_kind,
    .GetVariadicOutputMinArity = get_min_arity,
    .GetVariadicOutputHomogeneity = is_homogeneous,
    .CreateKernelV2 = create_kernel,
    .KernelComputeV2 = compute_kernel,
    .KernelDestroy = destroy_kernel,
};

// Sessions keep pointers to a domain, so each domain is created once and never freed.
static Error add_domain(OrtSessionOptions *options, bool on_device) {
    static OrtCustomOpDomain *domains[2];
    static Registration registrations[2][OP_COUNT];
    OrtCustomOpDomain **domain = &domains[on_device];
    if (!*domain) {
        TRY(check_status(api.CreateCustomOpDomain(on_device ? "ai.autoparallel.nccl" : "ai.autoparallel.mpi", domain)));
        for (size_t i = 0; i < OP_COUNT; i++) {
            Registration *registration = &registrations[on_device][i];
            *registration = (Registration){DESCRIPTION, &OPS[i], on_device};
            if (OPS[i].has_device_kernel || !on_device)
                TRY(check_status(api.CustomOpDomain_Add(*domain, &registration->description)));
        }
    }
    return check_status(api.AddCustomOpDomain(options, *domain));
}

// ONNX Runtime calls this when the library is registered with the options of a session.
EXPORTED OrtStatus *RegisterCustomOps(OrtSessionOptions *options, const OrtApiBase *base) {
    void *const *table = (void *const *)base->GetApi(API_VERSION);
    if (!table) {
        OrtStatus *(*create_status)(OrtErrorCode, const char *) = *(void *const *)base->GetApi(1);
        return create_status(STATUS_FAIL, "the op library needs ONNX Runtime 1.16 or later");
    }
    lock_tasks();
#define READ_FUNCTION(index, Result, name, ...) api.name = table[index];
    API_FUNCTIONS(READ_FUNCTION)
    Error error = add_domain(options, false);
    if (!error)
        error = add_domain(options, true);
    unlock_tasks();
    return create_ort_status(error);
}
