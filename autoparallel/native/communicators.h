// The lifetime of NCCL's communicators: creation, error polling and abort.
//
// After a network error, NCCL's kernels spin until their communicator is aborted, while the host is usually blocked
// inside ONNX Runtime. So a watchdog thread polls every communicator, and aborts all of them after the first error. An
// aborted kernel ends with garbage in its output, so results are valid only after `wait_for_stream` has succeeded.
#pragma once

#include "libnccl.h"
#include "transport.h"

// Sets `group->nccl`. All members of `group` must call it together, with their device current.
Error create_communicator(Group *group);

// Runs `enqueue` inside one NCCL group, and returns once its work is on `exchange->stream`.
Error launch_group(ncclResult_t (*enqueue)(const Exchange *), const Exchange *exchange);

// Waits until all launched work has finished, and then returns `get_nccl_error()`.
Error wait_for_stream(void);

// Returns the first NCCL error of this process, or NULL. An error is permanent.
Error get_nccl_error(void);
