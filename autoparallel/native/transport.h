// The interface of MPI and NCCL as transports: they copy or sum byte ranges among the members of a group.
#pragma once

#include "error.h"
#include "tensor.h"

typedef enum { ALL_REDUCE, ALL_GATHER, REDUCE_SCATTER, ALL_TO_ALL, BROADCAST, SCATTER, GATHER, MESSAGE } Kind;

// An MPI handle: an int in MPICH and a pointer in Open MPI. Either is passed in one register or stack slot, and on
// a little-endian machine an int that is written to a zeroed Handle reads back as the same number.
typedef uintptr_t Handle;

typedef struct Group {
    struct Group *next;
    bool is_pair; // a source and a destination of messages, without an MPI communicator of their own
    int count;
    int index; // of this rank, or -1
    Handle mpi;
    void *nccl;
    int ranks[];
} Group;

typedef struct {
    size_t offset, bytes;
} Span;

typedef struct {
    Kind kind;
    Group *group;
    int root; // an index in the group
    ElementType type;
    bool is_summed;   // by the transport; otherwise the terms of a reduction are received consecutively
    size_t max_bytes; // an upper bound on the end of every span, equal on all members
    const char *outgoing;
    char *incoming;
    Span *sends, *receives; // by member
    void *stream;
} Exchange;

// Pending MPI requests, and the count arrays that MPI reads until they complete. All zero if there are none.
typedef struct {
    Handle *requests;
    int started, ended;
    int *counts;
} Transfer;

// A 2-D copy of bytes. A pitch is the distance between the starts of two rows.
typedef struct {
    char *to;
    size_t to_pitch;
    const char *from;
    size_t from_pitch;
    size_t width, height;
} Rows;

typedef struct {
    bool (*can_sum)(Kind kind, int members, ElementType type);
    Error (*start)(const Exchange *exchange, Transfer *transfer);
    Error (*copy)(Rows rows, void *stream);
} Transport;

extern const Transport MPI, NCCL;

// Under NCCL too, the hosts exchange their metadata through MPI.
typedef struct {
    int rank, size;
    bool allows_threads;
} World;

Error mpi_join(World *world);
Error mpi_check_thread(void);
Error mpi_open_group(Group *group);
// Gathers `bytes` from each member into `all`. A NULL `group` is the whole job. Unless `is_mutual`, the source of a
// pair receives nothing from the destination.
Error mpi_all_gather(const Group *group, const void *local, void *all, size_t bytes, bool is_mutual,
                     Transfer *transfer);
Error mpi_test(Transfer *transfer, bool *is_complete);
Error mpi_wait(Transfer *transfer);
// Yields or sleeps between polls: with more ranks than cores, the awaited rank may need this core.
void mpi_pause(unsigned poll_count);
