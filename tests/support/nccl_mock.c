// A mock of NCCL and the CUDA runtime, on host memory and over MPI. It rejects calls that NCCL's manual forbids or says
// would hang. Work runs when the outermost group ends, and a send completes only once it has been received.
//
// To simulate a network error, create the file that NCCL_MOCK_FAULT_FILE names. The next group then never finishes, and
// its communicator reports an error. Copies block until that communicator is aborted, and so does the stream.
#define _GNU_SOURCE
#include "libnccl.h"

#include <mpi.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define DECLARE(Result, name, ...) Result name(__VA_ARGS__);
NCCL_FUNCTIONS(DECLARE)
CUDA_FUNCTIONS(DECLARE)

enum { INVALID_USAGE = 5, REMOTE_ERROR = 6, POLLS_PER_CALL = 3 };
enum { MAX_CALLS = 64, MAX_RANKS = 16, FIRST_TAG = 20000, TIMEOUT_SECONDS = 15 };
enum Kind { ALL_REDUCE, REDUCE_SCATTER, REDUCE, ALL_GATHER, BROADCAST, SEND, RECV };

struct ncclComm {
    MPI_Comm mpi;
    int rank, size;
    atomic_int remaining_polls; // until the last call is no longer in progress
    atomic_bool has_error, is_aborted;
};

typedef struct {
    int64_t kind, count, type, root; // what members must agree on; the root of a message is its peer
} Signature;

typedef struct {
    Signature signature;
    const char *from;
    char *to;
    ncclComm_t comm;
    cudaStream_t stream;
} Call;

static Call calls[MAX_CALLS];
static _Thread_local int call_count, depth;
static atomic_bool is_stream_stalled;
static const char *last_error = "";

long mock_call_count; // lets tests check that a collective used NCCL

#define REQUIRE(condition, text)                                                                                       \
    do {                                                                                                               \
        if (!(condition)) {                                                                                            \
            last_error = text;                                                                                         \
            return INVALID_USAGE;                                                                                      \
        }                                                                                                              \
    } while (0)

static bool wait_for_requests(int count, MPI_Request *requests, MPI_Status *statuses) {
    int done = 0;
    for (time_t start = time(NULL); !done && time(NULL) - start < TIMEOUT_SECONDS; sched_yield())
        if (MPI_Testall(count, requests, &done, statuses))
            return false;
    return done;
}

#define AWAIT(function, ...)                                                                                           \
    do {                                                                                                               \
        MPI_Request request;                                                                                           \
        MPI_Status status;                                                                                             \
        function(__VA_ARGS__, &request);                                                                               \
        REQUIRE(wait_for_requests(1, &request, &status), "a member never makes this call, and NCCL would hang");       \
    } while (0)

const char *ncclGetErrorString(ncclResult_t result) {
    return result == REMOTE_ERROR ? "remote error" : "invalid usage";
}
const char *cudaGetErrorString(cudaError_t error) { return error ? last_error : "no error"; }
const char *ncclGetLastError(ncclComm_t comm) { return comm ? "" : last_error; }

ncclResult_t ncclGetUniqueId(ncclUniqueId *id) {
    static int id_count;
    int fields[2] = {0, FIRST_TAG + id_count++};
    MPI_Comm_rank(MPI_COMM_WORLD, &fields[0]);
    memcpy(id->internal, fields, sizeof fields);
    return 0;
}

// The process that created `id` gathers each member's MPI rank, and sends the list to all members.
ncclResult_t ncclCommInitRankConfig(ncclComm_t *comm, int size, ncclUniqueId id, int rank, ncclConfig_t *config) {
    REQUIRE(!((NcclConfig *)config)->blocking, "a blocking communicator cannot be aborted safely");
    int fields[2], local[3] = {0, rank, size}, members[MAX_RANKS];
    memcpy(fields, id.internal, sizeof fields);
    int creator = fields[0], tag = fields[1];
    REQUIRE(tag >= FIRST_TAG, "the id is not from ncclGetUniqueId");
    REQUIRE(0 <= rank && rank < size && size <= MAX_RANKS && !depth, "a wrong rank, or a start inside a group");
    MPI_Comm_rank(MPI_COMM_WORLD, &local[0]);
    if (local[0] == creator) {
        memset(members, -1, sizeof members);
        members[rank] = creator;
        for (int received_count = 1, other[3]; received_count < size; received_count++) {
            AWAIT(MPI_Irecv, other, 3, MPI_INT, MPI_ANY_SOURCE, tag, MPI_COMM_WORLD);
            REQUIRE(other[2] == size && members[other[1]] < 0, "members disagree on their number, or share a rank");
            members[other[1]] = other[0];
        }
        for (int member = 0; member < size; member++)
            if (member != rank)
                AWAIT(MPI_Isend, members, size, MPI_INT, members[member], tag, MPI_COMM_WORLD);
    } else {
        AWAIT(MPI_Isend, local, 3, MPI_INT, creator, tag, MPI_COMM_WORLD);
        AWAIT(MPI_Irecv, members, size, MPI_INT, creator, tag, MPI_COMM_WORLD);
    }
    MPI_Group all, group;
    *comm = calloc(1, sizeof **comm);
    **comm = (struct ncclComm){.rank = rank, .size = size};
    MPI_Comm_group(MPI_COMM_WORLD, &all);
    MPI_Group_incl(all, size, members, &group);
    MPI_Comm_create_group(MPI_COMM_WORLD, group, FIRST_TAG - 1, &(*comm)->mpi);
    MPI_Comm_set_errhandler((*comm)->mpi, MPI_ERRORS_RETURN);
    (*comm)->remaining_polls = POLLS_PER_CALL;
    return NCCL_IN_PROGRESS;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *error) {
    if (!comm || comm->is_aborted)
        abort(); // NCCL has freed it
    *error = comm->has_error ? REMOTE_ERROR : 0;
    if (comm->remaining_polls > 0 && comm->remaining_polls-- > 1)
        *error = NCCL_IN_PROGRESS;
    return 0;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
    comm->is_aborted = true;
    if (comm->has_error)
        is_stream_stalled = false;
    return 0;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
    (void)stream;
    while (is_stream_stalled)
        sched_yield();
    return 0;
}

