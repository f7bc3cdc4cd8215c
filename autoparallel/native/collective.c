// Every collective consists of up to three steps, as its pattern says: split the input into one shard per member,
// exchange the shards, and concatenate or reduce the received ones.
#include "collective.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

const Pattern PATTERNS[] = {
    [ALL_REDUCE] = {.reduces = true},
    [ALL_GATHER] = {.concatenates = true},
    [REDUCE_SCATTER] = {.splits = true, .reduces = true},
    [ALL_TO_ALL] = {.splits = true, .concatenates = true},
    [BROADCAST] = {.only_root_sends = true},
    [SCATTER] = {.only_root_sends = true, .splits = true},
    [GATHER] = {.only_root_receives = true, .concatenates = true},
    [MESSAGE] = {.only_root_sends = true},
};

static Pattern get_pattern(const Collective *collective) { return PATTERNS[collective->local.request.kind]; }

static const Transport *get_transport(const Collective *collective) {
    return collective->local.request.is_on_device ? &NCCL : &MPI;
}

bool is_message_sender(const Collective *collective) {
    return collective->local.request.kind == MESSAGE && collective->group->index == 0;
}

bool is_one_way(const Collective *collective) {
    return collective->local.request.kind == MESSAGE && !collective->local.request.is_on_device;
}

static bool is_sender(const Collective *collective, int member) {
    return !get_pattern(collective).only_root_sends || member == collective->local.request.root;
}

static bool is_receiver(const Collective *collective, int member) {
    bool is_root = member == collective->local.request.root;
    if (collective->local.request.kind == MESSAGE)
        return !is_root;
    return is_root || !get_pattern(collective).only_root_receives;
}

static Error allocate_on_host(Collective *collective, size_t bytes, void *pointer) {
    void *block = collective->block_count < MAX_BLOCKS ? malloc(bytes ? bytes : 1) : NULL;
    if (!block)
        return format_error("out of memory for %zu bytes", bytes);
    collective->blocks[collective->block_count++] = block;
    memcpy(pointer, (const void *)&block, sizeof block);
    return NULL;
}

Error allocate_buffer(Collective *collective, size_t bytes, char **data) {
    if (collective->local.request.is_on_device)
        return collective->caller->make_device_scratch(collective->caller, bytes, data);
    return allocate_on_host(collective, bytes, (void *)data);
}

void release_collective(Collective *collective) {
    while (collective->block_count)
        free(collective->blocks[--collective->block_count]);
}

static Error copy_rows(const Collective *collective, Rows rows) {
    if (!rows.width || !rows.height)
        return NULL;
    return get_transport(collective)->copy(rows, collective->caller ? collective->caller->stream : NULL);
}

Error copy_bytes(const Collective *collective, char *to, const char *from, size_t bytes) {
    return copy_rows(collective, (Rows){.to = to, .from = from, .width = bytes, .height = 1});
}

static Error copy_sizes(Collective *collective, Ints sizes, Ints *stored) {
    int64_t *copy = NULL;
    if (sizes.count) {
        TRY(allocate_on_host(collective, sizes.count * sizeof *copy, (void *)&copy));
        memcpy(copy, sizes.items, sizes.count * sizeof *copy);
    }
    *stored = (Ints){copy, sizes.count};
    collective->local.sizes_digest = update_digest(sizes, collective->local.sizes_digest);
    return NULL;
}

Error set_sizes(Collective *collective, Ints split_sizes, Ints concat_sizes) {
    TRY(copy_sizes(collective, split_sizes, &collective->split_sizes));
    return copy_sizes(collective, concat_sizes, &collective->concat_sizes);
}

// Round 1: envelopes

Error send_envelope(Collective *collective) {
    const Group *group = collective->group;
    TRY(allocate_on_host(collective, (size_t)group->count * sizeof(Envelope), (void *)&collective->envelopes));
    for (int member = 0; member < group->count; member++) // the sender of a one-way message receives no envelope
        collective->envelopes[member] = collective->local;
    return mpi_all_gather(group, &collective->local, collective->envelopes, sizeof(Envelope), !is_one_way(collective),
                          &collective->transfer);
}

