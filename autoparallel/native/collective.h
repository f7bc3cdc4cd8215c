// One collective or message on one rank, in two rounds. First the members exchange fixed-size envelopes that describe
// their request and input shape. Each member checks all envelopes, so a mismatch is an error on every member before
// any tensor is transferred. The second round transfers the tensors.
#pragma once

#include "groups.h"

// The parameters that must be equal on all members.
typedef struct {
    Kind kind;
    Reduction reduction;
    int root; // an index in the group
    int split_axis, concat_axis;
    int is_on_device;
} Request;

typedef struct {
    Request request;
    uint64_t sizes_digest;
    Shape shape;
} Envelope;

// The steps that a kind of collective consists of.
typedef struct {
    bool splits, concatenates, reduces, only_root_sends, only_root_receives;
} Pattern;

extern const Pattern PATTERNS[];

// The kernel call that waits for a collective, and allocates its outputs.
typedef struct Caller {
    Error (*make_result)(struct Caller *caller, const Shape *shape, char **data);
    Error (*make_device_scratch)(struct Caller *caller, size_t bytes, char **data);
    void *stream;
} Caller;

enum { MAX_BLOCKS = 12 };

typedef struct {
    Group *group;
    Envelope local;
    Ints split_sizes, concat_sizes;
    const char *input;
    Caller *caller;      // NULL for an asynchronous collective
    bool owns_result;    // the result is in a buffer of this collective, not in the caller's output
    Envelope *envelopes; // by member
    Shape result_shape;
    char *result;
    Exchange exchange;
    const char **terms; // of a reduction, by member
    Transfer transfer;
    void *blocks[MAX_BLOCKS]; // host allocations, freed by `release_collective`
    int block_count;
} Collective;

// Allocates a buffer on the collective's device or host. It stays valid until `release_collective`.
Error allocate_buffer(Collective *collective, size_t bytes, char **data);
Error copy_bytes(const Collective *collective, char *to, const char *from, size_t bytes);
Error set_sizes(Collective *collective, Ints split_sizes, Ints concat_sizes);

// The steps of a collective, in order. `transfer` must have completed before each, except that the sender of a
// one-way message does not wait for envelopes.
Error send_envelope(Collective *collective);
Error check_envelopes(Collective *collective);
Error send_tensors(Collective *collective);
Error make_result(Collective *collective);
void release_collective(Collective *collective);

bool is_message_sender(const Collective *collective);
// Returns true for a message over MPI, which is sent without waiting for the receiver. NCCL may block while it
// connects, so its sender first waits for the receiver's envelope.
bool is_one_way(const Collective *collective);