static size_t get_element_size(int64_t type) { return (const size_t[]){1, 1, 4, 4, 8, 8, 2, 4, 8, 2}[type]; }

static float from_bfloat16(uint16_t bits) {
    float value;
    memcpy(&value, &(uint32_t){(uint32_t)bits << 16}, sizeof value);
    return value;
}

static void add_term(int64_t type, char *total, const char *term, size_t count) {
#define ADD(Type) ((Type *)total)[i] = (Type)(((Type *)total)[i] + ((const Type *)term)[i])
    for (size_t i = 0; i < count; i++) {
        if (type == NCCL_BFLOAT16) {
            float sum = from_bfloat16(((uint16_t *)total)[i]) + from_bfloat16(((const uint16_t *)term)[i]);
            memcpy(total + 2 * i, (char *)&sum + 2, 2);
        } else if (type == NCCL_FLOAT16)
            ADD(_Float16);
        else if (type == NCCL_FLOAT32)
            ADD(float);
        else if (type == NCCL_FLOAT64)
            ADD(double);
        else if (get_element_size(type) == 1)
            ADD(uint8_t);
        else
            ADD(uint32_t);
    }
}

static bool do_overlap(const char *first, size_t bytes, const char *other, size_t other_bytes) {
    return first < other + other_bytes && other < first + bytes;
}

static ncclResult_t run_collective(const Call *call) {
    Signature signature = call->signature, all[MAX_RANKS];
    ncclComm_t comm = call->comm;
    AWAIT(MPI_Iallgather, &signature, sizeof signature, MPI_BYTE, all, sizeof signature, MPI_BYTE, comm->mpi);
    for (int member = 0; member < comm->size; member++)
        REQUIRE(!memcmp(&all[member], &signature, sizeof signature),
                "members differ in the call, its count, type or root");
    bool is_root = comm->rank == signature.root;
    size_t unit = (size_t)signature.count * get_element_size(signature.type), size = (size_t)comm->size;
    size_t local = (size_t)comm->rank * unit;
    size_t sent = signature.kind == REDUCE_SCATTER ? size * unit : signature.kind == BROADCAST && !is_root ? 0 : unit;
    size_t received = signature.kind == ALL_GATHER ? size * unit : signature.kind == REDUCE && !is_root ? 0 : unit;
    REQUIRE((call->from || !sent) && (call->to || !received), "a buffer is NULL");
    if (sent && received && do_overlap(call->from, sent, call->to, received))
        REQUIRE(call->from + (signature.kind == REDUCE_SCATTER ? local : 0) ==
                    call->to + (signature.kind == ALL_GATHER ? local : 0),
                "buffers overlap, and not as an operation in place");
    size_t stride = sent ? sent : unit;
    char *gathered = calloc(size + 1, stride + 1);
    if (sent)
        memcpy(gathered + size * stride, call->from, sent);
    AWAIT(MPI_Iallgather, gathered + size * stride, (int)stride, MPI_BYTE, gathered, (int)stride, MPI_BYTE, comm->mpi);
    for (size_t member = 1; signature.kind <= REDUCE && member < size; member++)
        add_term(signature.type, gathered, gathered + member * stride, stride / get_element_size(signature.type));
    size_t start = signature.kind == REDUCE_SCATTER ? local
                   : signature.kind == BROADCAST    ? (size_t)signature.root * unit
                                                    : 0;
    if (received)
        memcpy(call->to, gathered + start, received);
    free(gathered);
    return 0;
}

