// The table of ops, and their implementations.
#include "binding.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

static Error read_request(const Kernel *kernel, Request *request) {
    Kind kind = kernel->op->kind;
    if (kernel->reduction < SUM || kernel->reduction > PROD)
        return format_error("the attribute `reduction` is out of range: %" PRId64, kernel->reduction);
    int64_t axes[] = {kernel->split_axis, kernel->concat_axis};
    for (size_t i = 0; i < COUNT(axes); i++)
        if (axes[i] < -MAX_DIMS || axes[i] >= MAX_DIMS)
            return format_error("the input has no axis %" PRId64, axes[i]);
    *request = (Request){kind, (Reduction)kernel->reduction, 0, (int)axes[0], (int)axes[1], kernel->is_on_device};
    bool has_root = kind != MESSAGE && (PATTERNS[kind].only_root_sends || PATTERNS[kind].only_root_receives);
    if (!has_root)
        return NULL;
    for (; (size_t)request->root < kernel->group.count; request->root++)
        if (kernel->group.items[request->root] == kernel->root)
            return NULL;
    return format_error("the root, rank %" PRId64 ", is not in the group", kernel->root);
}

// Computes the shape of the vector that concatenates all tensors of a coalesced all-reduce.
static Error get_flat_shape(const Call *call, Shape *flat) {
    for (size_t i = 0; i < call->tensor_count; i++) {
        Shape shape = {0};
        const char *data = NULL;
        TRY(read_input(call, FIRST_TENSOR + i, &shape, &data));
        if (i == 0)
            *flat = (Shape){.type = shape.type, .ndim = 1};
        if (shape.type != flat->type)
            return format_error("one all-reduce takes tensors of one type");
        flat->dims[0] += (int64_t)count_elements(&shape, 0, shape.ndim);
    }
    return NULL;
}

static Error copy_tensors_in(const Call *call, Collective *collective) {
    char *copy = NULL;
    TRY(allocate_buffer(collective, count_bytes(&collective->local.shape), &copy));
    collective->input = copy;
    for (size_t i = 0, offset = 0; i < call->tensor_count; i++) {
        Shape shape = {0};
        const char *data = NULL;
        TRY(read_input(call, FIRST_TENSOR + i, &shape, &data));
        if (count_bytes(&shape))
            TRY(copy_bytes(collective, copy + offset, data, count_bytes(&shape)));
        if (call->tensor_count > 1) { // the envelope has only their total length
            Ints dims = {shape.dims, count_bytes(&shape) ? (size_t)shape.ndim : 0};
            collective->local.sizes_digest = update_digest(dims, collective->local.sizes_digest + !count_bytes(&shape));
        }
        offset += count_bytes(&shape);
    }
    return NULL;
}

// Copies the collective's result to the call's outputs. Those of a coalesced all-reduce have the shapes of its inputs.
static Error copy_results_out(const Call *call, const Collective *collective) {
    Shape full = collective->result_shape;
    if (call->tensor_count > 1)
        TRY(get_flat_shape(call, &full));
    if (memcmp(&full, &collective->result_shape, sizeof full) != 0)
        return format_error("the node's tensors do not match those of the collective that it waits for");
    for (size_t i = 0, offset = 0; i < call->tensor_count; i++) {
        Shape shape = full;
        const char *unused = NULL;
        char *result = NULL;
        if (call->tensor_count > 1)
            TRY(read_input(call, FIRST_TENSOR + i, &shape, &unused));
        TRY(write_result(call, i, &shape, &result));
        if (count_bytes(&shape))
            TRY(copy_bytes(collective, result, collective->result + offset, count_bytes(&shape)));
        offset += count_bytes(&shape);
    }
    return NULL;
}

static Error prepare_collective(Call *call, Collective *collective, bool is_async) {
    const Kernel *kernel = call->kernel;
    Pattern pattern = PATTERNS[kernel->op->kind];
    bool is_coalesced = call->tensor_count > 1;
    if (call->tensor_count == 0 || (is_coalesced && kernel->op->kind != ALL_REDUCE))
        return format_error("the op does not accept %zu tensors", call->tensor_count);
    collective->group = kernel->members;
    collective->caller = is_async ? NULL : &call->caller;
    collective->owns_result = is_async || is_coalesced;
    TRY(read_request(kernel, &collective->local.request));
    Ints split_sizes = {0};
    Ints concat_sizes = {0};
    if (pattern.splits)
        TRY(read_sizes(call, SPLIT_SIZES, &split_sizes));
    if (pattern.concatenates)
        TRY(read_sizes(call, CONCAT_SIZES, &concat_sizes));
    TRY(set_sizes(collective, split_sizes, concat_sizes));
    if (is_coalesced)
        TRY(get_flat_shape(call, &collective->local.shape));
    else
        TRY(read_input(call, FIRST_TENSOR, &collective->local.shape, &collective->input));
    // An asynchronous collective outlives this node's inputs, so it needs a copy.
    return is_coalesced || is_async ? copy_tensors_in(call, collective) : NULL;
}

