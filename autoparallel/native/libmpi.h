// MPI's functions and constants, found at run time, so that one build serves MPICH and Open MPI and needs neither.
#pragma once

#include "transport.h"

// clang-format off
#define MPI_FUNCTIONS(F) \
    F(Initialized, int *) \
    F(Init_thread, int *, char ***, int, int *) \
    F(Finalized, int *) \
    F(Finalize, void) \
    F(Query_thread, int *) \
    F(Is_thread_main, int *) \
    F(Error_string, int, char *, int *) \
    F(Comm_rank, Handle, int *) \
    F(Comm_size, Handle, int *) \
    F(Comm_idup, Handle, Handle *, Handle *) \
    F(Comm_set_errhandler, Handle, Handle) \
    F(Comm_group, Handle, Handle *) \
    F(Comm_create_group, Handle, Handle, int, Handle *) \
    F(Group_incl, Handle, int, const int *, Handle *) \
    F(Group_free, Handle *) \
    F(Test, Handle *, int *, void *) \
    F(Isend, const void *, int, Handle, int, int, Handle, Handle *) \
    F(Irecv, void *, int, Handle, int, int, Handle, Handle *) \
    F(Ibcast, void *, int, Handle, int, Handle, Handle *) \
    F(Iallreduce, const void *, void *, int, Handle, Handle, Handle, Handle *) \
    F(Iallgather, const void *, int, Handle, void *, int, Handle, Handle, Handle *) \
    F(Iallgatherv, const void *, int, Handle, void *, const int *, const int *, Handle, Handle, Handle *) \
    F(Igatherv, const void *, int, Handle, void *, const int *, const int *, Handle, int, Handle, Handle *) \
    F(Iscatterv, const void *, const int *, const int *, Handle, void *, int, Handle, int, Handle, Handle *) \
    F(Ialltoallv, const void *, const int *, const int *, Handle, void *, const int *, const int *, Handle, Handle, \
      Handle *)

// Each entry has the name, the value in MPICH's ABI, and the symbol whose address is the value in Open MPI's ABI.
#define MPI_CONSTANTS(C) \
    C(COMM_WORLD, 0x44000000, "ompi_mpi_comm_world") \
    C(ERRORS_RETURN, 0x54000001, "ompi_mpi_errors_return") \
    C(SUM, 0x58000003, "ompi_mpi_op_sum") \
    C(BYTE, 0x4c00010d, "ompi_mpi_byte") \
    C(FLOAT, 0x4c00040a, "ompi_mpi_float") \
    C(DOUBLE, 0x4c00080b, "ompi_mpi_double") \
    C(INT32_T, 0x4c000439, "ompi_mpi_int32_t") \
    C(INT64_T, 0x4c00083a, "ompi_mpi_int64_t")

#define DECLARE_FUNCTION(name, ...) int (*name)(__VA_ARGS__);
#define DECLARE_CONSTANT(name, mpich, open_mpi) Handle name;

typedef struct {
    MPI_FUNCTIONS(DECLARE_FUNCTION)
    MPI_CONSTANTS(DECLARE_CONSTANT)
} LibMpi;
// clang-format on

// These values are valid in both ABIs.
enum { THREAD_SERIALIZED = 2, THREAD_MULTIPLE = 3, STATUS_BYTES = 32, ERROR_STRING_BYTES = 1024 };

Error load_libmpi(LibMpi *mpi);