static ncclResult_t run_group(int count) {
    MPI_Request requests[MAX_CALLS];
    MPI_Status statuses[MAX_CALLS];
    for (int i = 0; i < count; i++) {
        const Call *call = &calls[i];
        int bytes = (int)((size_t)call->signature.count * get_element_size(call->signature.type)),
            peer = (int)call->signature.root;
        REQUIRE(call->stream == calls[0].stream, "one group uses several streams");
        requests[i] = MPI_REQUEST_NULL;
        if (call->signature.kind == SEND)
            MPI_Issend(call->from, bytes, MPI_BYTE, peer, 0, call->comm->mpi, &requests[i]);
        else if (call->signature.kind == RECV)
            MPI_Irecv(call->to, bytes, MPI_BYTE, peer, 0, call->comm->mpi, &requests[i]);
        else if (run_collective(call))
            return INVALID_USAGE;
    }
    REQUIRE(wait_for_requests(count, requests, statuses),
            "a send or a receive has no match of its size, and NCCL would hang");
    for (int i = 0, bytes = 0; i < count; i++)
        if (calls[i].signature.kind == RECV && !MPI_Get_count(&statuses[i], MPI_BYTE, &bytes))
            REQUIRE((size_t)bytes == (size_t)calls[i].signature.count * get_element_size(calls[i].signature.type),
                    "a short message");
    return 0;
}

ncclResult_t ncclGroupStart(void) {
    depth++;
    return 0;
}

ncclResult_t ncclGroupEnd(void) {
    REQUIRE(depth > 0, "a group ends that has not started");
    int count = --depth ? 0 : call_count;
    call_count -= count;
    if (!count)
        return 0;
    const char *fault_file = getenv("NCCL_MOCK_FAULT_FILE");
    if (is_stream_stalled || (fault_file && access(fault_file, F_OK) == 0)) {
        is_stream_stalled = calls[0].comm->has_error = true;
        return 0;
    }
    ncclResult_t result = run_group(count);
    calls[0].comm->remaining_polls = POLLS_PER_CALL;
    return result ? result : NCCL_IN_PROGRESS;
}

static ncclResult_t enqueue(enum Kind kind, const void *from, void *to, size_t count, ncclDataType_t type,
                            ncclRedOp_t reduction, int root, ncclComm_t comm, cudaStream_t stream) {
    REQUIRE(comm && 0 <= root && root < comm->size, "no communicator, or no such root or peer");
    REQUIRE(type <= NCCL_BFLOAT16 && reduction == NCCL_SUM && call_count < MAX_CALLS, "no such type or reduction");
    REQUIRE(comm->remaining_polls <= 0 && !comm->is_aborted, "the communicator is busy or aborted");
    ncclGroupStart();
    calls[call_count++] = (Call){{kind, (int64_t)count, type, root}, from, to, comm, stream};
    mock_call_count++;
    return ncclGroupEnd();
}

#define TENSORS const void *from, void *to, size_t count, ncclDataType_t type
#define COMM_AND_STREAM ncclComm_t comm, cudaStream_t stream

ncclResult_t ncclAllReduce(TENSORS, ncclRedOp_t reduction, COMM_AND_STREAM) {
    return enqueue(ALL_REDUCE, from, to, count, type, reduction, 0, comm, stream);
}

ncclResult_t ncclReduceScatter(TENSORS, ncclRedOp_t reduction, COMM_AND_STREAM) {
    return enqueue(REDUCE_SCATTER, from, to, count, type, reduction, 0, comm, stream);
}

ncclResult_t ncclReduce(TENSORS, ncclRedOp_t reduction, int root, COMM_AND_STREAM) {
    return enqueue(REDUCE, from, to, count, type, reduction, root, comm, stream);
}

ncclResult_t ncclAllGather(TENSORS, COMM_AND_STREAM) {
    return enqueue(ALL_GATHER, from, to, count, type, NCCL_SUM, 0, comm, stream);
}

ncclResult_t ncclBroadcast(TENSORS, int root, COMM_AND_STREAM) {
    return enqueue(BROADCAST, from, to, count, type, NCCL_SUM, root, comm, stream);
}

ncclResult_t ncclSend(const void *from, size_t count, ncclDataType_t type, int peer, COMM_AND_STREAM) {
    return enqueue(SEND, from, NULL, count, type, NCCL_SUM, peer, comm, stream);
}

ncclResult_t ncclRecv(void *to, size_t count, ncclDataType_t type, int peer, COMM_AND_STREAM) {
    return enqueue(RECV, NULL, to, count, type, NCCL_SUM, peer, comm, stream);
}

cudaError_t cudaMemcpy2DAsync(void *to, size_t to_pitch, const void *from, size_t from_pitch, size_t width,
                              size_t height, CopyKind kind, cudaStream_t stream) {
    REQUIRE(kind == DEVICE_TO_DEVICE && width <= to_pitch && width <= from_pitch, "a wrong direction or pitch");
    REQUIRE(!depth, "a copy inside a group would run before the group's calls");
    cudaStreamSynchronize(stream);
    for (size_t row = 0; row < height; row++)
        memcpy((char *)to + row * to_pitch, (const char *)from + row * from_pitch, width);
    return 0;
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, CopyKind kind, cudaStream_t stream) {
    return cudaMemcpy2DAsync(to, bytes, from, bytes, bytes, 1, kind, stream);
}