static Error sum_sizes(const Collective *collective, Ints sizes, int64_t *total) {
    *total = 0;
    bool is_valid = sizes.count == (size_t)collective->group->count;
    for (size_t member = 0; is_valid && member < sizes.count; member++)
        is_valid = sizes.items[member] >= 0 && !__builtin_add_overflow(*total, sizes.items[member], total);
    return is_valid ? NULL
                    : format_error("the sizes are not one extent for each of %d members", collective->group->count);
}

static Error normalize_axis(int *axis, int ndim) {
    if (*axis < -ndim || *axis >= ndim)
        return format_error("the input has %d dims, so it has no axis %d", ndim, *axis);
    *axis += *axis < 0 ? ndim : 0;
    return NULL;
}

static bool is_empty(const Shape *shape) {
    for (int dim = 0; dim < shape->ndim; dim++)
        if (shape->dims[dim] == 0)
            return true;
    return false;
}

// Sets the extent of an empty `shape` along `axis`, since a loop of zero iterations yields 0 for each dynamic dim.
// Any other shape must already have that extent.
static Error fit_extent(Shape *shape, int axis, int64_t extent, int rank) {
    Shape fitted = *shape;
    fitted.dims[axis] = extent;
    if (shape->dims[axis] != extent && !(is_empty(shape) && is_empty(&fitted)))
        return format_error("rank %d's input has the shape %s, but the sizes give %" PRId64 " for axis %d", rank,
                            format_shape(shape).text, extent, axis);
    *shape = fitted;
    return NULL;
}

static Error check_request(const Collective *collective, int member) {
    const Envelope *local = &collective->local;
    const Envelope *remote = &collective->envelopes[member];
    int rank = collective->group->ranks[member];
    if (memcmp(&remote->request, &local->request, sizeof local->request) != 0)
        return format_error("rank %d is in a different collective, or has a different root, axis or reduction", rank);
    if (remote->shape.type != local->shape.type)
        return format_error("the members' tensors differ in type: rank %d has ONNX type %d, not %d", rank,
                            remote->shape.type, local->shape.type);
    if (remote->sizes_digest != local->sizes_digest)
        return format_error("rank %d has different sizes", rank);
    if (remote->shape.ndim < 0 || remote->shape.ndim > MAX_DIMS)
        return format_error("rank %d sent an invalid shape", rank);
    return NULL;
}

// A sender's tensor must match the sizes along the split and concat axes, and the first sender's shape elsewhere.
static Error check_shape(Collective *collective, int member, int first, int64_t split_total) {
    Pattern pattern = get_pattern(collective);
    const Request *request = &collective->local.request;
    const int *ranks = collective->group->ranks;
    Shape *shape = &collective->envelopes[member].shape;
    const Shape *reference = &collective->envelopes[first].shape;
    bool is_compatible = shape->ndim == reference->ndim;
    if (is_compatible && pattern.splits)
        TRY(fit_extent(shape, request->split_axis, split_total, ranks[member]));
    if (is_compatible && pattern.concatenates)
        TRY(fit_extent(shape, request->concat_axis, collective->concat_sizes.items[member], ranks[member]));
    for (int dim = 0; is_compatible && dim < shape->ndim; dim++)
        is_compatible =
            shape->dims[dim] == reference->dims[dim] || (pattern.concatenates && dim == request->concat_axis);
    bool is_empty_reduction = request->kind == ALL_REDUCE && is_empty(shape) && is_empty(reference);
    if (is_compatible || is_empty_reduction)
        return NULL;
    return format_error("rank %d has the shape %s, which is incompatible with rank %d's %s", ranks[member],
                        format_shape(shape).text, ranks[first], format_shape(reference).text);
}

