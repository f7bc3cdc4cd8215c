#include "groups.h"

#include <inttypes.h>
#include <stdlib.h>

static World world;
static Group *all_groups;

// FNV-1a, a word at a time, with the high bits folded back in.
uint64_t update_digest(Ints numbers, uint64_t accumulator) {
    const uint64_t prime = 0x100000001b3;
    accumulator = (accumulator ^ numbers.count) * prime;
    for (size_t i = 0; i < numbers.count; i++)
        accumulator = (accumulator ^ (accumulator >> 32) ^ (uint64_t)numbers.items[i]) * prime;
    return accumulator;
}

static Group *lookup_group(Ints ranks, bool is_pair) {
    for (Group *group = all_groups; group; group = group->next) {
        bool is_same = group->is_pair == is_pair && (size_t)group->count == ranks.count;
        for (size_t i = 0; is_same && i < ranks.count; i++)
            is_same = group->ranks[i] == ranks.items[i];
        if (is_same)
            return group;
    }
    return NULL;
}

static Error check_members(Ints ranks) {
    for (size_t i = 0; i < ranks.count; i++) {
        if (ranks.items[i] < 0 || ranks.items[i] >= world.size)
            return format_error("a group has the rank %" PRId64 ", but the job has %d ranks", ranks.items[i],
                                world.size);
        for (size_t earlier = 0; earlier < i; earlier++)
            if (ranks.items[earlier] == ranks.items[i])
                return format_error("a group has the rank %" PRId64 " twice", ranks.items[i]);
    }
    return NULL;
}

static int find_local_index(Ints ranks) {
    for (size_t i = 0; i < ranks.count; i++)
        if (ranks.items[i] == world.rank)
            return (int)i;
    return -1;
}

static Error open_group(Ints ranks, bool is_pair) {
    TRY(check_members(ranks));
    if (find_local_index(ranks) < 0 || lookup_group(ranks, is_pair))
        return NULL;
    Group *group = calloc(1, sizeof *group + ranks.count * sizeof(int));
    if (!group)
        return format_error("out of memory");
    *group =
        (Group){.next = all_groups, .is_pair = is_pair, .count = (int)ranks.count, .index = find_local_index(ranks)};
    for (size_t i = 0; i < ranks.count; i++)
        group->ranks[i] = (int)ranks.items[i];
    Error error = mpi_open_group(group);
    if (error)
        free(group);
    else
        all_groups = group;
    return error;
}

typedef struct {
    int64_t rank, size;
    uint64_t groups;
} RankDescription;

static Error check_descriptions(const RankDescription *descriptions) {
    for (int rank = 0; rank < world.size; rank++) {
        if (descriptions[rank].size != world.size)
            return format_error("the model was split over %" PRId64
                                " ranks, but MPI sees %d. Start one process for each rank, "
                                "with the mpiexec that belongs to this MPI.",
                                descriptions[rank].size, world.size);
        if (descriptions[rank].rank != rank)
            return format_error("process %d has loaded the file of rank %" PRId64, rank, descriptions[rank].rank);
        if (descriptions[rank].groups != descriptions[0].groups)
            return format_error("ranks 0 and %d create different groups. Are their files from one export?", rank);
    }
    return NULL;
}

// Every rank checks the descriptions of all ranks, so all fail together and none blocks in group creation.
static Error compare_descriptions(RankDescription local) {
    RankDescription *descriptions =
        calloc((size_t)world.size + 1, sizeof *descriptions); // after a failure MPI may still use them
    if (!descriptions)
        return format_error("out of memory");
    descriptions[world.size] = local;
    Transfer transfer = {0};
    TRY(mpi_all_gather(NULL, &descriptions[world.size], descriptions, sizeof local, true, &transfer));
    TRY(mpi_wait(&transfer));
    Error error = check_descriptions(descriptions);
    free(descriptions);
    return error;
}

Error join_job(int64_t rank, int64_t size, Ints groups) {
    TRY(mpi_join(&world));
    TRY(mpi_check_thread());
    TRY(compare_descriptions((RankDescription){rank, size, update_digest(groups, 0)}));
    for (size_t next = 0; next < groups.count;) {
        int64_t count = groups.items[next++];
        if (count < 1 || (size_t)count > groups.count - next)
            return format_error("the attribute `groups` is malformed");
        TRY(open_group((Ints){groups.items + next, (size_t)count}, false));
        next += (size_t)count;
    }
    return NULL;
}

bool is_job_multithreaded(void) { return world.allows_threads; }

Error find_group(Ints ranks, Group **group) {
    *group = lookup_group(ranks, false);
    return *group ? NULL : format_error("the startup block creates no such group with rank %d in it", world.rank);
}

Error find_pair(Ints ranks, int index, Group **group) {
    if (!world.size)
        return format_error("this process has not joined a job");
    if (ranks.count != 2 || ranks.items[index] != world.rank)
        return format_error("the group is not a source and a destination with rank %d as the %s", world.rank,
                            index ? "destination" : "source");
    TRY(open_group(ranks, true));
    *group = lookup_group(ranks, true);
    return NULL;
}
