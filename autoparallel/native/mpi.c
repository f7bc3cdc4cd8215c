// The transport for host memory: MPI's non-blocking collectives. The blocking ones would busy-wait.
#define _GNU_SOURCE
#include "libmpi.h"

#include <limits.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

// Before MPI 4, counts and offsets are ints. Tests lower the limit.
#ifndef MAX_BYTES
#define MAX_BYTES (INT_MAX / 8 * 8)
#endif

enum { FIRST_MEMBER_TAG, SECOND_MEMBER_TAG, DATA_TAG };
enum { SPIN_COUNT = 20, YIELD_COUNT = 50000, SLEEP_NANOSECONDS = 100000 };

static LibMpi mpi;
static Handle world_comm; // a duplicate of MPI_COMM_WORLD, which isolates messages from the host program's
static World joined_world;
static int thread_level;

static Error check_code(int code) {
    if (code == 0)
        return NULL;
    char text[ERROR_STRING_BYTES] = "";
    int length = 0;
    mpi.Error_string(code, text, &length);
    return format_error("MPI could not exchange a message: %s", text);
}

// MPI_Finalize waits for all ranks, so a failed process skips it. Its exit then lets the launcher end the job.
static void finalize_unless_failed(int exit_status, void *unused) {
    (void)unused;
    int is_finalized = 0;
    mpi.Finalized(&is_finalized);
    if (exit_status == 0 && !is_finalized)
        mpi.Finalize();
}

#ifndef __GLIBC__ // only glibc passes the exit status to a handler
static void finalize(void) { finalize_unless_failed(0, NULL); }
#define on_exit(handler, argument) atexit(finalize)
#endif

static Error append_request(Transfer *transfer) {
    Handle *grown = realloc(transfer->requests, ((size_t)transfer->started + 1) * sizeof *grown);
    if (!grown)
        return format_error("out of memory");
    transfer->requests = grown;
    grown[transfer->started] = 0;
    return NULL;
}

// Calls a function whose last parameter is a request, and adds that to the transfer.
#define START(transfer, function, ...)                                                                                 \
    do {                                                                                                               \
        TRY(append_request(transfer));                                                                                 \
        TRY(check_code(mpi.function(__VA_ARGS__, &(transfer)->requests[(transfer)->started++])));                      \
    } while (0)

static Error start_mpi(void) {
    int is_initialized = 0;
    int is_finalized = 0;
    TRY(load_libmpi(&mpi));
    mpi.Initialized(&is_initialized);
    mpi.Finalized(&is_finalized);
    if (is_finalized)
        return format_error("this process has already finalized MPI");
    if (!is_initialized) {
        TRY(check_code(mpi.Init_thread(NULL, NULL, THREAD_MULTIPLE, &thread_level)));
        (void)on_exit(finalize_unless_failed, NULL);
    }
    mpi.Query_thread(&thread_level);
    TRY(mpi_check_thread());
    static Transfer duplication;
    START(&duplication, Comm_idup, mpi.COMM_WORLD, &world_comm);
    TRY(mpi_wait(&duplication));
    mpi.Comm_set_errhandler(world_comm, mpi.ERRORS_RETURN);
    mpi.Comm_rank(world_comm, &joined_world.rank);
    mpi.Comm_size(world_comm, &joined_world.size);
    joined_world.allows_threads = thread_level >= THREAD_MULTIPLE;
    return NULL;
}

Error mpi_join(World *world) {
    if (!joined_world.size)
        TRY(start_mpi());
    *world = joined_world;
    return NULL;
}

Error mpi_check_thread(void) {
    int may_call = thread_level >= THREAD_SERIALIZED;
    if (!may_call)
        mpi.Is_thread_main(&may_call);
    return may_call ? NULL
                    : format_error("MPI was initialized for the main thread only, but the session runs on another. Ask "
                                   "MPI_Init_thread for MPI_THREAD_MULTIPLE.");
}

Error mpi_open_group(Group *group) {
    if (group->is_pair) {
        group->mpi = world_comm;
        return NULL;
    }
    Handle all = 0;
    Handle members = 0;
    TRY(check_code(mpi.Comm_group(world_comm, &all)));
    TRY(check_code(mpi.Group_incl(all, group->count, group->ranks, &members)));
    TRY(check_code(mpi.Comm_create_group(world_comm, members, 0, &group->mpi)));
    mpi.Comm_set_errhandler(group->mpi, mpi.ERRORS_RETURN);
    mpi.Group_free(&members);
    mpi.Group_free(&all);
    return NULL;
}

// For two ranks, point-to-point messages avoid MPI's collective schedule, which costs 5% of a short step.
static bool has_two_members(const Group *group) { return group && group->count == 2; }

static int get_peer_rank(const Group *group, int member) { return group->is_pair ? group->ranks[member] : member; }

Error mpi_all_gather(const Group *group, const void *local, void *all, size_t bytes, bool is_mutual,
                     Transfer *transfer) {
    if (!has_two_members(group)) {
        START(transfer, Iallgather, local, (int)bytes, mpi.BYTE, all, (int)bytes, mpi.BYTE,
              group ? group->mpi : world_comm);
        return NULL;
    }
    int peer = get_peer_rank(group, 1 - group->index);
    memcpy((char *)all + (size_t)group->index * bytes, local, bytes);
    for (int sender = 0; sender < (is_mutual ? 2 : 1); sender++) {
        char *entry = (char *)all + (size_t)sender * bytes;
        int tag = sender ? SECOND_MEMBER_TAG : FIRST_MEMBER_TAG;
        if (sender == group->index)
            START(transfer, Isend, entry, (int)bytes, mpi.BYTE, peer, tag, group->mpi);
        else
            START(transfer, Irecv, entry, (int)bytes, mpi.BYTE, peer, tag, group->mpi);
    }
    return NULL;
}