static Shape get_shard_shape(const Collective *collective, int from, int to) {
    Shape shard = collective->envelopes[from].shape;
    if (get_pattern(collective).splits)
        shard.dims[collective->local.request.split_axis] = collective->split_sizes.items[to];
    return shard;
}

Error check_envelopes(Collective *collective) {
    Pattern pattern = get_pattern(collective);
    Request *request = &collective->local.request;
    int count = collective->group->count;
    int local = collective->group->index;
    for (int member = 0; member < count; member++)
        TRY(check_request(collective, member));
    int first = pattern.only_root_sends ? request->root : 0;
    int ndim = collective->envelopes[first].shape.ndim;
    int64_t split_total = 0;
    int64_t concat_total = 0;
    if (pattern.splits) {
        TRY(sum_sizes(collective, collective->split_sizes, &split_total));
        TRY(normalize_axis(&request->split_axis, ndim));
    }
    if (pattern.concatenates) {
        TRY(sum_sizes(collective, collective->concat_sizes, &concat_total));
        TRY(normalize_axis(&request->concat_axis, ndim));
    }
    if (pattern.splits && pattern.concatenates && request->split_axis == request->concat_axis)
        return format_error("split_axis and concat_axis must differ");
    for (int member = 0; member < count; member++)
        if (is_sender(collective, member))
            TRY(check_shape(collective, member, first, split_total));
    collective->result_shape = get_shard_shape(collective, is_sender(collective, local) ? local : first, local);
    if (pattern.concatenates)
        collective->result_shape.dims[request->concat_axis] = is_receiver(collective, local) ? concat_total : 0;
    return NULL;
}

// Round 2: tensors

static size_t count_shard_bytes(const Collective *collective, int from, int to) {
    if (!is_sender(collective, from) || !is_receiver(collective, to))
        return 0;
    Shape shard = get_shard_shape(collective, from, to);
    return count_bytes(&shard);
}

// Returns the product of the dims before `axis`. If it is 1, each shard is contiguous in the full tensor.
static size_t count_rows(const Shape *full, int axis) { return is_empty(full) ? 1 : count_elements(full, 0, axis); }

static Error plan_exchange(Collective *collective) {
    Exchange *exchange = &collective->exchange;
    const Request *request = &collective->local.request;
    Group *group = collective->group;
    ElementType type = collective->local.shape.type;
    *exchange = (Exchange){.kind = request->kind, .group = group, .root = request->root, .type = type};
    exchange->stream = collective->caller ? collective->caller->stream : NULL;
    exchange->is_summed = get_pattern(collective).reduces && request->reduction == SUM &&
                          get_transport(collective)->can_sum(request->kind, group->count, type);
    TRY(allocate_on_host(collective, 2 * (size_t)group->count * sizeof(Span), (void *)&exchange->sends));
    exchange->receives = exchange->sends + group->count;
    size_t sent = 0;
    size_t received = 0;
    for (int member = 0; member < group->count; member++) {
        exchange->sends[member] = (Span){sent, count_shard_bytes(collective, group->index, member)};
        exchange->receives[member] = (Span){received, count_shard_bytes(collective, member, group->index)};
        sent += get_pattern(collective).splits ? exchange->sends[member].bytes : 0;
        received += exchange->receives[member].bytes;
        exchange->max_bytes += is_sender(collective, member) ? count_bytes(&collective->envelopes[member].shape) : 0;
    }
    return NULL;
}

