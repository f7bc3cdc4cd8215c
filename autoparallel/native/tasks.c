#include "tasks.h"

#include "communicators.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

enum { PROGRESS_NANOSECONDS = 500000 };

Status autoparallel_status;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t has_work = PTHREAD_COND_INITIALIZER;
static Task *tasks;      // in start order
static Task *fatal_task; // failed on this rank only; never freed, because MPI may still use its buffers

void lock_tasks(void) { pthread_mutex_lock(&lock); }
void unlock_tasks(void) { pthread_mutex_unlock(&lock); }

static bool is_in_flight(const Task *task) { return task->phase < DONE; }

static bool is_async_send(const Task *task) { return is_message_sender(&task->collective) && !task->collective.caller; }

// All members must start the rounds of a group's collectives in the same order.
static bool can_start(const Task *task) {
    for (const Task *earlier = tasks; earlier != task; earlier = earlier->next)
        if (earlier->collective.group == task->collective.group && earlier->phase < EXCHANGING_TENSORS)
            return false;
    return true;
}

// Advances `task` without blocking. Sets `is_shared_failure` for an envelope mismatch, which all members detect.
static Error advance_task(Task *task, bool *is_shared_failure) {
    Collective *collective = &task->collective;
    bool is_complete = false;
    TRY(get_nccl_error());
    if (task->phase == QUEUED) {
        if (!can_start(task))
            return NULL;
        TRY(send_envelope(collective));
        task->phase = EXCHANGING_ENVELOPES;
    }
    if (task->phase == EXCHANGING_ENVELOPES) {
        TRY(mpi_test(&collective->transfer, &is_complete));
        bool skips_wait = is_one_way(collective) && is_message_sender(collective);
        if (!is_complete && !skips_wait)
            return NULL;
        *is_shared_failure = collective->local.request.kind != MESSAGE;
        TRY(check_envelopes(collective));
        *is_shared_failure = false;
        TRY(send_tensors(collective));
        task->phase = EXCHANGING_TENSORS;
    }
    TRY(mpi_test(&collective->transfer, &is_complete));
    if (is_complete) {
        TRY(make_result(collective));
        task->phase = DONE;
    }
    return NULL;
}

static void advance_all(void) {
    for (Task *task = tasks, *next = NULL; task && !fatal_task; task = next) {
        next = task->next;
        bool is_shared_failure = false;
        Error error = is_in_flight(task) ? advance_task(task, &is_shared_failure) : NULL;
        if (error) {
            (void)snprintf(task->error_message, sizeof task->error_message, "%s", error);
            task->phase = FAILED;
            fatal_task = is_shared_failure ? NULL : task;
        } else if (task->phase == DONE && is_async_send(task)) {
            close_task(task);
        }
    }
}

static bool needs_progress(void) {
    for (const Task *task = tasks; task && !fatal_task; task = task->next)
        if (is_in_flight(task))
            return true;
    return false;
}

// MPI advances large messages only during an MPI call.
static void *run_progress_loop(void *unused) {
    lock_tasks();
    for (;;) {
        while (!needs_progress())
            pthread_cond_wait(&has_work, &lock);
        unlock_tasks();
        nanosleep(&(struct timespec){.tv_nsec = PROGRESS_NANOSECONDS}, NULL);
        lock_tasks();
        advance_all();
    }
    return unused;
}

// Without the thread, tasks advance whenever the rank next communicates.
static void wake_progress_thread(void) {
    static bool has_thread;
    pthread_t thread;
    if (!has_thread && is_job_multithreaded())
        has_thread = pthread_create(&thread, NULL, run_progress_loop, NULL) == 0;
    pthread_cond_signal(&has_work);
}

static Error check_no_fatal_error(void) { return fatal_task ? format_error("%s", fatal_task->error_message) : NULL; }

static Task *find_by_ticket(int64_t ticket) {
    Task *task = ticket == NO_TICKET ? NULL : tasks;
    while (task && task->ticket != ticket)
        task = task->next;
    return task;
}

Error submit_task(Task *task) {
    const Collective *collective = &task->collective;
    Error error = mpi_check_thread();
    if (fatal_task || find_by_ticket(task->ticket))
        error = format_error("an earlier run has failed and left communication in flight. End the job.");
    if (error) {
        release_collective(&task->collective);
        free(task);
        return error;
    }
    Task **last = &tasks;
    while (*last)
        last = &(*last)->next;
    *last = task;
    if (collective->local.request.kind == MESSAGE)
        autoparallel_status.unmatched += is_message_sender(collective) ? 1 : -1;
    autoparallel_status.open_tasks += !is_message_sender(collective);
    if (collective->caller)
        return NULL;
    advance_all();
    if (needs_progress())
        wake_progress_thread();
    return check_no_fatal_error();
}

Error find_task(int64_t ticket, Task **task) {
    *task = find_by_ticket(ticket);
    return *task ? NULL : format_error("the node waits for a collective that has not been started");
}

Error wait_for_task(Task *task) {
    autoparallel_status.is_waiting = true;
    for (unsigned poll_count = 0; is_in_flight(task) && !fatal_task; poll_count++) {
        mpi_pause(poll_count);
        advance_all();
    }
    autoparallel_status.is_waiting = false;
    TRY(check_no_fatal_error());
    return task->phase == FAILED ? format_error("%s", task->error_message) : NULL;
}

void close_task(Task *task) {
    if (fatal_task)
        return;
    Task **link = &tasks;
    while (*link != task)
        link = &(*link)->next;
    *link = task->next;
    autoparallel_status.open_tasks -= !is_message_sender(&task->collective);
    release_collective(&task->collective);
    free(task);
}

static bool has_unsent_messages(void) {
    for (const Task *task = tasks; task; task = task->next)
        if (is_async_send(task))
            return true;
    return false;
}

Error flush_messages(void) {
    autoparallel_status.is_waiting = true;
    for (unsigned poll_count = 0; has_unsent_messages() && !fatal_task; poll_count++) {
        mpi_pause(poll_count);
        advance_all();
    }
    Error device_error = wait_for_stream();
    autoparallel_status.is_waiting = false;
    autoparallel_status.open_tasks += device_error != NULL; // that work never finishes, so the job must restart
    return device_error ? device_error : check_no_fatal_error();
}
