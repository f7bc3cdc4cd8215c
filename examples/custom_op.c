// An ONNX Runtime custom op library with one kernel, com.example.SegmentSum. custom_op.py compiles and loads it.
//
// So that it needs only a C compiler, it uses the subset of the C API that autoparallel declares for its own ops.
// That header is internal: build your own libraries against ONNX Runtime's onnxruntime_c_api.h.
#include "onnxruntime.h"

#define RETURN_IF_ERROR(call)                                                                                          \
    do {                                                                                                               \
        OrtStatus *status = (call);                                                                                    \
        if (status)                                                                                                    \
            return status;                                                                                             \
    } while (0)

enum { FLOAT32 = 1, INT64 = 7 }; // as in onnx.TensorProto

static Api api;

// Fails unless the input has exactly dim_count dimensions.
static OrtStatus *read_input(OrtKernelContext *context, size_t index, size_t dim_count, int64_t *dims, void **data) {
    const OrtValue *value = NULL;
    OrtTensorTypeAndShapeInfo *info = NULL;
    size_t actual_count = 0;
    RETURN_IF_ERROR(api.KernelContext_GetInput(context, index, &value));
    RETURN_IF_ERROR(api.GetTensorMutableData((OrtValue *)value, data));
    RETURN_IF_ERROR(api.GetTensorTypeAndShape(value, &info));
    OrtStatus *error = api.GetDimensionsCount(info, &actual_count);
    if (!error && actual_count != dim_count)
        error = api.CreateStatus(STATUS_FAIL, "SegmentSum: rows must be a matrix and ids a vector");
    if (!error)
        error = api.GetDimensions(info, dims, dim_count);
    api.ReleaseTensorTypeAndShapeInfo(info);
    return error;
}

static OrtStatus *compute_segment_sum(void *kernel, OrtKernelContext *context) {
    int64_t shape[2], id_count, *ids;
    float *rows, *sums;
    RETURN_IF_ERROR(read_input(context, 0, 2, shape, (void **)&rows));
    RETURN_IF_ERROR(read_input(context, 1, 1, &id_count, (void **)&ids));
    if (id_count != shape[0])
        return api.CreateStatus(STATUS_FAIL, "SegmentSum: ids must have one element per row");
    for (int64_t row = 0; row < id_count; row++)
        if (ids[row] < (row ? ids[row - 1] : 0) || ids[row] == INT64_MAX)
            return api.CreateStatus(STATUS_FAIL, "SegmentSum: ids must be sorted indices, starting at 0 or above");

    int64_t width = shape[1], output_shape[] = {id_count ? ids[id_count - 1] + 1 : 0, width};
    OrtValue *output = NULL;
    RETURN_IF_ERROR(api.KernelContext_GetOutput(context, 0, output_shape, 2, &output));
    RETURN_IF_ERROR(api.GetTensorMutableData(output, (void **)&sums));
    for (int64_t index = 0; index < output_shape[0] * width; index++)
        sums[index] = 0;
    for (int64_t row = 0; row < id_count; row++)
        for (int64_t column = 0; column < width; column++)
            sums[ids[row] * width + column] += rows[row * width + column];
    return NULL;
}

// The kernel has no state.
static OrtStatus *create_kernel(const OrtCustomOp *op, const OrtApi *ort, const OrtKernelInfo *info, void **kernel) {
    *kernel = NULL;
    return NULL;
}
static void destroy_kernel(void *kernel) {}

static const char *get_name(const OrtCustomOp *op) { return "SegmentSum"; }
static const char *get_provider(const OrtCustomOp *op) { return "CPUExecutionProvider"; }
static size_t get_input_count(const OrtCustomOp *op) { return 2; }
static size_t get_output_count(const OrtCustomOp *op) { return 1; }
static ONNXTensorElementDataType get_type(const OrtCustomOp *op, size_t index) { return index ? INT64 : FLOAT32; }
static OrtMemType get_memory_type(const OrtCustomOp *op, size_t index) { return CPU_INPUT_MEMORY; }
static OrtCustomOpInputOutputCharacteristic get_characteristic(const OrtCustomOp *op, size_t index) { return REQUIRED; }

static const OrtCustomOp SEGMENT_SUM = {
    .version = API_VERSION,
    .GetName = get_name,
    .GetExecutionProviderType = get_provider,
    .GetInputTypeCount = get_input_count,
    .GetInputType = get_type,
    .GetInputCharacteristic = get_characteristic,
    .GetInputMemoryType = get_memory_type,
    .GetOutputTypeCount = get_output_count,
    .GetOutputType = get_type,
    .GetOutputCharacteristic = get_characteristic,
    .CreateKernelV2 = create_kernel,
    .KernelComputeV2 = compute_segment_sum,
    .KernelDestroy = destroy_kernel,
};

// The entry point that ONNX Runtime calls for each SessionOptions that registers the library.
OrtStatus *RegisterCustomOps(OrtSessionOptions *options, const OrtApiBase *base) {
    void *const *table = (void *const *)base->GetApi(API_VERSION);
#define LOAD_FUNCTION(index, Result, name, ...) api.name = table[index];
    API_FUNCTIONS(LOAD_FUNCTION)

    OrtCustomOpDomain *domain = NULL; // never released, because it must outlive every session
    RETURN_IF_ERROR(api.CreateCustomOpDomain("com.example", &domain));
    RETURN_IF_ERROR(api.CustomOpDomain_Add(domain, &SEGMENT_SUM));
    return api.AddCustomOpDomain(options, domain);
}
