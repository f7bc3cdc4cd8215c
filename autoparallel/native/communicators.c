#define _GNU_SOURCE
#include "communicators.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

enum { POLL_INTERVAL_NANOSECONDS = 20000000, POLLS_BEFORE_CALL_IS_BLOCKED = 50, MAX_POLLS_AT_EXIT = 250 };

typedef struct Communicator {
    struct Communicator *next;
    ncclComm_t handle;
} Communicator;

static Communicator *_Atomic communicators;
static Error _Atomic first_error;
static cudaStream_t launch_stream;
static bool has_pending_work;
static atomic_bool is_exiting, has_watchdog_stopped;
// Held around all NCCL calls on a communicator. Even ncclCommGetAsyncError writes: it frees the job of a finished call.
static pthread_mutex_t call_lock = PTHREAD_MUTEX_INITIALIZER;
// The watchdog's failed attempts to take `call_lock` since an NCCL call last returned.
static atomic_int missed_poll_count;

Error get_nccl_error(void) { return first_error; }

// Records `result` if it is the first error, and returns the first error.
static Error check_result(ncclResult_t result) {
    static pthread_mutex_t message_lock = PTHREAD_MUTEX_INITIALIZER;
    static char message[MESSAGE_BYTES];
    if (!is_error(result))
        return first_error;
    pthread_mutex_lock(&message_lock);
    if (!first_error) {
        (void)snprintf(message, sizeof message, "NCCL failed: %s. %s", nccl.ncclGetErrorString(result),
                       nccl.ncclGetLastError(NULL));
        first_error = message;
    }
    pthread_mutex_unlock(&message_lock);
    return first_error;
}

static ncclResult_t get_state(ncclComm_t handle) {
    ncclResult_t state = NCCL_SUCCESS;
    ncclResult_t result = nccl.ncclCommGetAsyncError(handle, &state);
    return result ? result : state;
}

static void poll_communicators(void) {
    missed_poll_count = 0;
    for (Communicator *communicator = communicators; communicator && !first_error; communicator = communicator->next)
        check_result(get_state(communicator->handle));
}

// Completes the call on the non-blocking communicator `handle` that returned `result`.
static Error wait_for_call(ncclResult_t result, ncclComm_t handle) {
    missed_poll_count = 0;
    for (unsigned poll_count = 0; result == NCCL_IN_PROGRESS && !first_error; poll_count++) {
        mpi_pause(poll_count);
        poll_communicators(); // the call may be queued behind a failed kernel of another communicator
        result = get_state(handle);
    }
    return check_result(result);
}

static void abort_communicators(void) {
    nccl.ncclGroupStart(); // otherwise one abort may wait for a kernel of the next communicator
    for (Communicator *communicator = communicators; communicator; communicator = communicator->next)
        nccl.ncclCommAbort(communicator->handle);
    nccl.ncclGroupEnd();
}

static void sleep_between_polls(void) { nanosleep(&(struct timespec){.tv_nsec = POLL_INTERVAL_NANOSECONDS}, NULL); }

// Runs `action` under `call_lock`, or without it if its holder is blocked inside NCCL: a call that waits on a full
// launch queue returns only after an abort has drained that queue.
static void run_between_calls(void (*action)(void)) {
    bool is_locked = false;
    do {
        sleep_between_polls();
        is_locked = pthread_mutex_trylock(&call_lock) == 0;
    } while (!is_locked && ++missed_poll_count < POLLS_BEFORE_CALL_IS_BLOCKED);
    action();
    if (is_locked)
        pthread_mutex_unlock(&call_lock);
}

static void *run_watchdog(void *unused) {
    while (!first_error && !is_exiting)
        run_between_calls(poll_communicators);
    if (first_error)
        run_between_calls(abort_communicators);
    has_watchdog_stopped = true;
    return unused;
}

// Runs before the exit handlers of NCCL and CUDA. It does not join the thread, because an abort may never return.
static void stop_watchdog(void) {
    is_exiting = true;
    for (int poll_count = 0; !has_watchdog_stopped && poll_count < MAX_POLLS_AT_EXIT; poll_count++)
        sleep_between_polls();
}

static Error watch_communicator(ncclComm_t handle) {
    Communicator *communicator = malloc(sizeof *communicator);
    if (!communicator)
        return format_error("out of memory");
    *communicator = (Communicator){communicators, handle};
    communicators = communicator;
    static pthread_t watchdog;
    bool is_first = !communicator->next;
    if (is_first && (pthread_create(&watchdog, NULL, run_watchdog, NULL) || atexit(stop_watchdog)))
        return format_error("cannot start the thread that polls NCCL's errors");
    return NULL;
}

// Returns the id that the first member of `group` has created.
static Error share_unique_id(const Group *group, ncclUniqueId *id) {
    static ncclUniqueId local_id; // MPI may still read it after a failure
    if (group->index == 0)
        TRY(check_result(nccl.ncclGetUniqueId(&local_id)));
    ncclUniqueId *ids = calloc((size_t)group->count, sizeof *ids);
    if (!ids)
        return format_error("out of memory");
    Transfer transfer = {0};
    TRY(mpi_all_gather(group, &local_id, ids, sizeof local_id, true, &transfer));
    TRY(mpi_wait(&transfer));
    *id = ids[0];
    free(ids);
    return NULL;
}

static Error initialize_communicator(Group *group, ncclUniqueId id) {
    TRY(first_error);
    NcclConfig config = {sizeof config, NCCL_CONFIG_MAGIC, NCCL_CONFIG_VERSION, .blocking = false};
    ncclComm_t handle = NULL;
    ncclResult_t result = nccl.ncclCommInitRankConfig(&handle, group->count, id, group->index, (void *)&config);
    if (handle)
        TRY(watch_communicator(handle));
    TRY(wait_for_call(result, handle));
    group->nccl = handle;
    return NULL;
}

Error create_communicator(Group *group) {
    ncclUniqueId id;
    TRY(share_unique_id(group, &id));
    pthread_mutex_lock(&call_lock);
    Error error = initialize_communicator(group, id);
    pthread_mutex_unlock(&call_lock);
    return error;
}

static Error enqueue_group(ncclResult_t (*enqueue)(const Exchange *), const Exchange *exchange) {
    TRY(first_error);
    TRY(check_result(nccl.ncclGroupStart()));
    check_result(enqueue(exchange)); // the group must end after an error too
    return wait_for_call(nccl.ncclGroupEnd(), exchange->group->nccl);
}

Error launch_group(ncclResult_t (*enqueue)(const Exchange *), const Exchange *exchange) {
    launch_stream = exchange->stream;
    has_pending_work = true;
    pthread_mutex_lock(&call_lock);
    Error error = enqueue_group(enqueue, exchange);
    pthread_mutex_unlock(&call_lock);
    return error;
}

Error wait_for_stream(void) {
    cudaError_t result = has_pending_work ? nccl.cudaStreamSynchronize(launch_stream) : 0;
    has_pending_work = false;
    TRY(first_error); // before the lock, which an abort holds
    pthread_mutex_lock(&call_lock);
    poll_communicators(); // the watchdog's last poll may precede the error
    pthread_mutex_unlock(&call_lock);
    TRY(first_error);
    return result ? format_error("CUDA failed: %s", nccl.cudaGetErrorString(result)) : NULL;
}
