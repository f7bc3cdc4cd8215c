// The job of this process and its communication groups, which exist until the process exits.
#pragma once

#include "transport.h"

typedef struct {
    const int64_t *items;
    size_t count;
} Ints;

uint64_t update_digest(Ints numbers, uint64_t accumulator);

// All ranks must call it with the same `groups`, which lists each group as its size followed by its ranks.
Error join_job(int64_t rank, int64_t size, Ints groups);
bool is_job_multithreaded(void);
// Finds a group that `join_job` has created and that contains this rank.
Error find_group(Ints ranks, Group **group);
// Finds or creates the group for messages from `ranks[0]` to `ranks[1]`. This rank must be `ranks[index]`.
Error find_pair(Ints ranks, int index, Group **group);
