"""Has the compiler compare the library's declarations of ONNX Runtime, NCCL, CUDA and MPI with their headers."""

import sys
from pathlib import Path

from tests.support.builds import SOURCES, STRICT, compile_c, get_include_flags

PRELUDE = """
#include <stddef.h>
#define SAME_TYPE(upstream, Result, ...) \\
    _Static_assert(__builtin_types_compatible_p(__typeof__(upstream), Result (*)(__VA_ARGS__)), #upstream);
#define CONSTANT(local, upstream, number) _Static_assert((int)(upstream) == (number), #upstream);
"""


def can_compile(directory, source, includes):
    (directory / "check.c").write_text(PRELUDE + source)
    compile_c(*STRICT, *includes, f"-I{SOURCES}", "-c", directory / "check.c", "-o", directory / "check.o")
    return (directory / "check.o").is_file()


def test_onnx_runtime(tmp_path):
    source = """
    #include <onnxruntime_c_api.h>
    #include "onnxruntime.h"
    #include "tensor.h"
    #define API(index, Result, name, ...) SAME_TYPE(((OrtApi *)0)->name, Result, __VA_ARGS__) \\
        _Static_assert(offsetof(OrtApi, name) == (index) * sizeof(void *), #name);
    #define DECLARE_MEMBER(Result, name, ...) Result (*name)(__VA_ARGS__);
    typedef struct { uint32_t version; CUSTOM_OP_FUNCTIONS(DECLARE_MEMBER) } LocalOp;
    #define MEMBER(Result, name, ...) SAME_TYPE(((OrtCustomOp *)0)->name, Result, __VA_ARGS__) \\
        _Static_assert(offsetof(OrtCustomOp, name) == offsetof(LocalOp, name), #name);
    API_FUNCTIONS(API) CUSTOM_OP_FUNCTIONS(MEMBER) API_CONSTANTS(CONSTANT)
    _Static_assert(offsetof(OrtApiBase, GetApi) == 0, "GetApi");
    #define TYPE(local, upstream) CONSTANT(local, ONNX_TENSOR_ELEMENT_DATA_TYPE_##upstream, (int)local)
    TYPE(FLOAT32, FLOAT) TYPE(INT64, INT64) TYPE(BOOL, BOOL) TYPE(UINT64, UINT64) TYPE(BFLOAT16, BFLOAT16)
    TYPE(FLOAT8_FIRST, FLOAT8E4M3FN) TYPE(FLOAT8_LAST, FLOAT8E5M2FNUZ)
    """
    assert can_compile(tmp_path, source, get_include_flags("ONNXRUNTIME_INCLUDE"))


def test_nccl_and_cuda(tmp_path):
    source = """
    #include <nccl.h>
    #include "libnccl.h"
    #define FUNCTION(Result, name, ...) SAME_TYPE(&name, Result, __VA_ARGS__)
    NCCL_FUNCTIONS(FUNCTION) CUDA_FUNCTIONS(FUNCTION) NCCL_CONSTANTS(CONSTANT)
    _Static_assert(sizeof(ncclUniqueId) == 128 && ncclSuccess == 0 && cudaSuccess == 0, "id and success");
    #define FIELD(name) _Static_assert(offsetof(ncclConfig_t, name) == offsetof(NcclConfig, name), #name);
    FIELD(size) FIELD(magic) FIELD(version) FIELD(blocking)
    _Static_assert(NCCL_CONFIG_MAGIC == NCCL_API_MAGIC && NCCL_CONFIG_VERSION == NCCL_VERSION(2, 14, 0), "config");
    """
    assert can_compile(tmp_path, source, get_include_flags("NCCL_INCLUDE"))


def test_mpich(tmp_path):
    source = """
    #include <mpi.h>
    #include "libmpi.h"
    #define HANDLE(name, mpich, open_mpi) CONSTANT(name, MPI_##name, mpich)
    MPI_CONSTANTS(HANDLE)
    _Static_assert(THREAD_SERIALIZED == (int)MPI_THREAD_SERIALIZED && THREAD_MULTIPLE == (int)MPI_THREAD_MULTIPLE, "");
    _Static_assert(sizeof(MPI_Status) <= STATUS_BYTES && MPI_MAX_ERROR_STRING <= ERROR_STRING_BYTES, "sizes");
    """
    assert can_compile(tmp_path, source, [f"-isystem{Path(sys.prefix, 'include')}"])
