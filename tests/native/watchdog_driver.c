// Runs the scenario that argv[1] names on communicators.c, against a fake NCCL with two communicators.
// It exits with status 0 on success, and otherwise prints the violated condition.
#define _GNU_SOURCE
#include "communicators.h"

#include <assert.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { REMOTE_ERROR = 6, SEVERAL_POLL_INTERVALS_MICROSECONDS = 200000 };

struct ncclComm {
    _Atomic ncclResult_t state;
    atomic_bool is_aborted;
};

NcclLibrary nccl;
static struct ncclComm handles[2];
static Group first_group = {.count = 1}, second_group = {.count = 1};
static const Exchange EXCHANGE = {.group = &first_group};
static pthread_t main_thread;
static atomic_bool is_call_in_progress, is_unloaded;
static atomic_int remaining_polls;

void mpi_pause(unsigned) { usleep(1000); }
Error mpi_wait(Transfer *) { return NULL; }
Error mpi_all_gather(const Group *, const void *, void *, size_t, bool, Transfer *) { return NULL; }

static bool is_main_thread(void) { return pthread_equal(pthread_self(), main_thread); }
static const char *get_error_string(ncclResult_t) { return "remote error"; }
static const char *get_last_error(ncclComm_t) { return ""; }
static ncclResult_t get_unique_id(ncclUniqueId *) { return 0; }
static ncclResult_t start_group(void) { return 0; }
static ncclResult_t end_group(void) { return is_main_thread() ? handles[0].state : 0; }
static cudaError_t synchronize_stream(cudaStream_t) { return 0; }

static ncclResult_t initialize_rank(ncclComm_t *handle, int, ncclUniqueId, int, ncclConfig_t *) {
    static int handle_count;
    *handle = &handles[handle_count++];
    return 0;
}

static ncclResult_t get_async_error(ncclComm_t handle, ncclResult_t *state) {
    assert(!is_unloaded && !handle->is_aborted);
    assert(is_main_thread() || !is_call_in_progress);
    if (handle == &handles[0] && remaining_polls && --remaining_polls == 0) {
        handle->state = NCCL_SUCCESS;
        is_call_in_progress = false;
    }
    *state = handle->state;
    return 0;
}

static ncclResult_t abort_communicator(ncclComm_t handle) {
    usleep(SEVERAL_POLL_INTERVALS_MICROSECONDS / 2);
    assert(!is_unloaded);
    handle->is_aborted = true;
    return 0;
}

static void unload_nccl(void) {
    is_unloaded = true;
    usleep(SEVERAL_POLL_INTERVALS_MICROSECONDS);
    assert(!get_nccl_error() || (handles[0].is_aborted && handles[1].is_aborted));
}

static ncclResult_t enqueue_slow_call(const Exchange *) {
    handles[0].state = NCCL_IN_PROGRESS;
    remaining_polls = 200;
    is_call_in_progress = true;
    return 0;
}

static ncclResult_t enqueue_call_behind_failed_kernel(const Exchange *) {
    handles[0].state = NCCL_IN_PROGRESS;
    handles[1].state = REMOTE_ERROR;
    return 0;
}

static ncclResult_t enqueue_blocking_call(const Exchange *) {
    handles[1].state = REMOTE_ERROR;
    while (!handles[1].is_aborted)
        usleep(1000);
    return 0;
}

static ncclResult_t enqueue_nothing(const Exchange *) { return 0; }

int main(int, char **argv) {
    main_thread = pthread_self();
    nccl = (NcclLibrary){.ncclGetErrorString = get_error_string,
                         .ncclGetLastError = get_last_error,
                         .ncclGetUniqueId = get_unique_id,
                         .ncclCommInitRankConfig = initialize_rank,
                         .ncclCommAbort = abort_communicator,
                         .ncclCommGetAsyncError = get_async_error,
                         .ncclGroupStart = start_group,
                         .ncclGroupEnd = end_group,
                         .cudaStreamSynchronize = synchronize_stream};
    if (strstr(argv[1], "exit"))
        assert(atexit(unload_nccl) == 0);
    assert(!create_communicator(&first_group) && !create_communicator(&second_group));

    if (!strcmp(argv[1], "call_in_progress")) {
        assert(!launch_group(enqueue_slow_call, &EXCHANGE));
    } else if (!strcmp(argv[1], "error_in_other_communicator")) {
        assert(launch_group(enqueue_call_behind_failed_kernel, &EXCHANGE));
    } else if (!strcmp(argv[1], "error_during_blocking_call")) {
        assert(launch_group(enqueue_blocking_call, &EXCHANGE));
    } else if (!strcmp(argv[1], "error_after_last_poll")) {
        assert(!launch_group(enqueue_nothing, &EXCHANGE));
        handles[0].state = REMOTE_ERROR;
        assert(wait_for_stream());
    } else if (!strcmp(argv[1], "exit_during_abort")) {
        assert(launch_group(enqueue_call_behind_failed_kernel, &EXCHANGE));
    } else {
        assert(!strcmp(argv[1], "exit_without_error"));
    }
    return 0;
}
