// The subset of ONNX Runtime's C API that the library uses, since no wheel ships the header. The API's function table
// is append-only, so the indices are valid in every release. A test compares this file with the real header.
#pragma once

#include <stddef.h>
#include <stdint.h>

enum { API_VERSION = 16 };

// clang-format off
#define API_FUNCTIONS(F) \
    F(0, OrtStatus *, CreateStatus, OrtErrorCode, const char *) \
    F(2, const char *, GetErrorMessage, const OrtStatus *) \
    F(26, OrtStatus *, CreateCustomOpDomain, const char *, OrtCustomOpDomain **) \
    F(27, OrtStatus *, CustomOpDomain_Add, OrtCustomOpDomain *, const OrtCustomOp *) \
    F(28, OrtStatus *, AddCustomOpDomain, OrtSessionOptions *, OrtCustomOpDomain *) \
    F(51, OrtStatus *, GetTensorMutableData, OrtValue *, void **) \
    F(60, OrtStatus *, GetTensorElementType, const OrtTensorTypeAndShapeInfo *, ONNXTensorElementDataType *) \
    F(61, OrtStatus *, GetDimensionsCount, const OrtTensorTypeAndShapeInfo *, size_t *) \
    F(62, OrtStatus *, GetDimensions, const OrtTensorTypeAndShapeInfo *, int64_t *, size_t) \
    F(65, OrtStatus *, GetTensorTypeAndShape, const OrtValue *, OrtTensorTypeAndShapeInfo **) \
    F(86, OrtStatus *, KernelInfoGetAttribute_int64, const OrtKernelInfo *, const char *, int64_t *) \
    F(88, OrtStatus *, KernelContext_GetInputCount, const OrtKernelContext *, size_t *) \
    F(89, OrtStatus *, KernelContext_GetOutputCount, const OrtKernelContext *, size_t *) \
    F(90, OrtStatus *, KernelContext_GetInput, const OrtKernelContext *, size_t, const OrtValue **) \
    F(91, OrtStatus *, KernelContext_GetOutput, OrtKernelContext *, size_t, const int64_t *, size_t, OrtValue **) \
    F(93, void, ReleaseStatus, OrtStatus *) \
    F(99, void, ReleaseTensorTypeAndShapeInfo, OrtTensorTypeAndShapeInfo *) \
    F(163, OrtStatus *, KernelInfoGetAttributeArray_int64, const OrtKernelInfo *, const char *, int64_t *, size_t *) \
    F(193, OrtStatus *, KernelContext_GetGPUComputeStream, const OrtKernelContext *, void **) \
    F(244, OrtStatus *, KernelInfo_GetNodeName, const OrtKernelInfo *, char *, size_t *)

// The members of OrtCustomOp after its version, in order.
#define CUSTOM_OP_FUNCTIONS(F) \
    F(void *, CreateKernel, const OrtCustomOp *, const OrtApi *, const OrtKernelInfo *) \
    F(const char *, GetName, const OrtCustomOp *) \
    F(const char *, GetExecutionProviderType, const OrtCustomOp *) \
    F(ONNXTensorElementDataType, GetInputType, const OrtCustomOp *, size_t) \
    F(size_t, GetInputTypeCount, const OrtCustomOp *) \
    F(ONNXTensorElementDataType, GetOutputType, const OrtCustomOp *, size_t) \
    F(size_t, GetOutputTypeCount, const OrtCustomOp *) \
    F(void, KernelCompute, void *, OrtKernelContext *) \
    F(void, KernelDestroy, void *) \
    F(OrtCustomOpInputOutputCharacteristic, GetInputCharacteristic, const OrtCustomOp *, size_t) \
    F(OrtCustomOpInputOutputCharacteristic, GetOutputCharacteristic, const OrtCustomOp *, size_t) \
    F(OrtMemType, GetInputMemoryType, const OrtCustomOp *, size_t) \
    F(int, GetVariadicInputMinArity, const OrtCustomOp *) \
    F(int, GetVariadicInputHomogeneity, const OrtCustomOp *) \
    F(int, GetVariadicOutputMinArity, const OrtCustomOp *) \
    F(int, GetVariadicOutputHomogeneity, const OrtCustomOp *) \
    F(OrtStatus *, CreateKernelV2, const OrtCustomOp *, const OrtApi *, const OrtKernelInfo *, void **) \
    F(OrtStatus *, KernelComputeV2, void *, OrtKernelContext *)

// Each entry has the local name, the upstream name and the value.
#define API_CONSTANTS(C) \
    C(STATUS_FAIL, ORT_FAIL, 1) \
    C(STATUS_ENGINE_ERROR, ORT_ENGINE_ERROR, 5) \
    C(ANY_TYPE, ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED, 0) \
    C(REQUIRED, INPUT_OUTPUT_REQUIRED, 0) \
    C(VARIADIC, INPUT_OUTPUT_VARIADIC, 2) \
    C(CPU_INPUT_MEMORY, OrtMemTypeCPUInput, -2) \
    C(DEFAULT_MEMORY, OrtMemTypeDefault, 0)
// clang-format on

#define DEFINE_API_CONSTANT(local_name, upstream_name, number) local_name = (number),
enum { API_CONSTANTS(DEFINE_API_CONSTANT) };

#ifndef ORT_API_VERSION
typedef struct OrtApi OrtApi;
typedef struct OrtCustomOp OrtCustomOp;
typedef struct OrtCustomOpDomain OrtCustomOpDomain;
typedef struct OrtKernelContext OrtKernelContext;
typedef struct OrtKernelInfo OrtKernelInfo;
typedef struct OrtSessionOptions OrtSessionOptions;
typedef struct OrtStatus OrtStatus;
typedef struct OrtTensorTypeAndShapeInfo OrtTensorTypeAndShapeInfo;
typedef struct OrtValue OrtValue;
typedef unsigned OrtErrorCode, ONNXTensorElementDataType, OrtCustomOpInputOutputCharacteristic;
typedef int OrtMemType;

typedef struct {
    const OrtApi *(*GetApi)(uint32_t version);
} OrtApiBase;

#define DECLARE_MEMBER(Result, name, ...) Result (*name)(__VA_ARGS__);
struct OrtCustomOp {
    uint32_t version;
    CUSTOM_OP_FUNCTIONS(DECLARE_MEMBER)
};

#define DECLARE_API_FUNCTION(index, Result, name, ...) Result (*name)(__VA_ARGS__);
typedef struct {
    API_FUNCTIONS(DECLARE_API_FUNCTION)
} Api;
#endif
