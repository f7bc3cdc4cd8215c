// The transport for device memory: NCCL, on ONNX Runtime's stream. Calls only enqueue work, so nothing here is waited
// for. The members have already compared their shapes through MPI, which NCCL needs and doesn't check.
#include "communicators.h"

#include <limits.h>

static int get_sum_type(ElementType type) {
    switch (type) {
    case FLOAT16:
        return NCCL_FLOAT16;
    case BFLOAT16:
        return NCCL_BFLOAT16;
    case FLOAT32:
        return NCCL_FLOAT32;
    case FLOAT64:
        return NCCL_FLOAT64;
    case INT8:
        return NCCL_INT8;
    case UINT8:
        return NCCL_UINT8;
    case INT32:
        return NCCL_INT32;
    case UINT32:
        return NCCL_UINT32;
    default:
        return -1;
    }
}

static bool can_sum(Kind kind, int members, ElementType type) {
    (void)kind;
    (void)members;
    return get_sum_type(type) >= 0;
}

static bool are_equal_sized(const Span *spans, int count) {
    for (int member = 1; member < count; member++)
        if (spans[member].bytes != spans[0].bytes)
            return false;
    return true;
}

static ncclResult_t enqueue_sum(const Exchange *exchange) {
    const Group *group = exchange->group;
    ncclDataType_t type = (ncclDataType_t)get_sum_type(exchange->type);
    size_t element_size = get_element_size(exchange->type);
    const char *out = exchange->outgoing;
    char *in = exchange->incoming;
    if (exchange->kind == ALL_REDUCE)
        return nccl.ncclAllReduce(out, in, exchange->sends[0].bytes / element_size, type, NCCL_SUM, group->nccl,
                                  exchange->stream);
    if (are_equal_sized(exchange->sends, group->count))
        return nccl.ncclReduceScatter(out, in, exchange->sends[0].bytes / element_size, type, NCCL_SUM, group->nccl,
                                      exchange->stream);
    ncclResult_t result = 0;
    for (int member = 0; member < group->count && !is_error(result); member++) {
        Span shard = exchange->sends[member];
        if (shard.bytes)
            result = nccl.ncclReduce(out + shard.offset, member == group->index ? in : NULL, shard.bytes / element_size,
                                     type, NCCL_SUM, member, group->nccl, exchange->stream);
    }
    return result;
}

static ncclResult_t enqueue_move(const Exchange *exchange) {
    const Group *group = exchange->group;
    const char *out = exchange->outgoing;
    char *in = exchange->incoming;
    if (exchange->kind == ALL_GATHER && are_equal_sized(exchange->receives, group->count))
        return nccl.ncclAllGather(out, in, exchange->sends[0].bytes, NCCL_UINT8, group->nccl, exchange->stream);
    if (exchange->kind == BROADCAST)
        return nccl.ncclBroadcast(group->index == exchange->root ? out : in, in,
                                  exchange->receives[exchange->root].bytes, NCCL_UINT8, exchange->root, group->nccl,
                                  exchange->stream);
    ncclResult_t result = 0;
    for (int member = 0; member < group->count && !is_error(result); member++) {
        Span sent = exchange->sends[member];
        Span received = exchange->receives[member];
        if (sent.bytes)
            result = nccl.ncclSend(out + sent.offset, sent.bytes, NCCL_UINT8, member, group->nccl, exchange->stream);
        if (received.bytes && !is_error(result))
            result =
                nccl.ncclRecv(in + received.offset, received.bytes, NCCL_UINT8, member, group->nccl, exchange->stream);
    }
    return result;
}

static Error start_exchange(const Exchange *exchange, Transfer *transfer) {
    (void)transfer;
    TRY(load_nccl());
    if (!exchange->group->nccl) // created lazily, once the provider has made this rank's device current
        TRY(create_communicator(exchange->group));
    return launch_group(exchange->is_summed ? enqueue_sum : enqueue_move, exchange);
}

static Error copy_rows(Rows rows, void *stream) {
    TRY(load_nccl());
    cudaError_t result = 0;
    bool pitches_fit = rows.to_pitch <= INT_MAX && rows.from_pitch <= INT_MAX; // CUDA's limit
    if (rows.height > 1 && pitches_fit)
        result = nccl.cudaMemcpy2DAsync(rows.to, rows.to_pitch, rows.from, rows.from_pitch, rows.width, rows.height,
                                        DEVICE_TO_DEVICE, stream);
    else
        for (size_t row = 0; row < rows.height && !result; row++)
            result = nccl.cudaMemcpyAsync(rows.to + row * rows.to_pitch, rows.from + row * rows.from_pitch, rows.width,
                                          DEVICE_TO_DEVICE, stream);
    return result ? format_error("CUDA could not copy a tensor: %s", nccl.cudaGetErrorString(result)) : NULL;
}

const Transport NCCL = {can_sum, start_exchange, copy_rows};