static Error pack_input(Collective *collective) {
    Exchange *exchange = &collective->exchange;
    int local = collective->group->index;
    const Shape *full = &collective->envelopes[local].shape;
    exchange->outgoing = collective->input;
    if (!get_pattern(collective).splits || !is_sender(collective, local))
        return NULL;
    size_t rows = count_rows(full, collective->local.request.split_axis);
    if (rows == 1)
        return NULL;
    char *packed = NULL;
    TRY(allocate_buffer(collective, count_bytes(full), &packed));
    exchange->outgoing = packed;
    for (int member = 0; member < collective->group->count; member++) {
        Span shard = exchange->sends[member];
        size_t width = shard.bytes / rows;
        const char *from = collective->input + shard.offset / rows;
        TRY(copy_rows(collective, (Rows){packed + shard.offset, width, from, count_bytes(full) / rows, width, rows}));
    }
    return NULL;
}

static Error unpack_result(const Collective *collective) {
    const Shape *full = &collective->result_shape;
    size_t rows = count_rows(full, collective->local.request.concat_axis);
    for (int member = 0; member < collective->group->count; member++) {
        Span shard = collective->exchange.receives[member];
        size_t width = shard.bytes / rows;
        char *to = collective->result + shard.offset / rows;
        const char *from = collective->exchange.incoming + shard.offset;
        TRY(copy_rows(collective, (Rows){to, count_bytes(full) / rows, from, width, width, rows}));
    }
    return NULL;
}

// Assigns a buffer to each term of a reduction. The local term is not copied. With two members, the peer's term is
// received directly into the result.
static Error assign_term_buffers(Collective *collective) {
    Exchange *exchange = &collective->exchange;
    int count = collective->group->count;
    int local = collective->group->index;
    size_t bytes = count_bytes(&collective->result_shape);
    if (collective->local.request.is_on_device || !is_reducible(exchange->type))
        return format_error("this backend does not support this reduction for ONNX type %d", exchange->type);
    if (count > 2)
        TRY(allocate_buffer(collective, (size_t)(count - 1) * bytes, &exchange->incoming));
    if (!bytes) {
        exchange->sends[local].bytes = 0;
        return NULL;
    }
    TRY(allocate_on_host(collective, (size_t)count * sizeof(char *), (void *)&collective->terms));
    for (int member = 0; member < count; member++) {
        if (member != local) {
            exchange->receives[member].offset = (size_t)(member - (member > local)) * bytes;
            collective->terms[member] = exchange->incoming + exchange->receives[member].offset;
        }
    }
    collective->terms[local] = exchange->outgoing + exchange->sends[local].offset;
    exchange->sends[local] = exchange->receives[local] = (Span){0};
    return NULL;
}

Error send_tensors(Collective *collective) {
    Pattern pattern = get_pattern(collective);
    Exchange *exchange = &collective->exchange;
    const Shape *shape = &collective->result_shape;
    TRY(plan_exchange(collective));
    TRY(pack_input(collective));
    if (is_message_sender(collective))
        collective->result = NULL;
    else if (collective->owns_result)
        TRY(allocate_buffer(collective, count_bytes(shape), &collective->result));
    else
        TRY(collective->caller->make_result(collective->caller, shape, &collective->result));
    exchange->incoming = collective->result;
    if (pattern.reduces && !exchange->is_summed)
        TRY(assign_term_buffers(collective));
    if (pattern.concatenates && count_rows(shape, collective->local.request.concat_axis) > 1)
        TRY(allocate_buffer(collective, count_bytes(shape), &exchange->incoming));
    return exchange->max_bytes ? get_transport(collective)->start(exchange, &collective->transfer) : NULL;
}

Error make_result(Collective *collective) {
    const Request *request = &collective->local.request;
    const Shape *shape = &collective->result_shape;
    char *result = collective->result;
    if (!get_pattern(collective).reduces)
        return collective->exchange.incoming == result ? NULL : unpack_result(collective);
    size_t elements = count_elements(shape, 0, shape->ndim);
    if (collective->terms)
        reduce_terms(request->reduction, shape->type, collective->terms, collective->group->count, result, elements);
    else if (!request->is_on_device) // MPI's sums may differ in the bits of a NaN
        reduce_terms(SUM, shape->type, (const char *const[]){result}, 1, result, elements);
    return NULL;
}
