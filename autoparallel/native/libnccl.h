// The subset of NCCL and the CUDA runtime that the library uses. A test compares it with their headers.
#pragma once

#include "error.h"

#include <stdbool.h>
#include <stddef.h>

#ifndef NCCL_H_
typedef struct {
    char internal[128];
} ncclUniqueId;
typedef struct ncclComm *ncclComm_t;
typedef struct CUstream_st *cudaStream_t;
typedef struct ncclConfig ncclConfig_t;
typedef unsigned ncclResult_t, ncclDataType_t, ncclRedOp_t, cudaError_t, CopyKind;
#else
typedef enum cudaMemcpyKind CopyKind;
#endif

// clang-format off
#define NCCL_FUNCTIONS(F) \
    F(const char *, ncclGetErrorString, ncclResult_t) \
    F(const char *, ncclGetLastError, ncclComm_t) \
    F(ncclResult_t, ncclGetUniqueId, ncclUniqueId *) \
    F(ncclResult_t, ncclCommInitRankConfig, ncclComm_t *, int, ncclUniqueId, int, ncclConfig_t *) \
    F(ncclResult_t, ncclCommAbort, ncclComm_t) \
    F(ncclResult_t, ncclCommGetAsyncError, ncclComm_t, ncclResult_t *) \
    F(ncclResult_t, ncclGroupStart, void) \
    F(ncclResult_t, ncclGroupEnd, void) \
    F(ncclResult_t, ncclAllReduce, const void *, void *, size_t, ncclDataType_t, ncclRedOp_t, ncclComm_t, cudaStream_t) \
    F(ncclResult_t, ncclReduceScatter, const void *, void *, size_t, ncclDataType_t, ncclRedOp_t, ncclComm_t, \
      cudaStream_t) \
    F(ncclResult_t, ncclReduce, const void *, void *, size_t, ncclDataType_t, ncclRedOp_t, int, ncclComm_t, \
      cudaStream_t) \
    F(ncclResult_t, ncclAllGather, const void *, void *, size_t, ncclDataType_t, ncclComm_t, cudaStream_t) \
    F(ncclResult_t, ncclBroadcast, const void *, void *, size_t, ncclDataType_t, int, ncclComm_t, cudaStream_t) \
    F(ncclResult_t, ncclSend, const void *, size_t, ncclDataType_t, int, ncclComm_t, cudaStream_t) \
    F(ncclResult_t, ncclRecv, void *, size_t, ncclDataType_t, int, ncclComm_t, cudaStream_t)

#define CUDA_FUNCTIONS(F) \
    F(const char *, cudaGetErrorString, cudaError_t) \
    F(cudaError_t, cudaStreamSynchronize, cudaStream_t) \
    F(cudaError_t, cudaMemcpyAsync, void *, const void *, size_t, CopyKind, cudaStream_t) \
    F(cudaError_t, cudaMemcpy2DAsync, void *, size_t, const void *, size_t, size_t, size_t, CopyKind, cudaStream_t)

// Each entry has the local name, the upstream name and the value.
#define NCCL_CONSTANTS(C) \
    C(NCCL_SUCCESS, ncclSuccess, 0) \
    C(NCCL_IN_PROGRESS, ncclInProgress, 7) \
    C(NCCL_SUM, ncclSum, 0) \
    C(NCCL_INT8, ncclInt8, 0) \
    C(NCCL_UINT8, ncclUint8, 1) \
    C(NCCL_INT32, ncclInt32, 2) \
    C(NCCL_UINT32, ncclUint32, 3) \
    C(NCCL_FLOAT16, ncclFloat16, 6) \
    C(NCCL_FLOAT32, ncclFloat32, 7) \
    C(NCCL_FLOAT64, ncclFloat64, 8) \
    C(NCCL_BFLOAT16, ncclBfloat16, 9) \
    C(DEVICE_TO_DEVICE, cudaMemcpyDeviceToDevice, 3)
// clang-format on

#define DEFINE_CONSTANT(local_name, upstream_name, number) local_name = (number),
enum { NCCL_CONSTANTS(DEFINE_CONSTANT) };

// `ncclConfig_t` as of NCCL 2.14. Later releases read `version`, and use their defaults for the fields added since.
typedef struct {
    size_t size;
    unsigned magic, version;
    int blocking;
} NcclConfig;

#define NCCL_CONFIG_MAGIC 0xcafebeefU
#define NCCL_CONFIG_VERSION 21400U

#define DECLARE_NCCL_FUNCTION(Result, name, ...) Result (*name)(__VA_ARGS__);
typedef struct {
    NCCL_FUNCTIONS(DECLARE_NCCL_FUNCTION)
    CUDA_FUNCTIONS(DECLARE_NCCL_FUNCTION)
} NcclLibrary;

extern NcclLibrary nccl;

// Fills `nccl` on the first call.
Error load_nccl(void);

static inline bool is_error(ncclResult_t result) { return result && (int)result != NCCL_IN_PROGRESS; }