static Error finish_task(const Call *call, Task *task) {
    Error error = wait_for_task(task);
    if (!error && task->collective.owns_result)
        error = copy_results_out(call, &task->collective);
    close_task(task);
    return error;
}

static Error start_task(Call *call, bool is_async) {
    if (is_async && call->kernel->is_on_device)
        return format_error("a device op cannot be asynchronous");
    Task *task = calloc(1, sizeof *task);
    if (!task)
        return format_error("out of memory");
    task->ticket = call->kernel->ticket;
    Error error = prepare_collective(call, &task->collective, is_async);
    if (error) {
        release_collective(&task->collective);
        free(task);
        return error;
    }
    TRY(submit_task(task));
    return is_async ? NULL : finish_task(call, task);
}

// A node with a ticket only starts the collective. The Wait node with the same ticket produces the results.
static Error run_collective(Call *call) {
    Kernel *kernel = call->kernel;
    if (!kernel->members)
        TRY(find_group(kernel->group, &kernel->members));
    return start_task(call, kernel->ticket != NO_TICKET);
}

static Error run_send(Call *call) {
    Kernel *kernel = call->kernel;
    if (kernel->ticket != NO_TICKET)
        return format_error("a Send cannot have a ticket");
    if (!kernel->members)
        TRY(find_pair(kernel->group, 0, &kernel->members));
    return start_task(call, !kernel->is_on_device);
}

// The input tensor only specifies the element type.
static Error run_receive(Call *call) {
    Kernel *kernel = call->kernel;
    if (!kernel->members)
        TRY(find_pair(kernel->group, 1, &kernel->members));
    return start_task(call, kernel->ticket != NO_TICKET);
}

// The inputs are those of the node that started the collective, and determine the type of the results.
static Error run_wait(Call *call) {
    Task *task = NULL;
    TRY(find_task(call->kernel->ticket, &task));
    return finish_task(call, task);
}

// Copies the input, so that the consumers of the copy run after all earlier ops of the token chain.
static Error run_order(Call *call) {
    Shape shape = {0};
    const char *data = NULL;
    char *copy = NULL;
    if (call->tensor_count != 1)
        return format_error("the op does not accept %zu tensors", call->tensor_count);
    TRY(read_input(call, FIRST_TENSOR, &shape, &data));
    TRY(write_result(call, 0, &shape, &copy));
    if (count_bytes(&shape))
        memcpy(copy, data, count_bytes(&shape));
    return NULL;
}

static Error run_join(Call *call) {
    Kernel *kernel = call->kernel;
    if (kernel->has_joined)
        return NULL;
    autoparallel_status.is_waiting = true;
    Error error = join_job(kernel->rank, kernel->size, kernel->groups);
    autoparallel_status.is_waiting = false;
    kernel->has_joined = !error;
    return error;
}

static Error run_flush(Call *call) {
    (void)call;
    return flush_messages();
}

// For a host that runs several micro-batches before it waits for their messages.
EXPORTED Error autoparallel_flush(void) {
    lock_tasks();
    Error error = flush_messages();
    unlock_tasks();
    return error;
}

const Op OPS[OP_COUNT] = {
    {"AllReduce", run_collective, ALL_REDUCE, true},
    {"AllGather", run_collective, ALL_GATHER, true},
    {"ReduceScatter", run_collective, REDUCE_SCATTER, true},
    {"AllToAll", run_collective, ALL_TO_ALL, true},
    {"Broadcast", run_collective, BROADCAST, true},
    {"Scatter", run_collective, SCATTER, true},
    {"Gather", run_collective, GATHER, true},
    {"Send", run_send, MESSAGE, true},
    {"Recv", run_receive, MESSAGE, true},
    {.name = "Wait", .run = run_wait},
    {.name = "Order", .run = run_order},
    {.name = "Join", .run = run_join},
    {.name = "Flush", .run = run_flush},
};