Error mpi_test(Transfer *transfer, bool *is_complete) {
    *is_complete = false;
    for (; transfer->ended < transfer->started; transfer->ended++) {
        int is_done = 0;
        _Alignas(size_t) char status[STATUS_BYTES];
        TRY(check_code(mpi.Test(&transfer->requests[transfer->ended], &is_done, status)));
        if (!is_done)
            return NULL;
    }
    free(transfer->requests);
    free(transfer->counts);
    *transfer = (Transfer){0};
    *is_complete = true;
    return NULL;
}

Error mpi_wait(Transfer *transfer) {
    bool is_complete = false;
    for (unsigned poll_count = 0; !is_complete; poll_count++) {
        mpi_pause(poll_count);
        TRY(mpi_test(transfer, &is_complete));
    }
    return NULL;
}

void mpi_pause(unsigned poll_count) {
    if (poll_count > SPIN_COUNT + YIELD_COUNT)
        nanosleep(&(struct timespec){.tv_nsec = SLEEP_NANOSECONDS}, NULL);
    else if (poll_count > SPIN_COUNT)
        sched_yield();
}

static Handle get_sum_type(ElementType type) {
    switch (type) {
    case FLOAT32:
        return mpi.FLOAT;
    case FLOAT64:
        return mpi.DOUBLE;
    case INT32:
        return mpi.INT32_T;
    case INT64:
        return mpi.INT64_T;
    default:
        return 0;
    }
}

// For two members it is faster to exchange the terms and sum them locally.
static bool can_sum(Kind kind, int members, ElementType type) {
    return kind == ALL_REDUCE && members > 2 && get_sum_type(type);
}

static int get_chunk_size(size_t offset, size_t bytes) {
    return bytes - offset < MAX_BYTES ? (int)(bytes - offset) : MAX_BYTES;
}

static Error start_sum(const Exchange *exchange, Transfer *transfer) {
    size_t bytes = exchange->sends[0].bytes;
    for (size_t offset = 0; offset < bytes; offset += MAX_BYTES) {
        int count = get_chunk_size(offset, bytes) / (int)get_element_size(exchange->type);
        START(transfer, Iallreduce, exchange->outgoing + offset, exchange->incoming + offset, count,
              get_sum_type(exchange->type), mpi.SUM, exchange->group->mpi);
    }
    return NULL;
}

// Uses point-to-point messages: for two ranks, and for a collective that is too large for MPI's counts.
static Error start_pairwise(const Exchange *exchange, Transfer *transfer) {
    const Group *group = exchange->group;
    for (int member = 0; member < group->count; member++) {
        int peer = get_peer_rank(group, member);
        Span in = exchange->receives[member];
        Span out = exchange->sends[member];
        for (size_t offset = 0; offset < in.bytes; offset += MAX_BYTES)
            START(transfer, Irecv, exchange->incoming + in.offset + offset, get_chunk_size(offset, in.bytes), mpi.BYTE,
                  peer, DATA_TAG, group->mpi);
        for (size_t offset = 0; offset < out.bytes; offset += MAX_BYTES)
            START(transfer, Isend, exchange->outgoing + out.offset + offset, get_chunk_size(offset, out.bytes),
                  mpi.BYTE, peer, DATA_TAG, group->mpi);
    }
    return NULL;
}

static Error start_collective(const Exchange *exchange, Transfer *transfer) {
    const Group *group = exchange->group;
    int *out_counts = transfer->counts = calloc(4 * (size_t)group->count, sizeof(int));
    if (!out_counts)
        return format_error("out of memory");
    int *out_offsets = out_counts + group->count;
    int *in_counts = out_offsets + group->count;
    int *in_offsets = in_counts + group->count;
    for (int member = 0; member < group->count; member++) {
        out_counts[member] = (int)exchange->sends[member].bytes;
        out_offsets[member] = (int)exchange->sends[member].offset;
        in_counts[member] = (int)exchange->receives[member].bytes;
        in_offsets[member] = (int)exchange->receives[member].offset;
    }
    const char *out = exchange->outgoing;
    char *in = exchange->incoming;
    int root = exchange->root;
    Handle byte = mpi.BYTE;
    switch (exchange->kind) {
    case ALL_GATHER:
        START(transfer, Iallgatherv, out, out_counts[0], byte, in, in_counts, in_offsets, byte, group->mpi);
        break;
    case GATHER:
        START(transfer, Igatherv, out, out_counts[root], byte, in, in_counts, in_offsets, byte, root, group->mpi);
        break;
    case SCATTER:
        START(transfer, Iscatterv, out, out_counts, out_offsets, byte, in, in_counts[root], byte, root, group->mpi);
        break;
    case BROADCAST:
        if (group->index == root)
            memcpy(in, out, (size_t)in_counts[root]);
        START(transfer, Ibcast, in, in_counts[root], byte, root, group->mpi);
        break;
    default:
        START(transfer, Ialltoallv, out, out_counts, out_offsets, byte, in, in_counts, in_offsets, byte, group->mpi);
    }
    return NULL;
}

static Error start_exchange(const Exchange *exchange, Transfer *transfer) {
    if (exchange->is_summed)
        return start_sum(exchange, transfer);
    if (has_two_members(exchange->group) || exchange->max_bytes > MAX_BYTES)
        return start_pairwise(exchange, transfer);
    return start_collective(exchange, transfer);
}

static Error copy_rows(Rows rows, void *stream) {
    (void)stream;
    for (size_t row = 0; row < rows.height; row++)
        memcpy(rows.to + row * rows.to_pitch, rows.from + row * rows.from_pitch, rows.width);
    return NULL;
}

const Transport MPI = {can_sum, start_exchange, copy_rows};
