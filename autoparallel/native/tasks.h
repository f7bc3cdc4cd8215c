// The collectives in flight on this rank. Waiting for one advances all of them, and so does a progress thread while
// the rank computes. All functions except `lock_tasks` require the lock.
#pragma once

#include "collective.h"

#include <stdatomic.h>

typedef enum { QUEUED, EXCHANGING_ENVELOPES, EXCHANGING_TENSORS, DONE, FAILED } Phase;

enum { NO_TICKET = -1 };

typedef struct Task {
    Collective collective;
    struct Task *next;
    Phase phase;
    int64_t ticket; // the id with which a later Wait node finds the task
    char error_message[MESSAGE_BYTES];
} Task;

typedef struct {
    const char *label;
    int64_t start, end; // in nanoseconds since the epoch
} Event;

// State shared with the native executor. runtime/worker/native/library.py mirrors this layout.
typedef struct {
    atomic_llong is_waiting;
    int64_t open_tasks; // excluding sends
    int64_t unmatched;  // messages sent minus messages received
    Event *events;
    int64_t event_capacity, event_count;
} Status;

EXPORTED extern Status autoparallel_status;

void lock_tasks(void);
void unlock_tasks(void);

// Takes ownership of `task`. A task with a caller must be waited for immediately. An asynchronous send is freed
// when it completes, and any other task by `close_task`.
Error submit_task(Task *task);
Error find_task(int64_t ticket, Task **task);
Error wait_for_task(Task *task);
void close_task(Task *task);
// Waits until all sends have completed and NCCL's work has finished.
Error flush_messages(void);
